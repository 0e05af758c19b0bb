"""The client. `Client` runs this same code for programs without an event loop."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import date
from os import PathLike
from typing import Any, Self

import msgspec

from batchmill.config import redis_url
from batchmill.follow import (
    BatchWaiter,
    Pages,
    Rendering,
    Status,
    as_committed,
    in_input_order,
    status_of,
)
from batchmill.inputs import Reader, Schema, Source, fields_in, with_schema
from batchmill.protocol import FLAGS, InvalidInput, QueueUnavailable, Result, RowFailed, result_of
from batchmill.store import BatchOptions, Connection, batches, fleet, ledger, retries
from batchmill.submit import Submission, checked_overrides, chunks_of

DEFAULT_OWNER = "default"
# How long the result of a `generate` call outlives a caller that died.
ABANDONED_SECONDS = 600


class AsyncBatch:
    """A handle on a batch. It holds no state, so any process can make one from the id."""

    def __init__(self, connection: Connection, waiter: BatchWaiter, id: str) -> None:
        self._connection = connection
        self._waiter = waiter
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncBatch({self.id!r})"

    async def status(self) -> Status:
        return status_of(await self._describe(), await fleet.read(self._connection))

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

    def results(self, *, wait: bool = True) -> AsyncIterator[Result]:
        """A result for every row, in input order. With `wait=False`, only those so far."""
        return _results(in_input_order(self._pages(wait)))

    def as_completed(self) -> AsyncIterator[Result]:
        """A result for every row, as they finish."""
        return _results(self._pages(wait=True))

    async def cancel(self) -> Status:
        """Stop the batch. Finished rows keep their results; the rest get `batch_cancelled`."""
        await batches.cancel(self._connection, self.id)
        return await self.status()

    async def retry(
        self, *, flags: Sequence[str] = (), overrides: Mapping[str, Any] | None = None
    ) -> Status:
        """As `Batch.retry`."""
        wanted = [flags] if isinstance(flags, str) else list(flags) or [retries.FAILED]
        for flag in wanted:
            if flag not in (*FLAGS, retries.FAILED):
                raise InvalidInput(f"{flag!r} is not one of {', '.join(FLAGS)} or {retries.FAILED}")
        changes = checked_overrides(dict(overrides or {}))
        if "model" in changes:
            raise InvalidInput("a retry cannot change the model; submit the rows again")
        await retries.retry(self._connection, self.id, wanted, changes)
        return await self.status()

    async def delete(self) -> None:
        """Stop the batch and remove it with its results. Its tokens stay in the ledger."""
        await self.status()
        await batches.delete(self._connection, self.id)

    async def _describe(self) -> batches.StoredBatch:
        return await batches.describe_one(self._connection, self.id)

    async def _answer_fields(self) -> dict[str, str] | None:
        return fields_in(msgspec.json.decode((await self._describe()).fields["labels"]))

    def _pages(self, wait: bool, rendering: Rendering | None = None) -> Pages:
        return as_committed(self._connection, self.id, self._waiter if wait else None, rendering)


async def _results(pages: Pages) -> AsyncIterator[Result]:
    async with aclosing(pages):
        async for page in pages:
            for record in page:
                yield result_of(record)


class AsyncClient:
    """A connection to the queue, to share between the tasks of one event loop."""

    def __init__(self, url: str | None = None) -> None:
        self._connection = Connection(redis_url(url))
        self._waiter = BatchWaiter(self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._waiter.close()
        await self._connection.close()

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
    ) -> AsyncBatch:
        """As `Client.submit`. `rows` may also be an async iterable."""
        options = BatchOptions(owner, priority, key, deadline)
        reader = Reader(prompt, system, id_column, encoding, quoted=quoted, defer=True)
        overrides = with_schema(overrides, schema)
        async with Submission(
            self._connection,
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
            return self.batch(await submission.publish())

    async def generate(
        self,
        request: Mapping[str, Any],
        *,
        timeout: float | None = None,
        owner: str = DEFAULT_OWNER,
        priority: int = 0,
    ) -> Result:
        """Run one row and return its completion, or raise RowFailed. Nothing is left behind."""
        if not isinstance(request, Mapping):
            raise InvalidInput('the request must be a mapping, such as {"messages": [...]}')
        options = BatchOptions(owner, priority, keep_seconds=ABANDONED_SECONDS)
        submission = Submission(self._connection, options)
        batch = self.batch(submission.id)
        delete_seconds = 2
        try:
            # `wait` can say why it timed out, so this later limit is for a Redis that has stalled.
            async with asyncio.timeout(None if timeout is None else timeout + 1):
                async with submission:
                    await submission.add([request])
                    await submission.publish()
                await batch.wait(timeout)
                (result,) = [result async for result in batch.as_completed()]
            if timeout is None:  # in no hurry, and thousands of calls may be ending at once
                delete_seconds = 30
        finally:
            with suppress(QueueUnavailable, TimeoutError):  # then it expires by itself
                async with asyncio.timeout(delete_seconds):
                    await batches.delete(self._connection, batch.id)
        if result.error:
            raise RowFailed(result)
        return result

    def batch(self, id: str) -> AsyncBatch:
        return AsyncBatch(self._connection, self._waiter, id)

    async def batches(self, *, owner: str | None = None) -> AsyncIterator[Status]:
        """The status of each batch, newest first."""
        serving = await fleet.read(self._connection)
        async for batch in batches.listed(self._connection, owner):
            yield status_of(batch, serving)

    async def usage(
        self, *, by: Sequence[str] = ledger.GROUPINGS, since: date | None = None
    ) -> list[ledger.LedgerEntry]:
        """Token totals, grouped by any of "owner", "model" and "day"."""
        return await ledger.totals(self._connection, [by] if isinstance(by, str) else by, since)
