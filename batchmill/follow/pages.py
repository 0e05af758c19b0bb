"""Results a page at a time, for a reader whose whole memory is a cursor that fits in a URL."""

from batchmill.protocol import StoredResult
from batchmill.store import Connection, Cursor, Step, StoredParcels, read_parcel

MAX_PARTIAL_PARCELS = 128  # the rows of any further open parcels come when those are sealed
PAGE_BYTES = 8 << 20


class ResultPage:
    """The records that come after a cursor, which it moves past them."""

    def __init__(self, connection: Connection, cursor: Cursor, limit: int) -> None:
        self._connection = connection
        self._cursor = cursor
        self._limit = limit
        self._bytes = 0
        self.records: list[StoredResult] = []
        self.done = False  # whether every row has been given

    @property
    def full(self) -> bool:
        return len(self.records) >= self._limit or self._bytes >= PAGE_BYTES

    async def fill(self) -> None:
        partial, source = self._cursor.given, StoredParcels(self._connection, self._cursor.batch)
        async for step in self._cursor.steps(source, count=1, once=True):
            self.done = step.kind == "end"
            for number, rows_done in step.parcels.items():
                if step.kind == "open":
                    given = int.from_bytes(partial.get(number, b"")).bit_count()
                    if given >= rows_done or (not given and len(partial) >= MAX_PARTIAL_PARCELS):
                        continue
                if self.full or not await self._take(step, number):
                    return

    async def _take(self, step: Step, number: int) -> bool:
        """Add what is new in a parcel. Returns whether it all fitted."""
        cursor = self._cursor
        parcel = await read_parcel(self._connection, cursor.batch, number)
        given = int.from_bytes(cursor.given.pop(number, b""), "little")
        fitted = True
        for slot, record in enumerate(parcel.final_records(cursor.batch, step.state)):
            if record and not given >> slot & 1 and (fitted := not self.full):
                given |= 1 << slot
                self.records.append(record)
                self._bytes += len(record.metadata)
                self._bytes += record.completion.size if record.completion else 0
        if step.kind == "open" or not fitted:
            cursor.given[number] = given.to_bytes(given.bit_length() // 8 + 1, "little")
        return fitted
