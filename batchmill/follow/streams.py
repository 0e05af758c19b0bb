"""Streams of a batch's results, as they finish."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import closing
from itertools import islice
from typing import Any

from batchmill.follow.prefetch import AHEAD_BYTES, Prefetcher, started
from batchmill.follow.rendering import Rendering, formed, unpacked
from batchmill.follow.waiter import BatchWaiter
from batchmill.processes import ProcessPool
from batchmill.protocol import Row
from batchmill.store import (
    PARCELS_PER_READ,
    PARCELS_PER_STEP,
    Cursor,
    FetchedParcel,
    ParcelSource,
    StaleCursor,
    Step,
    damage,
)

POLL_SECONDS = 0.2
PAGE_ROWS = 256

Pages = AsyncGenerator[list[Any], None]  # of `StoredResult`, or with a `Rendering`, of `Rendered`


class ResultStream:
    """Gives each row's result once, whatever is retried or rolled back, at a bit for each row."""

    def __init__(
        self,
        source: ParcelSource,
        rendering: Rendering | None = None,
        pool: ProcessPool | None = None,
    ) -> None:
        self._source = source
        self._rendering = rendering
        self._needs_rows = bool(rendering and rendering.needs_rows)
        self._pool = pool or ProcessPool(0)
        self._cursor = Cursor(source.batch)
        self._seen: dict[int, int] = {}  # an open parcel -> how many of its records have been read
        self._sealed = Prefetcher(source)
        self._reads: deque[asyncio.Task[list[Any]]] = deque()  # each unpacks a few sealed parcels
        self._page_bytes = 0  # of the last one
        self._given = bytearray()
        self._count = 0
        self.complete = False

    async def catch_up(self, with_open: bool = True) -> Pages:
        """Yield the results that have come since the last call, or only those of whole parcels."""
        rewound = False
        while True:
            try:
                async for step in self._cursor.steps(self._source, PARCELS_PER_STEP, False):
                    self._given += bytes(max(0, step.total // 8 + 1 - len(self._given)))
                    async for page in self._read_sealed(step):
                        yield page
                    if step.kind == "open" and not with_open:
                        return
                    async for page in self._read_here(step):
                        yield page
                    self.complete = step.state != "running" and self._count == step.total
                    if self.complete:
                        return
            except StaleCursor:  # a retry lists the parcels that it reopens again, further on
                position = self._cursor.position
            else:
                if step.kind != "end":
                    return
                if rewound:
                    while page := self._not_given(self._unfound(step.total), step.total):
                        yield page
                    self.complete = True
                    return
                position, rewound = 0, True  # a restart of Redis has moved results behind it
            self._cursor, self._seen = Cursor(self._cursor.batch, position=position), {}

    def close(self) -> None:
        self._sealed.close()
        for read in self._reads:
            read.cancel()

    async def _read_sealed(self, step: Step) -> Pages:
        """While more are listed, some work stays under way, to keep the pool's processes busy."""
        numbers = step.parcels if step.kind == "sealed" and not self._needs_rows else {}
        for number in numbers:
            self._seen.pop(number, None)
        listed = iter(numbers)
        while True:
            ahead = self._pool.ahead if step.kind in ("sealed", "more") else 0
            if len(self._reads) > min(ahead, AHEAD_BYTES // (self._page_bytes + 1)):
                results = await self._reads.popleft()
                if self._rendering:
                    self._page_bytes = sum([len(each.data) for each in results])
                if page := self._not_given(results, step.total):
                    yield page
            elif fetched := await self._sealed.take(listed, ahead):
                self._reads.append(started(self._unpacked(fetched)))
            else:
                return

    async def _unpacked(self, fetched: list[FetchedParcel]) -> list[Any]:
        unpacking = self._pool.submit(unpacked, fetched, self._rendering)
        results, damaged = await asyncio.wrap_future(unpacking)
        for number in damaged:
            parcel = await self._source.salvage(number)
            results += formed(parcel.records, self._rendering)
        return results

    async def _read_here(self, step: Step) -> Pages:
        """Parcels that are not sealed, and any whose rows are needed."""
        batch, is_open, is_rest = self._cursor.batch, step.kind == "open", step.kind == "rest"
        seen, with_rows = self._seen, is_rest or self._needs_rows
        wanted = (
            n
            for n, done in step.parcels.items()
            if (done > seen.get(n, 0) if is_open else with_rows)
        )
        while numbers := list(islice(wanted, PARCELS_PER_READ)):
            skip = {n: count for n in numbers if (count := seen.pop(n, 0)) and not with_rows}
            async for fetched in self._source.fetch(numbers, with_rows, skip):
                page = []
                for each in fetched:
                    parcel = each.unpacked() or await self._source.salvage(each.held.number)
                    found = parcel.final_records(batch, step.state) if is_rest else parcel.records
                    new = self._not_given([*filter(None, found)], step.total)
                    page += formed(new, self._rendering, parcel)
                    if is_open:
                        seen[parcel.number] = skip.get(parcel.number, 0) + len(parcel.records)
                if page:
                    yield page

    def _unfound(self, total: int) -> list[Any]:
        """Errors for the next rows that damage has left with no record that says whose it is."""
        start = 8 * (len(self._given) - len(self._given.lstrip(b"\xff")))
        gaps = (n for n in range(start, total) if not self._given[n // 8] & 1 << n % 8)
        rows = (Row(index, 0, f"row-{index + 1}", b"") for index in islice(gaps, PAGE_ROWS))
        return formed((damage.lost_row(self._cursor.batch, row) for row in rows), self._rendering)

    def _not_given(self, results: list[Any], total: int) -> list[Any]:
        page, given = [], self._given
        for result in results:
            index = result.index
            byte, bit = index >> 3, 1 << (index & 7)
            if 0 <= index < total and not given[byte] & bit:
                given[byte] |= bit
                page.append(result)
        self._count += len(page)
        return page


async def as_committed(
    source: ParcelSource,
    waiter: BatchWaiter | None,
    rendering: Rendering | None = None,
    pool: ProcessPool | None = None,
    when_sealed: bool = False,
) -> Pages:
    """Follow the batch to its end, or without a `waiter`, give only the results so far.

    `when_sealed` costs the least, since it reads each parcel once. An empty page then says that
    there is no more for now, and the caller does the waiting.
    """
    with closing(ResultStream(source, rendering, pool)) as stream:
        while True:
            async for page in stream.catch_up(with_open=not when_sealed):
                yield page
            if stream.complete or waiter is None:
                return
            if when_sealed:
                yield []
                continue
            with waiter.expect(source.batch) as ended:
                await asyncio.wait([ended], timeout=POLL_SECONDS)
            if ended.done() and (error := ended.result()):
                raise error
