"""Reading a batch's results, a bounded page at a time."""

from collections.abc import AsyncIterator

import msgspec

from batchmill.records import Record, Row, RowError, unpack_records, unpack_rows
from batchmill.store.batches import not_found
from batchmill.store.connection import Connection

PARCELS_A_PAGE = 16
CANCELLED = RowError("batch_cancelled", "the batch was cancelled before this row finished")

_decode_record = msgspec.msgpack.Decoder(Record).decode


class Cursor:
    """A reader's place in a batch's results, in the order of their commits."""

    def __init__(self, connection: Connection, batch: str) -> None:
        self._connection = connection
        self._batch = batch
        self._position = 0
        self._seen: dict[int, int] = {}
        self.state = "running"  # the batch's, as of the last page

    async def catch_up(self) -> AsyncIterator[list[Record]]:
        """Yield the records committed since the last call."""
        more = True
        while more:
            reply = await self._connection.run(
                "read", batch=self._batch, position=self._position, seen=self._seen
            )
            if reply is None:
                raise not_found(self._batch)
            state, more, sealed, staged = reply
            self.state = state.decode()
            self._position += len(sealed)
            page: list[Record] = []
            for parcel, packed in sealed:
                page += unpack_records(packed)[self._seen.pop(parcel, 0) :]
            for parcel, records in staged:
                self._seen[parcel] = self._seen.get(parcel, 0) + len(records)
                page += map(_decode_record, records)
            if page:
                yield page


async def parcels(
    connection: Connection, batch: str, skip_sealed: bool = False
) -> AsyncIterator[list[tuple[Row, Record | None]]]:
    """Yield each parcel's rows beside their records."""
    start, total = 0, 1
    while start < total:
        reply = await connection.run(
            "parcels", batch=batch, start=start, count=PARCELS_A_PAGE, skip_sealed=skip_sealed
        )
        if reply is None:
            raise not_found(batch)
        total, found = reply
        start += PARCELS_A_PAGE
        for rows, sealed, staged in found:
            records = unpack_records(sealed) if sealed else map(_decode_record, staged)
            by_index = {record.index: record for record in records}
            yield [(row, by_index.get(row.index)) for row in unpack_rows(rows)]


async def cancellations(connection: Connection, batch: str) -> AsyncIterator[list[Record]]:
    """Yield an error for each row that a cancelled batch left without a result.

    They are made on reading, so that cancelling ten million rows is one small write.
    """
    async for parcel in parcels(connection, batch, skip_sealed=True):
        yield [
            Record(
                f"{batch.removeprefix('batch_')}{row.index:x}",
                row.index,
                row.line,
                row.custom_id,
                row.metadata,
                attempts=0,
                error=CANCELLED,
            )
            for row, record in parcel
            if record is None
        ]
