"""Grouping a batch's rows into parcels, the unit that is stored, leased and sent."""

from collections import defaultdict

from batchmill.records import Record, Row
from batchmill.store.batches import Draft

# Fewer rows make Serve's cost per call the limit; more leave one replica with a long tail.
PARCEL_ROWS = 64
PARCEL_BYTES = 1 << 20


class Filling:
    """A parcel that is not full yet."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.records: list[Record] = []
        self.size = 0


class Packer:
    """Fills one parcel for each model, and one with rows whose results are already known."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._filling: defaultdict[str | None, Filling] = defaultdict(Filling)

    async def add_waiting(self, name: str, row: Row) -> None:
        await self._add(name, row)

    async def add_settled(self, row: Row, record: Record) -> None:
        self._filling[None].records.append(record)
        await self._add(None, row)

    async def flush(self) -> None:
        for name in list(self._filling):
            await self._upload(name)

    async def _add(self, name: str | None, row: Row) -> None:
        parcel = self._filling[name]
        parcel.rows.append(row)
        parcel.size += len(row.body) + len(row.metadata)
        if len(parcel.rows) == PARCEL_ROWS or parcel.size >= PARCEL_BYTES:
            await self._upload(name)

    async def _upload(self, name: str | None) -> None:
        parcel = self._filling.pop(name)
        if name is None:
            await self._draft.add_settled(parcel.rows, parcel.records)
        else:
            await self._draft.add_waiting(name, parcel.rows)
