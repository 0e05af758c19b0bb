"""Streams of a batch's records, as they finish or in input order."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, closing
from itertools import islice

import msgspec

from batchmill.follow.waiter import BatchWaiter
from batchmill.protocol import Record, Row
from batchmill.store import (
    PARCELS_PER_READ,
    Connection,
    Cursor,
    StaleCursor,
    Step,
    damage,
    read_parcels,
    scratch_database,
)

POLL_SECONDS = 0.2
PAGE_ROWS = 256

Pages = AsyncGenerator[list[Record], None]


class ResultStream:
    """Gives each row's record once, whatever is retried or rolled back, at a bit for each row."""

    def __init__(self, connection: Connection, batch: str) -> None:
        self._connection = connection
        self._cursor = Cursor(batch)
        self._seen: dict[int, int] = {}  # an open parcel -> how many of its records have been read
        self._given = bytearray()
        self._count = 0
        self.complete = False

    async def catch_up(self, with_open: bool = True) -> Pages:
        """Yield the records that have come since the last call, or only those of whole parcels."""
        rewound = False
        while True:
            try:
                async for step in self._cursor.steps(self._connection, PARCELS_PER_READ, False):
                    self._given = self._given or bytearray(step.total // 8 + 1)
                    if step.kind == "open" and not with_open:
                        return
                    async for page in self._read(step):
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

    async def _read(self, step: Step) -> Pages:
        batch, is_open, is_rest = self._cursor.batch, step.kind == "open", step.kind == "rest"
        seen = self._seen
        wanted = (n for n, done in step.parcels.items() if not is_open or done > seen.get(n, 0))
        while numbers := list(islice(wanted, PARCELS_PER_READ)):
            skip = {n: count for n in numbers if (count := seen.pop(n, 0)) and is_open}
            records: list[Record | None] = []
            async for parcel in read_parcels(self._connection, batch, numbers, is_rest, skip):
                records += parcel.final_records(batch, step.state) if is_rest else parcel.records
                if is_open:
                    seen[parcel.number] = skip.get(parcel.number, 0) + len(parcel.records)
            if page := self._not_given(filter(None, records), step.total):
                yield page

    def _unfound(self, total: int) -> list[Record]:
        """Errors for the next rows that damage has left with no record that says whose it is."""
        start = 8 * (len(self._given) - len(self._given.lstrip(b"\xff")))
        gaps = (n for n in range(start, total) if not self._given[n // 8] & 1 << n % 8)
        rows = (Row(index, 0, f"row-{index + 1}", b"") for index in islice(gaps, PAGE_ROWS))
        return [damage.lost_row(self._cursor.batch, row) for row in rows]

    def _not_given(self, records: Iterable[Record], total: int) -> list[Record]:
        page = []
        for record in records:
            byte, bit = record.index // 8, 1 << record.index % 8
            if 0 <= record.index < total and not self._given[byte] & bit:
                self._given[byte] |= bit
                page.append(record)
        self._count += len(page)
        return page


async def as_committed(connection: Connection, batch: str, waiter: BatchWaiter | None) -> Pages:
    """Follow the batch to its end, or without a `waiter`, give only the records so far."""
    stream = ResultStream(connection, batch)
    while True:
        async for page in stream.catch_up():
            yield page
        if stream.complete or waiter is None:
            return
        with waiter.expect(batch) as ended:
            await asyncio.wait([ended], timeout=POLL_SECONDS)
        if ended.done() and (error := ended.result()):
            raise error


async def as_sealed(connection: Connection, batch: str) -> Pages:
    """Follow the batch to its end at the least cost, which is to read each parcel once.

    An empty page says that there is no more for now. The caller should then wait a while.
    """
    stream = ResultStream(connection, batch)
    while True:
        async for page in stream.catch_up(with_open=False):
            yield page
        if stream.complete:
            return
        yield []


async def in_input_order(pages: Pages) -> Pages:
    """Give each record once those before it have come, keeping early ones on scratch disk."""
    decode = msgspec.msgpack.Decoder(Record).decode
    with closing(scratch_database("CREATE TABLE early (i INTEGER PRIMARY KEY, record)")) as early:

        def take(start: int | None) -> list[Record]:
            """The next page of kept records; with `start`, only an unbroken run from there."""
            page: list[Record] = []
            for index, record in early.execute(f"SELECT * FROM early ORDER BY i LIMIT {PAGE_ROWS}"):
                if start is not None and index != start + len(page):
                    break
                page.append(decode(record))
            if page:
                early.execute("DELETE FROM early WHERE i <= ?", (page[-1].index,))
            return page

        given = 0
        async with aclosing(pages):
            async for arrived in pages:
                arrived.sort(key=lambda record: record.index)
                due = sum(record.index == given + n for n, record in enumerate(arrived))
                if due or not arrived:
                    given += due
                    yield arrived[:due]
                early.executemany(
                    "INSERT INTO early VALUES (?, ?)",
                    ((record.index, msgspec.msgpack.encode(record)) for record in arrived[due:]),
                )
                while page := take(given):
                    given += len(page)
                    yield page
        while page := take(None):  # an unfinished batch has gaps
            yield page
