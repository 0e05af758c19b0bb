"""The blocking client: `AsyncClient`, run on a thread of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from batchmill.client.async_client import AsyncClient
from batchmill.client.estimating import estimator_for
from batchmill.client.loop_thread import Blocking, LoopThread, blocking, iterating
from batchmill.client.mapping import TableJob
from batchmill.client.sync_batch import Batch
from batchmill.inputs import Reader, Schema, Source
from batchmill.programs import Program
from batchmill.protocol import DEFAULT_OWNER, BatchSpec
from batchmill.quality import Estimate, check_served
from batchmill.submit import Submission, chunks_of

T = TypeVar("T")


class Client(Blocking):
    """A connection to the queue, to share between threads."""

    _inner: AsyncClient

    def __init__(self, url: str | None = None, *, api_key: str | None = None) -> None:
        """`url` is a service's, which takes the `api_key`, or that of its Redis."""
        inner = AsyncClient(url, api_key=api_key)
        super().__init__(LoopThread(), inner)
        self._transport = inner._transport

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._thread.closed:
            self._thread.run(self._inner.close())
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
        limit: int | None = None,
        documents: bool = False,
        cache: str | None = None,
        on_refusal: Callable[[str], object] | None = None,
    ) -> Batch:
        """Queue `rows`, an iterable, a table, or a path, a glob or a URL, wholly or not at all.

        With a `prompt`, they are records of any columns, which fill it and `system` as templates.
        `embed` is a template for a text to embed, in place of a `prompt`.
        With `documents`, each file is one record, with the columns `path` and `text`.
        Every answer must match the `schema`, which is a class, a JSON schema or its path, or be
        one of the `choices`. Those get a confidence, as closed fields do with `confidence`.
        The model is told either, unless `show_schema` is false.
        The column to `shorten` loses its end in any row that would not fit the model's context.
        `model` and `overrides` replace what the rows say. A bad row becomes that row's error,
        unless `strict`. With a `key`, submitting the same rows again gives the same batch.
        Rows that are unfinished after `deadline` seconds get the error `batch_expired`.
        Identical rows whose answers cannot differ are computed once, unless `dedupe` is false.
        With the name of a `cache`, only the rows that it has no answer to run, and it keeps theirs.
        `limit` takes only the first rows. `on_refusal` is given the message of each bad row.
        """
        spec = BatchSpec.among(locals())
        items = Reader(spec.rows, defer=True).items(rows)
        submission = Submission(self._transport.stage, spec, parallel=True, on_refusal=on_refusal)
        return self.batch(self._publish(submission, items), schema=schema)

    def map(
        self, table: T, program: Program | None = None, *, name: str | None = None, **options: Any
    ) -> T:
        """Run a table's rows, and return a table of its kind with the results as further columns.

        The `options` are those of `submit`. An interrupt cancels the batch, unless it has a `key`:
        then it runs on, and the same call takes it up again. With the `name` "judge", the new
        columns are `judge`, `judge_error` and so on. With `escalate`, that larger model answers
        the doubtful rows, as in `Batch.escalate` with the same `agree`.

        A `program` is an `async def solve(row, llm)` that makes any calls for a row. It returns a
        dict of new columns, a list of them for several rows, or None to drop the row. The
        `options` are then `id_column` and those of `AsyncClient.open_batch`. It runs on the
        client's own thread, and with a `cache`, only its new calls and steps are computed.
        """
        if program is not None:
            return self._thread.run_to_end(self._inner.map(table, program, name=name, **options))
        job = TableJob(table, name, options, self.submit)
        if job.larger:
            check_served(job.larger, options.get("model"), self.models())
        batch = self.submit(job.rows, **job.options)
        try:
            self._thread.run(batch._inner._taken_up(bool(job.larger)))
            while job.is_to_escalate(batch._watched()):
                batch.escalate(str(job.larger), agree=job.agree, wait=False)
        except KeyboardInterrupt:
            if options.get("key") is None:
                batch.cancel()
            raise
        joined: T = self._thread.run(batch._inner._beside(job))
        return joined

    def estimate(
        self,
        rows: Source,
        *,
        sample: float | None = None,
        gpu_hour: float | None = None,
        **options: Any,
    ) -> Estimate:
        """Run a uniform sample of `rows`, and tell what all of them would take.

        The `options` are those of `submit`, and a `cache` keeps the sample's answers. `sample` is
        a number of rows, or below 1 their share. `gpu_hour` is a price, in place of the service's.
        """
        estimator = estimator_for(rows, sample, gpu_hour, options)
        return self._thread.run_to_end(self._inner._estimate(estimator, options))

    def batch(self, id: str, *, schema: Schema | None = None) -> Batch:
        """A type as `schema` judges its results, and is the type of their `parsed`."""
        return Batch(self._thread, self._inner.batch(id, schema=schema))

    generate = blocking(AsyncClient.generate)
    stream = iterating(AsyncClient.stream)
    batches = iterating(AsyncClient.batches)
    usage = blocking(AsyncClient.usage)
    caches = blocking(AsyncClient.caches)
    delete_cache = blocking(AsyncClient.delete_cache)
    fleet = blocking(AsyncClient.fleet)
    models = blocking(AsyncClient.models)

    def _publish(self, submission: Submission, items: Iterable[object]) -> str:
        # Rows are drawn on the caller's thread, as a database cursor may insist.
        with self._thread.enter(submission):
            for chunk in chunks_of(items):
                self._thread.run(submission.add(chunk))
            return self._thread.run(submission.publish())
