"""Reading stored parcels with their results, a few at a time. Damage costs only what it touches."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import Row, RowError, StoredResult
from batchmill.store.connection import Connection
from batchmill.store.packed import Damaged, has_checksum, unpack, unpack_record, unpack_rows
from batchmill.store.queue import batches, damage
from batchmill.store.storage import ObjectStore, StorageUnavailable

PARCELS_PER_READ = 16
NEVER_RAN = {
    "cancelled": RowError("batch_cancelled", "the batch was cancelled before this row finished"),
    "expired": RowError("batch_expired", "the batch's deadline passed before this row finished"),
}


class StoredParcel(Struct, frozen=True):
    number: int
    name: str | None  # its model's; None if its rows can never run
    records: list[StoredResult]
    rows: list[tuple[Row, StoredResult | None]]  # empty if it was read without them
    # What is wrong with its "rows" or "results". Stand-ins then have their place above.
    damage: dict[str, str] = {}
    unchecked: bool = False  # whether a release that wrote no checksums stored part of it

    def final_records(self, batch: str, state: str) -> Iterator[StoredResult | None]:
        """Each row's result, given its batch's state. None is a row that may still get one.

        Errors for rows that never ran are made here, so that cancelling is one small write.
        """
        for row, record in self.rows:
            if record is None and state in NEVER_RAN:
                id = f"{batch.removeprefix('batch_')}{row.index:x}"
                record = row.earlier or row.result(id, error=NEVER_RAN[state])
            yield record


class _Held(Struct, array_like=True):
    """A parcel as `lua/parcels.lua` gives it."""

    number: int
    name: bytes
    rows: bytes
    results: bytes
    committed: list[bytes]
    done: bytes
    first: int
    last: int
    reopened: bytes


class FetchedParcel(Struct, frozen=True):
    """A parcel that is still packed. None is an object that is missing or cannot be read."""

    held: _Held
    rows: bytes | None
    results: bytes | None
    with_rows: bool

    def unpacked(self) -> StoredParcel | None:
        """None if it is damaged, and so for `salvage_parcel`."""
        if self.rows is not None and self.results is not None:
            with suppress(Damaged):
                return _unpacked(self.held, self.rows, self.results, self.with_rows)
        return None

    @property
    def size(self) -> int:
        return len(self.rows or b"") + len(self.results or b"") + sum(map(len, self.held.committed))

    def to_send(self) -> "FetchedParcel":
        """Without the objects' names, or in Redis their second copies."""
        held = replace(self.held, rows=b"", results=self.held.results[:1])
        return replace(self, held=held)


async def all_parcels(
    connection: Connection, batch: str, skip_sealed: bool = False, start: int = 0
) -> AsyncIterator[StoredParcel]:
    numbers = range(start, (await batches.describe_rows(connection, batch)).parcels)
    async for parcel in read_parcels(connection, batch, numbers, skip_sealed):
        yield parcel


async def read_parcel(
    connection: Connection, batch: str, number: int, with_rows: bool = True
) -> StoredParcel:
    ((fetched,),) = [each async for each in fetch_parcels(connection, batch, [number], with_rows)]
    return fetched.unpacked() or await salvage_parcel(connection, batch, number)


async def read_parcels(
    connection: Connection, batch: str, numbers: Iterable[int], skip_sealed: bool = False
) -> AsyncIterator[StoredParcel]:
    async for fetched in fetch_parcels(connection, batch, numbers, skip_sealed=skip_sealed):
        for each in fetched:
            yield each.unpacked() or await salvage_parcel(connection, batch, each.held.number)


async def fetch_parcels(
    connection: Connection,
    batch: str,
    numbers: Iterable[int],
    with_rows: bool = True,
    seen: Mapping[int, int] = {},
    skip_sealed: bool = False,
    at_once: int = PARCELS_PER_READ,
) -> AsyncGenerator[list[FetchedParcel], None]:
    """It waits, and computes nothing. Of an open parcel, the first `seen` results are left out.

    It takes `at_once` parcels from the storage at a time.
    """
    options = {"with_rows": with_rows, "skip_sealed": skip_sealed, "seen": seen}
    wanted, start = list(numbers), 0
    while page := wanted[start : start + PARCELS_PER_READ]:
        passed, objects, found = await _read(connection, batch, parcels=page, **options)
        start += passed
        for first in range(0, len(found), at_once):
            some = found[first : first + at_once]
            try:
                got = await objects.get_all(n for held in some for n in (held.rows, held.results))
            except StorageUnavailable:
                await batches.describe_rows(connection, batch)  # it may just have been deleted
                raise
            yield [FetchedParcel(h, got.get(h.rows), got.get(h.results), with_rows) for h in some]


