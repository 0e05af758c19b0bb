"""Grouping a batch's rows into parcels, the unit that is stored, leased and sent."""

from collections import defaultdict

from batchmill.records import Record, Row
from batchmill.store.drafts import Draft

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
    """Keeps models apart, and rows that have a result already apart from those that wait."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._filling: defaultdict[tuple[str | None, bool], Filling] = defaultdict(Filling)

    async def add(self, name: str | None, row: Row, record: Record | None) -> None:
        kind = (name, record is None)
        parcel = self._filling[kind]
        parcel.rows.append(row)
        if record:
            parcel.records.append(record)
        parcel.size += len(row.body) + len(row.metadata)
        if len(parcel.rows) == PARCEL_ROWS or parcel.size >= PARCEL_BYTES:
            del self._filling[kind]
            await self._draft.add(name, parcel.rows, parcel.records)

    async def flush(self) -> None:
        for (name, _), parcel in self._filling.items():
            await self._draft.add(name, parcel.rows, parcel.records)
        self._filling.clear()
