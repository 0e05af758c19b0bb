"""The client. `Client` runs this same code for programs without an event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from datetime import date
from typing import Any, Self, TypeVar, get_args

from batchmill.client.async_batch import AsyncBatch
from batchmill.client.estimating import estimator_for, for_queue
from batchmill.client.mapping import TableJob
from batchmill.client.open_batch import OpenBatch, opened
from batchmill.client.program_map import ProgramJob
from batchmill.follow import BatchFilter, BatchWaiter, ModelReport, State, Status
from batchmill.inputs import Reader, Schema, Source, paths_in, type_in
from batchmill.programs import Program
from batchmill.protocol import (
    DEFAULT_OWNER,
    BatchmillError,
    BatchSpec,
    Delta,
    InvalidInput,
    QueueOptions,
    QueueUnavailable,
    Result,
    Row,
    RowFailed,
    RowOptions,
    check_cache_name,
    result_of,
)
from batchmill.quality import Estimate, Estimator, check_served
from batchmill.store import GROUPINGS, CacheInfo, LedgerEntry
from batchmill.submit import Submission, chunks_of
from batchmill.transport import transport_for

T = TypeVar("T")


def _check_request(request: object) -> None:
    if not isinstance(request, Mapping):
        raise InvalidInput('the request must be a mapping, such as {"messages": [...]}')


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
        limit: int | None = None,
        documents: bool = False,
        cache: str | None = None,
        on_refusal: Callable[[str], object] | None = None,
    ) -> AsyncBatch:
        """As `Client.submit`. `rows` may also be an async iterable."""
        spec = BatchSpec.among(locals())
        reader = Reader(spec.rows, defer=True)
        async with Submission(
            self._transport.stage,
            spec,
            parallel=not isinstance(rows, AsyncIterable),  # whose rows come one by one
            on_refusal=on_refusal,
        ) as submission:
            if isinstance(rows, AsyncIterable):
                line = 0
                async for row in rows:
                    await submission.add([reader.item(row, line := line + 1)])
                    if line == limit:
                        break
            elif documents or paths_in(rows):  # a URL or a pipe can keep a reader waiting
                chunks = chunks_of(await asyncio.to_thread(reader.items, rows))
                while chunk := await asyncio.to_thread(next, chunks, None):
                    await submission.add(chunk)
            else:
                for chunk in chunks_of(reader.items(rows)):
                    await submission.add(chunk)
            return self.batch(await submission.publish(), schema=schema)

    async def map(
        self, table: T, program: Program | None = None, *, name: str | None = None, **options: Any
    ) -> T:
        """As `Client.map`. A program runs on this loop."""
        if program is not None:
            made: T = await ProgramJob(table, program, name, options, self.open_batch).run(
                self.batch
            )
            return made
        job = TableJob(table, name, options, self.submit)
        if job.larger:
            check_served(job.larger, options.get("model"), await self.models())
        batch = await self.submit(job.rows, **job.options)
        try:
            await batch._taken_up(bool(job.larger))
            while job.is_to_escalate(await batch._watched()):
                await batch.escalate(str(job.larger), agree=job.agree, wait=False)
        except asyncio.CancelledError:
            if options.get("key") is None:
                await batch.cancel()
            raise
        joined: T = await batch._beside(job)
        return joined

    async def estimate(
        self,
        rows: Source,
        *,
        sample: float | None = None,
        gpu_hour: float | None = None,
        **options: Any,
    ) -> Estimate:
        """As `Client.estimate`."""
        estimator = await asyncio.to_thread(estimator_for, rows, sample, gpu_hour, options)
        return await self._estimate(estimator, options)

    async def _estimate(self, estimator: Estimator, options: Mapping[str, Any]) -> Estimate:
        for lines in estimator.samples():
            batch = await self.submit(lines, **for_queue(options))
            try:
                estimator.begin(await batch._watched())
                async for result in batch.results():
                    estimator.add(result)
            finally:
                await batch.delete()
        return estimator.estimate(await self._replicas_of(estimator.model))

    async def _replicas_of(self, model: str) -> int:
        """One, unless the caller may see the fleet."""
        with suppress(BatchmillError):
            for each in (fleet := await self.fleet()):
                if each.model == model or len(fleet) == 1:
                    return max(each.ready + each.loading, 1)
        return 1

    def open_batch(
        self,
        *,
        model: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        owner: str = DEFAULT_OWNER,
        priority: int = 0,
        deadline: float | None = None,
        cache: str | None = None,
        dedupe: bool = True,
    ) -> AbstractAsyncContextManager[OpenBatch]:
        """A batch that takes calls as they are made, for as long as the block runs.

        `model` and `overrides` are the calls' defaults. An exception cancels the batch.
        """
        return self._open_batch(BatchSpec.among(locals()))

    def _open_batch(
        self, spec: BatchSpec, check: Callable[[Row], object] = lambda row: None
    ) -> AbstractAsyncContextManager[OpenBatch]:
        return opened(self._transport, spec, check, lambda: self._waiter.check())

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
        options = QueueOptions(owner=owner, priority=priority, kind="single")
        submission = Submission(self._transport.stage, BatchSpec(RowOptions(), options))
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
        self,
        request: Mapping[str, Any],
        *,
        owner: str = DEFAULT_OWNER,
        whole: bool = False,
        on_wait: Callable[[str], object] | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Run one row ahead of the batches, and give its answer as it is written.

        The last delta has the result, unless RowFailed is raised. Leaving the loop stops the row.
        With `whole`, that is the only delta. `on_wait` is told why the row has not begun.
        """
        _check_request(request)
        async with aclosing(self._transport.answer(request, owner, not whole)) as pieces:
            async for piece in pieces:
                if piece.waiting and on_wait:
                    on_wait(piece.waiting)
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
        search: str | None = None,
    ) -> AsyncGenerator[Status, None]:
        """The status of each batch that has all that is given, newest first."""
        if state not in (None, *get_args(State)):
            raise InvalidInput(f"{state!r} is not one of {', '.join(get_args(State))}")
        async for status in self._transport.statuses(BatchFilter(owner, model, state, key, search)):
            yield status

    async def usage(
        self, *, by: Sequence[str] = GROUPINGS, since: date | None = None
    ) -> list[LedgerEntry]:
        """Tokens and GPU time, grouped by any of "owner", "model" and "day"."""
        return await self._transport.usage([by] if isinstance(by, str) else by, since)

    async def caches(self, *, owner: str | None = None) -> list[CacheInfo]:
        """The caches of answers, newest first."""
        return await self._transport.caches(owner)

    async def delete_cache(self, name: str, *, owner: str = DEFAULT_OWNER) -> None:
        """Batches keep their results, and those that are running add no more to it."""
        check_cache_name(name)
        await self._transport.delete_cache(owner, name)

    async def fleet(self) -> list[ModelReport]:
        """Each model's replicas, backlog and speed. A service with keys tells only an admin."""
        return await self._transport.fleet()

    async def models(self) -> list[str]:
        """The names that rows can ask for, those of aliases and adapters included."""
        return await self._transport.models()
