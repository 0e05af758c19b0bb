"""The client. `Client` runs this same code for programs without an event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from datetime import date
from functools import partial
from os import PathLike
from typing import Any, Self, TypeVar, get_args

from batchmill.client.mapping import REFRESH_SECONDS, RowBar, TableJob
from batchmill.follow import (
    BatchWaiter,
    Pages,
    Rendering,
    State,
    Status,
    as_committed,
    in_input_order,
)
from batchmill.inputs import AnswerColumns, Reader, Schema, Source, columns_in, type_in, with_schema
from batchmill.outputs import TableForm, packed_lines
from batchmill.process_pool import ProcessPool
from batchmill.protocol import (
    AnswerType,
    BatchNotFound,
    Delta,
    InvalidInput,
    QueueUnavailable,
    Result,
    RowFailed,
    check_threshold,
    is_doubtful,
    never_measured,
    result_of,
)
from batchmill.store import GROUPINGS, BatchOptions, LedgerEntry
from batchmill.submit import Submission, check_priority, checked_overrides, chunks_of
from batchmill.transport import SINGLE_JOB_SECONDS, BatchFilter, Transport, transport_for

T = TypeVar("T")

DEFAULT_OWNER = "default"
VALIDATION_POLL_SECONDS = 0.2


class AsyncBatch:
    """A handle on a batch. It holds no state, so any process can make one from the id."""

    def __init__(
        self, transport: Transport, waiter: BatchWaiter, id: str, judge: AnswerType | None = None
    ) -> None:
        self._transport = transport
        self._waiter = waiter
        self._judge = judge
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncBatch({self.id!r})"

    async def status(self) -> Status:
        return await self._transport.status(self.id)

    async def wait(self, timeout: float | None = None) -> Status:
        """Wait until the batch has ended. A TimeoutError leaves it running."""
        give_up = None if timeout is None else time.monotonic() + timeout
        while True:  # a retry can start it again between its end and the next look
            with self._waiter.expect(self.id) as ended:
                status = await self.status()
                if status.done:
                    return status
                left = None if give_up is None else give_up - time.monotonic()
                if left is not None and left <= 0:
                    why = f": {status.waiting}" if status.waiting else ""
                    raise TimeoutError(f"{self.id} did not finish in {timeout} s{why}")
                await asyncio.wait([ended], timeout=left)
            if ended.done() and (error := ended.result()):
                raise error

    def results(
        self, *, wait: bool = True, confidence_below: float | None = None
    ) -> AsyncIterator[Result]:
        """As `Batch.results`."""
        return _results(self._ordered(wait, confidence_below), self._judge)

    def as_completed(self) -> AsyncIterator[Result]:
        """A result for every row, as they finish."""
        return _results(self._pages(wait=True), self._judge)

    async def cancel(self) -> Status:
        """Stop the batch. Finished rows keep their results; the rest get `batch_cancelled`."""
        await self._transport.cancel(self.id)
        return await self.status()

    async def pause(self) -> Status:
        """Start no more rows until `resume`. Those that have begun finish."""
        await self._transport.pause(self.id, True)
        return await self.status()

    async def resume(self) -> Status:
        await self._transport.pause(self.id, False)
        return await self.status()

    async def set_priority(self, priority: int) -> Status:
        check_priority(priority)
        await self._transport.prioritize(self.id, priority)
        return await self.status()

    async def retry(
        self,
        *,
        flags: Sequence[str] = (),
        overrides: Mapping[str, Any] | None = None,
        confidence_below: float | None = None,
        model: str | None = None,
    ) -> Status:
        """As `Batch.retry`."""
        wanted = [flags] if isinstance(flags, str) else list(flags)
        changes = checked_overrides(overrides, model)
        if confidence_below is not None:
            check_threshold(confidence_below)
        await self._transport.retry(self.id, wanted, changes, confidence_below)
        return await self.status()

    async def delete(self) -> None:
        """Stop the batch and remove it with its results. Its tokens stay in the ledger."""
        await self.status()
        await self._transport.delete(self.id)

    async def _columns(self) -> AnswerColumns:
        return columns_in(await self._transport.labels(self.id))

    async def _beside(self, job: TableJob) -> Any:
        status, columns = await self.status(), await self._columns()
        form = TableForm(columns, typed=True, with_input=False, judge=self._judge)
        with ProcessPool() as pool:
            # The user's class, and what its validators rely on, are only in this process.
            rendering = Rendering(
                partial(packed_lines, form), ProcessPool(0) if form.judge else pool
            )
            return await job.joined(status, form, self._pages(True, rendering), pool)

    async def _taken_up(self) -> Status:
        """A batch that `map` finds again by its key may have been stopped."""
        status = await self.status()
        return await self.retry() if status.cancelled or status.state == "paused" else status

    async def _check_measured(self) -> None:
        status = await self.status()
        if status.succeeded and not status.with_confidence:
            raise never_measured(self.id)

    def _ordered(self, wait: bool, confidence_below: float | None) -> Pages:
        if confidence_below is None:
            return in_input_order(self._pages(wait))
        check_threshold(confidence_below)
        return self._doubtful(in_input_order(self._pages(wait)), confidence_below)

    async def _doubtful(self, pages: Pages, below: float) -> Pages:
        async with aclosing(pages):
            async for page in pages:
                yield [record for record in page if is_doubtful(record, below)]
        await self._check_measured()

    async def _pages(self, wait: bool, rendering: Rendering | None = None) -> Pages:
        source, waiter = self._transport.parcels(self.id), self._waiter if wait else None
        for is_last_try in (False, True):
            try:
                async with aclosing(as_committed(source, waiter, rendering)) as pages:
                    async for page in pages:
                        yield page
                return
            except BatchNotFound:
                if is_last_try:
                    raise
            if not await self._has_rows(wait):
                return

    async def _has_rows(self, wait: bool) -> bool:
        """A batch that is made from an uploaded file has none until that has been validated."""
        while (status := await self.status()).state == "validating" and wait:  # noqa: ASYNC110
            await asyncio.sleep(VALIDATION_POLL_SECONDS)
        return status.total > 0


def _check_request(request: object) -> None:
    if not isinstance(request, Mapping):
        raise InvalidInput('the request must be a mapping, such as {"messages": [...]}')


async def _results(pages: Pages, judge: AnswerType | None) -> AsyncIterator[Result]:
    async with aclosing(pages):
        async for page in pages:
            for record in page:
                yield result_of(record, judge)


class AsyncClient:
    """A connection to the queue, to share between the tasks of one event loop."""

    def __init__(self, url: str | None = None, *, api_key: str | None = None) -> None:
        """`url` is a service's, which takes the `api_key`, or that of its Redis."""
        self._transport = transport_for(url, api_key)
        self._waiter = BatchWaiter(self._transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._waiter.close()
        await self._transport.close()

    async def submit(
        self,
        rows: Source | AsyncIterable[Mapping[str, Any] | str],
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
    ) -> AsyncBatch:
        """As `Client.submit`. `rows` may also be an async iterable."""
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
        overrides = with_schema(overrides, schema, choices, confidence, show_schema)
        async with Submission(
            self._transport.draft,
            options,
            model=model,
            overrides=overrides,
            strict=strict,
            dedupe=dedupe,
            parallel=not isinstance(rows, AsyncIterable),  # whose rows come one by one
        ) as submission:
            if isinstance(rows, AsyncIterable):
                line = 0
                async for row in rows:
                    await submission.add([reader.item(row, line := line + 1)])
            elif isinstance(rows, str | PathLike):  # a URL or a pipe can keep a reader waiting
                chunks = chunks_of(await asyncio.to_thread(reader.items, rows))
                while chunk := await asyncio.to_thread(next, chunks, None):
                    await submission.add(chunk)
            else:
                for chunk in chunks_of(reader.items(rows)):
                    await submission.add(chunk)
            return self.batch(await submission.publish(), schema=schema)

    async def map(self, table: T, *, name: str | None = None, **options: Any) -> T:
        """As `Client.map`."""
        job = TableJob(table, name, options, self.submit)
        batch = await self.submit(job.rows, **options)
        try:
            with closing(RowBar(await batch._taken_up())) as bar:
                while not bar.show(await batch.status()).done:
                    with suppress(TimeoutError):
                        await batch.wait(REFRESH_SECONDS)
        except asyncio.CancelledError:
            if options.get("key") is None:
                await batch.cancel()
            raise
        joined: T = await batch._beside(job)
        return joined

    async def generate(
        self,
        request: Mapping[str, Any],
        *,
        timeout: float | None = None,
        owner: str = DEFAULT_OWNER,
        priority: int = 0,
    ) -> Result:
        """Run one row and return its completion, or raise RowFailed. Nothing is left behind."""
        _check_request(request)
        options = BatchOptions(owner, priority, keep_seconds=SINGLE_JOB_SECONDS)
        submission = Submission(self._transport.draft, options)
        delete_seconds = 2
        try:
            # `wait` can say why it timed out, so this later limit is for a Redis that has stalled.
            async with asyncio.timeout(None if timeout is None else timeout + 1):
                async with submission:
                    await submission.add([request])
                    batch = self.batch(await submission.publish())
                await batch.wait(timeout)
                (result,) = [result async for result in batch.as_completed()]
            if timeout is None:  # in no hurry, and thousands of calls may be ending at once
                delete_seconds = 30
        finally:
            with suppress(QueueUnavailable, TimeoutError):  # then it expires by itself
                async with asyncio.timeout(delete_seconds):
                    await self._transport.delete(submission.id)
        if result.error:
            raise RowFailed(result)
        return result

    async def stream(
        self, request: Mapping[str, Any], *, owner: str = DEFAULT_OWNER
    ) -> AsyncGenerator[Delta, None]:
        """As `Client.stream`."""
        _check_request(request)
        async with aclosing(self._transport.answer(request, owner, streamed=True)) as pieces:
            async for piece in pieces:
                for delta in piece.deltas:
                    yield delta
                if piece.record:
                    if (result := result_of(piece.record)).error:
                        raise RowFailed(result)
                    yield Delta(result=result)

    def batch(self, id: str, *, schema: Schema | None = None) -> AsyncBatch:
        """As `Client.batch`."""
        return AsyncBatch(self._transport, self._waiter, id, type_in(schema))

    async def batches(
        self,
        *,
        owner: str | None = None,
        model: str | None = None,
        state: State | None = None,
        key: str | None = None,
    ) -> AsyncIterator[Status]:
        """The status of each batch that has all that is given, newest first."""
        if state not in (None, *get_args(State)):
            raise InvalidInput(f"{state!r} is not one of {', '.join(get_args(State))}")
        async for status in self._transport.statuses(BatchFilter(owner, model, state, key)):
            yield status

    async def usage(
        self, *, by: Sequence[str] = GROUPINGS, since: date | None = None
    ) -> list[LedgerEntry]:
        """Token totals, grouped by any of "owner", "model" and "day"."""
        return await self._transport.usage([by] if isinstance(by, str) else by, since)
