"""The blocking client: `AsyncClient`, run on a thread of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import date
from typing import Any, Self, TypeVar

from batchmill.client.async_client import DEFAULT_OWNER, AsyncBatch, AsyncClient
from batchmill.client.loop_thread import LoopThread
from batchmill.client.mapping import REFRESH_SECONDS, RowBar, TableJob
from batchmill.follow import Pages, Rendered, Rendering, State, Status, as_sealed, in_input_order
from batchmill.inputs import AnswerColumns, Reader, Schema, Source, with_schema
from batchmill.protocol import Delta, Result, result_of
from batchmill.store import GROUPINGS, BatchOptions, Connection, LedgerEntry
from batchmill.submit import Submission, chunks_of
from batchmill.transport import Piece, RedisTransport

T = TypeVar("T")


class Batch:
    """A handle on a batch. It holds no state, so any process can make one from the id."""

    def __init__(self, thread: LoopThread, batch: AsyncBatch) -> None:
        self._thread = thread
        self._batch = batch
        self.id = batch.id

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    def status(self) -> Status:
        return self._thread.run(self._batch.status())

    def wait(self, timeout: float | None = None) -> Status:
        """Wait until the batch has ended. A TimeoutError leaves it running."""
        return self._thread.run(self._batch.wait(timeout))

    def results(
        self, *, wait: bool = True, confidence_below: float | None = None
    ) -> Iterator[Result]:
        """A result for every row, in input order. With `wait=False`, only those so far.

        With `confidence_below`, only those that have a field whose confidence is lower.
        """
        return self._results(self._batch._ordered(wait, confidence_below))

    def as_completed(self) -> Iterator[Result]:
        """A result for every row, as they finish."""
        return self._results(self._batch._pages(wait=True))

    def cancel(self) -> Status:
        """Stop the batch. Finished rows keep their results; the rest get `batch_cancelled`."""
        return self._thread.run(self._batch.cancel())

    def pause(self) -> Status:
        """Start no more rows until `resume`. Those that have begun finish."""
        return self._thread.run(self._batch.pause())

    def resume(self) -> Status:
        return self._thread.run(self._batch.resume())

    def set_priority(self, priority: int) -> Status:
        return self._thread.run(self._batch.set_priority(priority))

    def retry(
        self,
        *,
        flags: Sequence[str] = (),
        overrides: Mapping[str, Any] | None = None,
        confidence_below: float | None = None,
        model: str | None = None,
    ) -> Status:
        """Rerun the failed rows, or only the choices that have one of `flags` or a low confidence.

        Rows that never finished run too, so this also resumes a paused, cancelled or expired
        batch. `overrides` apply to all that run. So does `model`, in later retries too.
        """
        return self._thread.run(
            self._batch.retry(
                flags=flags, overrides=overrides, confidence_below=confidence_below, model=model
            )
        )

    def delete(self) -> None:
        """Stop the batch and remove it with its results. Its tokens stay in the ledger."""
        self._thread.run(self._batch.delete())

    def _columns(self) -> AnswerColumns:
        return self._thread.run(self._batch._columns())

    def _check_measured(self) -> None:
        self._thread.run(self._batch._check_measured())

    def _results(self, pages: Pages) -> Iterator[Result]:
        for page in self._thread.iterate(pages):
            for record in page:
                yield result_of(record, self._batch._judge)

    def _rendered(
        self, rendering: Rendering, ordered: bool, wait: bool | Callable[[], object]
    ) -> Iterator[list[Rendered]]:
        """A reader in no hurry gives a function as `wait`, which then does the waiting."""
        batch = self._batch
        if callable(wait):
            pages = as_sealed(batch._transport.parcels(self.id), rendering)
        else:
            pages = batch._pages(wait, rendering)
        for page in self._thread.iterate(in_input_order(pages, Rendered) if ordered else pages):
            if page:
                yield page
            elif callable(wait):
                wait()


class Client:
    """A connection to the queue, to share between threads."""

    def __init__(self, url: str | None = None, *, api_key: str | None = None) -> None:
        """`url` is a service's, which takes the `api_key`, or that of its Redis."""
        self._client = AsyncClient(url, api_key=api_key)
        self._transport = self._client._transport
        self._thread = LoopThread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._thread.closed:
            self._thread.run(self._client.close())
            self._thread.close()

    def submit(
        self,
        rows: Source,
        *,
        model: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        owner: str = DEFAULT_OWNER,
        priority: int = 0,
        key: str | None = None,
        deadline: float | None = None,
        strict: bool = False,
        prompt: str | None = None,
        system: str | None = None,
        id_column: str | None = None,
        schema: Schema | None = None,
        encoding: str | None = None,
        quoted: bool | None = None,
        dedupe: bool = True,
        embed: str | None = None,
        choices: Sequence[str] | None = None,
        confidence: bool = False,
        show_schema: bool | None = None,
        shorten: str | None = None,
    ) -> Batch:
        """Queue `rows`, an iterable, a table, or a path, a glob or a URL, wholly or not at all.

        With a `prompt`, they are records of any columns, which fill it and `system` as templates.
        `embed` is a template for a text to embed, in place of a `prompt`.
        Every answer must match the `schema`, which is a class, a JSON schema or its path, or be
        one of the `choices`. Those get a confidence, as closed fields do with `confidence`.
        The model is told either, unless `show_schema` is false.
        The column to `shorten` loses its end in any row that would not fit the model's context.
        `model` and `overrides` replace what the rows say. A bad row becomes that row's error,
        unless `strict`. With a `key`, submitting the same rows again gives the same batch.
        Rows that are unfinished after `deadline` seconds get the error `batch_expired`.
        Identical rows whose answers cannot differ are computed once, unless `dedupe` is false.
        """
        options = BatchOptions(owner, priority, key, deadline)
        reader = Reader(
            prompt,
            system,
            id_column,
            encoding,
            quoted=quoted,
            defer=True,
            embed=embed,
            shorten=shorten,
        )
        items = reader.items(rows)
        overrides = with_schema(overrides, schema, choices, confidence, show_schema)
        submission = Submission(
            self._transport.draft,
            options,
            model=model,
            overrides=overrides,
            strict=strict,
            dedupe=dedupe,
            parallel=True,
        )
        return self.batch(self._upload(submission, chunks_of(items)).id, schema=schema)

    def map(self, table: T, *, name: str | None = None, **options: Any) -> T:
        """Run a table's rows, and return a table of its kind with the results as further columns.

        The `options` are those of `submit`. An interrupt cancels the batch, unless it has a `key`:
        then it runs on, and the same call takes it up again. With the `name` "judge", the new
        columns are `judge`, `judge_error` and so on.
        """
        job = TableJob(table, name, options, self.submit)
        batch = self.submit(job.rows, **options)
        try:
            with closing(RowBar(self._thread.run(batch._batch._taken_up()))) as bar:
                while not bar.show(batch.status()).done:
                    with suppress(TimeoutError):
                        batch.wait(REFRESH_SECONDS)
        except KeyboardInterrupt:
            if options.get("key") is None:
                batch.cancel()
            raise
        joined: T = self._thread.run(batch._batch._beside(job))
        return joined

    def generate(
        self,
        request: Mapping[str, Any],
        *,
        timeout: float | None = None,
        owner: str = DEFAULT_OWNER,
        priority: int = 0,
    ) -> Result:
        """Run one row and return its completion, or raise RowFailed. Nothing is left behind."""
        return self._thread.run(
            self._client.generate(request, timeout=timeout, owner=owner, priority=priority)
        )

    def stream(self, request: Mapping[str, Any], *, owner: str = DEFAULT_OWNER) -> Iterator[Delta]:
        """Run one row ahead of the batches, and give its answer as it is written.

        The last delta has the result, unless RowFailed is raised. Leaving the loop stops the row.
        """
        return self._thread.iterate_and_close(self._client.stream(request, owner=owner))

    def batch(self, id: str, *, schema: Schema | None = None) -> Batch:
        """A type as `schema` judges its results, and is the type of their `parsed`."""
        return Batch(self._thread, self._client.batch(id, schema=schema))

    def batches(
        self,
        *,
        owner: str | None = None,
        model: str | None = None,
        state: State | None = None,
        key: str | None = None,
    ) -> Iterator[Status]:
        """The status of each batch that has all that is given, newest first."""
        return self._thread.iterate(
            self._client.batches(owner=owner, model=model, state=state, key=key)
        )

    def usage(
        self, *, by: Sequence[str] = GROUPINGS, since: date | None = None
    ) -> list[LedgerEntry]:
        """Token totals, grouped by any of "owner", "model" and "day"."""
        return self._thread.run(self._client.usage(by=by, since=since))

    @property
    def _connection(self) -> Connection:
        """Only a client of Redis has one."""
        assert isinstance(self._transport, RedisTransport)
        return self._transport.connection

    def _pieces(self, request: Mapping[str, Any], owner: str, streamed: bool) -> Iterator[Piece]:
        return self._thread.iterate_and_close(self._transport.answer(request, owner, streamed))

    def _upload(self, submission: Submission, chunks: Iterator[list[object]]) -> Batch:
        # Rows are drawn on the caller's thread, as a database cursor may insist.
        with self._thread.enter(submission):
            for chunk in chunks:
                self._thread.run(submission.add(chunk))
            return self.batch(self._thread.run(submission.publish()))
