"""Streams of a batch's results, as they finish."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import closing
from itertools import islice
from typing import Any

from batchmill.follow.forms import Rendering, formed, unpacked
from batchmill.follow.waiter import BatchWaiter
from batchmill.process_pool import ProcessPool
from batchmill.protocol import Record, Row
from batchmill.store import (
    PARCELS_PER_READ,
    PARCELS_PER_STEP,
    Cursor,
    ParcelSource,
    StaleCursor,
    Step,
    damage,
    unpacked_parcels,
)

POLL_SECONDS = 0.2
PAGE_ROWS = 256
AHEAD_BYTES = 16 << 20  # of the pages that are read before they are asked for

Pages = AsyncGenerator[list[Any], None]  # of `Record`, or with a `Rendering`, of `Rendered`


class ResultStream:
    """Gives each row's result once, whatever is retried or rolled back, at a bit for each row."""

    def __init__(self, source: ParcelSource, rendering: Rendering | None = None) -> None:
        self._source = source
        self._render = rendering.render if rendering else None
        self._pool = rendering.pool if rendering else ProcessPool(0)
        self._cursor = Cursor(source.batch)
        self._seen: dict[int, int] = {}  # an open parcel -> how many of its records have been read
        self._reads: deque[asyncio.Task[list[Any]]] = deque()  # of sealed parcels
        self._page_bytes = 0  # of the last of those
        self._given = bytearray()
        self._count = 0
        self.complete = False

    async def catch_up(self, with_open: bool = True) -> Pages:
        """Yield the results that have come since the last call, or only those of whole parcels."""
        rewound = False
        while True:
            try:
                async for step in self._cursor.steps(self._source, PARCELS_PER_STEP, False):
                    self._given = self._given or bytearray(step.total // 8 + 1)
                    async for page in self._read_sealed(step):
                        yield page
                    if step.kind == "open" and not with_open:
                        return
                    async for page in self._read_unsealed(step):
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
        for read in self._reads:
            read.cancel()

    async def _read_sealed(self, step: Step) -> Pages:
        """While more are listed, some reads stay under way, to keep the pool's processes busy."""
        listed = iter(step.parcels if step.kind == "sealed" else ())
        while True:
            ahead = self._pool.ahead if step.kind in ("sealed", "more") else 0
            if len(self._reads) <= min(ahead, AHEAD_BYTES // (self._page_bytes + 1)):
                if not (numbers := list(islice(listed, PARCELS_PER_READ))):
                    return
                self._reads.append(read := asyncio.create_task(self._sealed(numbers)))
                read.add_done_callback(lambda read: read.cancelled() or read.exception())  # no log
                continue
            results = await self._reads.popleft()
            if self._render:
                self._page_bytes = sum([len(each.data) for each in results])
            if page := self._not_given(results, step.total):
                yield page

    async def _sealed(self, numbers: list[int]) -> list[Any]:
        results = []
        for number in numbers:
            self._seen.pop(number, None)
        async for fetched in self._source.fetch(numbers, False, {}):
            unpacking = self._pool.submit(unpacked, fetched, self._render)
            whole, damaged = await asyncio.wrap_future(unpacking)
            results += whole
            for number in damaged:
                parcel = await self._source.salvage(number)
                results += formed(parcel.records, self._render)
        return results

    async def _read_unsealed(self, step: Step) -> Pages:
        batch, is_open, is_rest = self._cursor.batch, step.kind == "open", step.kind == "rest"
        seen = self._seen
        wanted = (
            n for n, done in step.parcels.items() if is_rest or (is_open and done > seen.get(n, 0))
        )
        while numbers := list(islice(wanted, PARCELS_PER_READ)):
            skip = {n: count for n in numbers if (count := seen.pop(n, 0)) and is_open}
            records: list[Record | None] = []
            async for parcel in unpacked_parcels(self._source, numbers, is_rest, skip):
                records += parcel.final_records(batch, step.state) if is_rest else parcel.records
                if is_open:
                    seen[parcel.number] = skip.get(parcel.number, 0) + len(parcel.records)
            if page := self._not_given(formed(filter(None, records), self._render), step.total):
                yield page

    def _unfound(self, total: int) -> list[Any]:
        """Errors for the next rows that damage has left with no record that says whose it is."""
        start = 8 * (len(self._given) - len(self._given.lstrip(b"\xff")))
        gaps = (n for n in range(start, total) if not self._given[n // 8] & 1 << n % 8)
        rows = (Row(index, 0, f"row-{index + 1}", b"") for index in islice(gaps, PAGE_ROWS))
        return formed((damage.lost_row(self._cursor.batch, row) for row in rows), self._render)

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
) -> Pages:
    """Follow the batch to its end, or without a `waiter`, give only the results so far."""
    with closing(ResultStream(source, rendering)) as stream:
        while True:
            async for page in stream.catch_up():
                yield page
            if stream.complete or waiter is None:
                return
            with waiter.expect(source.batch) as ended:
                await asyncio.wait([ended], timeout=POLL_SECONDS)
            if ended.done() and (error := ended.result()):
                raise error


async def as_sealed(source: ParcelSource, rendering: Rendering) -> Pages:
    """Follow the batch to its end at the least cost, which is to read each parcel once.

    An empty page says that there is no more for now. The caller should then wait a while.
    """
    with closing(ResultStream(source, rendering)) as stream:
        while True:
            async for page in stream.catch_up(with_open=False):
                yield page
            if stream.complete:
                return
            yield []


async def with_rows(source: ParcelSource, form: Callable[[str, Row, Record], Any]) -> Pages:
    """The results so far, each as `form` makes it of its model's name, its row and itself."""
    cursor, read = Cursor(source.batch), set[int]()
    async for step in cursor.steps(source, PARCELS_PER_STEP, True):
        numbers = (number for number in step.parcels if number not in read)
        while some := list(islice(numbers, PARCELS_PER_READ)):
            async for parcel in unpacked_parcels(source, some, True, {}):
                read.add(parcel.number)
                records = parcel.final_records(source.batch, step.state)
                pairs = zip((row for row, _ in parcel.rows), records, strict=True)
                yield [form(parcel.name or "", row, record) for row, record in pairs if record]