async def _read(
    connection: Connection, batch: str, **options: object
) -> tuple[int, ObjectStore, list[_Held]]:
    while reply := await connection.run("parcels", batch=batch, **options):
        passed, storage, found = reply[0], reply[1], msgspec.convert(reply[2], list[_Held])
        if not found or await _read_on(connection, batch, found[-1]):
            return passed, ObjectStore(storage.decode(), batch), found
    raise batches.not_found(batch)


async def _read_on(connection: Connection, batch: str, held: _Held) -> bool:
    """Add the committed records that the reply had no room for. False if they have gone since."""
    place = {"parcel": held.number, "last": held.last, "reopened": held.reopened.decode()}
    while (first := held.first + len(held.committed)) < held.last:
        if not (more := await connection.run("committed", batch=batch, first=first, **place)):
            return False
        held.committed += more
    return True


def _unpacked(held: _Held, rows: bytes, results: bytes, with_rows: bool) -> StoredParcel:
    records = _sealed_records(held, results)
    records += map(unpack_record, held.committed)
    beside = _beside(unpack_rows(rows), records) if with_rows else []
    if any(record is None and _is_done(held, slot) for slot, (_, record) in enumerate(beside)):
        raise Damaged("is not of this parcel")
    unchecked = not all(has_checksum(each) for each in (rows, results) if each)
    return StoredParcel(held.number, held.name.decode() or None, records, beside, {}, unchecked)


def _sealed_records(held: _Held, results: bytes) -> list[StoredResult]:
    return unpack(results, list[StoredResult]) if held.results or held.done == b"sealed" else []


def _beside(rows: list[Row], records: list[StoredResult]) -> list[tuple[Row, StoredResult | None]]:
    by_index = {record.index: record for record in records}
    return [(row, by_index.get(row.index)) for row in rows]


def _is_done(held: _Held, slot: int) -> bool:
    return held.done == b"sealed" or held.done[slot : slot + 1] == b"1"


async def salvage_parcel(connection: Connection, batch: str, number: int) -> StoredParcel:
    """Read a parcel again, piece by piece. A row whose result is lost gets an error instead."""
    _, objects, (held,) = await _read(connection, batch, parcels=[number], with_rows=True, seen={})
    wrong: dict[str, str] = {}
    records: list[StoredResult] = []
    try:
        records = _sealed_records(held, await objects.get(held.results))
    except Damaged as error:
        wrong["results"] = str(error)
    for committed in held.committed:
        try:
            records.append(unpack_record(committed))
        except Damaged as error:
            wrong["results"] = str(error)
    try:
        rows = unpack_rows(await objects.get(held.rows))
    except Damaged as error:
        wrong["rows"] = str(error)
        rows = await damage.stand_ins(connection, batch, number)
    await batches.describe_rows(connection, batch)  # a delete under way makes objects go missing

    if not rows:
        pairs = _without_ids(batch, held, records)
    else:
        pairs = _beside(rows, records)
        for slot, (row, record) in enumerate(pairs):
            if record is None and _is_done(held, slot):
                pairs[slot] = row, damage.lost_result(batch, row, bool(held.name and row.body))
                wrong.setdefault("results", "lacks some of its rows")
    found = [record for _, record in pairs if record]
    return StoredParcel(number, held.name.decode() or None, found, pairs, wrong)


def _without_ids(
    batch: str, held: _Held, records: list[StoredResult]
) -> list[tuple[Row, StoredResult | None]]:
    """Only the results can tell which rows these were. With none, even their number is unknown."""
    pairs: list[tuple[Row, StoredResult | None]] = [(damage.id_of(each), each) for each in records]
    done = held.done.count(b"1") if held.done != b"sealed" else len(records) or 1
    size = len(held.done) if held.done != b"sealed" else done
    for slot in range(len(pairs), size or 1):
        row = damage.unknown_row(held.number, slot)
        pairs.append((row, damage.lost_result(batch, row, False) if slot < done else None))
    return pairs
