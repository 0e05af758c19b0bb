"""Ordering a batch's rows and cutting them into parcels, the unit that is stored, leased and sent.

Rows wait on scratch disk until the last has come, because any two of them may share a prefix.
"""

import asyncio
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby, islice, starmap
from sqlite3 import Connection
from typing import IO, TypeVar

import msgspec
from msgspec.structs import force_setattr, replace

from batchmill.processes import (
    ROWS_PER_INSERT,
    ProcessPool,
    insert_rows,
    scratch_database,
    scratch_file,
)
from batchmill.protocol import Row, StoredResult
from batchmill.store import MAX_SEATS, Filling, Hits, KnownParcel, Staging, fixed_request, seats_of
from batchmill.submit.lookup import CacheCheck, CacheLookup
from batchmill.submit.ordering import Run, SortKey, branch_ranks, group_rank, groups

# Fewer rows make Serve's cost per call the limit; more leave one replica with a long tail.
PARCEL_ROWS = 64
PARCEL_BYTES = 1 << 20
GROUP_BYTES = 8 << 20  # a parcel may grow to this to keep a prefix group whole
# A parcel has at most one in so many of the rows that are left, so that a small batch, and the
# end of a large one, can spread over this many replicas.
SPREAD = 32
PARCELS_AT_ONCE = 64  # made in one turn of the sorting thread, unless they are large
KNOWN_BYTES = 2 << 20  # of the known rows that share one decoding of their block

# A row goes by where it starts in the scratch file, which is in the order of the input.
SCHEMA = """
CREATE TABLE waiting (at INTEGER PRIMARY KEY, name, key, hash, tokens);
CREATE TABLE refused (at, record);
CREATE TABLE groups (outer_prefix, rank, tokens, runs);
CREATE TABLE branches (prefix PRIMARY KEY, tokens, rank) WITHOUT ROWID;
"""
RUNS = """
SELECT key, min(at) AS first, count(*), tokens FROM waiting WHERE name IS ?
GROUP BY coalesce(hash, at) ORDER BY key, first
"""
LEFT = "SELECT name, count(*) FROM waiting GROUP BY name"
BRANCHES = "INSERT INTO branches SELECT outer_prefix, max(tokens), NULL FROM groups GROUP BY 1"
LONGEST_UNDER = "SELECT max(tokens) FROM branches WHERE prefix BETWEEN ? AND ?"
GROUPS = """
SELECT runs FROM groups JOIN branches ON prefix = outer_prefix
ORDER BY CAST(branches.rank || groups.rank AS BLOB)
"""
REPEATS = """
SELECT waiting.at FROM waiting AS first JOIN waiting USING (hash, name)
WHERE first.at = ? AND waiting.at > first.at ORDER BY waiting.at
"""

Parcel = tuple[str | None, list[Row], list[StoredResult]]
P = TypeVar("P", Parcel, KnownParcel)
Places = list[tuple[int, int]]  # of the runs in a group, each with its length

_encode = msgspec.msgpack.Encoder().encode
_decode_row = msgspec.msgpack.Decoder(Row).decode
_decode_places = msgspec.msgpack.Decoder(Places).decode
_decode_record = msgspec.msgpack.Decoder(StoredResult).decode


def parcel_rows(left: int) -> int:
    return max(1, min(left // SPREAD, PARCEL_ROWS))


def cut(
    grouped: Iterable[Places], rows_at: Callable[[int, int], Iterable[Row]], left: int
) -> Iterator[list[Row]]:
    """Fill parcels with whole groups of runs. `left` counts all the rows."""
    parcel: list[Row] = []
    size = seats = 0
    usual = parcel_rows(left)
    for runs in grouped:
        in_group = runs[0][1] if len(runs) == 1 else sum([length for _, length in runs])
        is_full = len(parcel) + in_group > usual or size >= PARCEL_BYTES
        for at, length in runs:
            spreads = None
            for row in rows_at(at, length):
                its_seats = seats_of(row)
                if spreads is None:
                    is_full = is_full or seats + length * its_seats > MAX_SEATS
                    spreads = 1 < length == in_group and not fixed_request(row)
                is_full = is_full or len(parcel) >= (usual if spreads else PARCEL_ROWS)
                if parcel and (is_full or seats + its_seats > MAX_SEATS or size >= GROUP_BYTES):
                    yield parcel
                    left, parcel, size, seats = left - len(parcel), [], 0, 0
                    usual = parcel_rows(left)
                is_full = False
                parcel.append(row)
                seats += its_seats
                size += len(row.body) + len(row.metadata)
    if parcel:
        yield parcel


class Packer:
    """Keeps models apart, and rows that are refused or known apart from those that wait."""

    def __init__(self, staged: Staging) -> None:
        self._staged = staged
        self._first: tuple[str | None, Row, StoredResult | SortKey] | None = None
        self._counts: Counter[str | None] = Counter()  # by model; refused rows have none
        self._waiting: list[tuple[object, ...]] = []  # for the table of that name
        self._end = 0  # of the scratch file
        self._lookup = staged.cache and CacheLookup(staged.cache, self._scratch, PARCEL_ROWS)

    def add(self, name: str | None, row: Row, about: StoredResult | SortKey) -> None:
        """A row comes with its refusal, or else with its model's name and what to sort it by."""
        if self._lookup:
            if isinstance(about, tuple):
                force_setattr(row, "cache_key", about[1])
        elif self._first is None:  # kept aside, so that a single job opens no database
            self._first = (name, row, about)
            return
        elif not self._end:
            self._keep(*self._first)
        self._keep(name, row, about)

    async def look_up(self, batch: Filling, taken: Iterable[list[bytes]]) -> CacheCheck:
        """Set the rows that the cache knows apart."""
        assert self._lookup
        self._insert_waiting()
        rows = {name: count for name, count in self._counts.items() if name}
        with self._interruptible():
            found = await self._lookup.run(rows, batch, taken)
            left = dict(await asyncio.to_thread(lambda: self._scratch.execute(LEFT).fetchall()))
        for name in rows:
            self._counts[name] = left.get(name, 0)
        return found

    async def flush(
        self, pool: ProcessPool, on_key: Callable[[int, bytes], object] | None = None
    ) -> None:
        if not self._end:
            if self._first:
                name, row, about = self._first
                await self._staged.add(
                    name, [row], [about] if isinstance(about, StoredResult) else []
                )
            return
        self._insert_waiting()

        async def in_turn(groups: Iterator[list[P]]) -> AsyncIterator[list[P]]:
            # The first step of a large sort takes minutes, so none runs on the event loop.
            while group := await asyncio.to_thread(lambda: next(groups, None)):
                yield group
                if on_key:
                    for row in (row for name, rows, _ in group if name for row in rows):
                        on_key(row.index, row.cache_key)

        with self._interruptible():
            if self._lookup:
                await self._staged.add_known(in_turn(self._known(self._lookup)), pool)
            pool.close()
            async for group in in_turn(iter(partial(_some_of, self._parcels()), [])):
                for parcel in group:
                    await self._staged.add(*parcel)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            self._scratch.interrupt()
            raise

    @cached_property
    def _scratch(self) -> Connection:
        database = scratch_database(SCHEMA)
        weakref.finalize(self, database.close)  # not sooner: a thread may outlive a cancellation
        return database

    @cached_property
    def _file(self) -> IO[bytes]:
        weakref.finalize(self, (file := scratch_file()).close)
        return file

    def _keep(self, name: str | None, row: Row, about: StoredResult | SortKey) -> None:
        at, packed = self._end, _encode(row)
        self._end += self._file.write(len(packed).to_bytes(4) + packed)
        self._counts[name] += 1
        if isinstance(about, StoredResult):
            self._scratch.execute("INSERT INTO refused VALUES (?, ?)", (at, _encode(about)))
            return
        self._waiting.append((at, name, *about))
        if len(self._waiting) == ROWS_PER_INSERT or len(packed) > PARCEL_BYTES:
            self._insert_waiting()

    def _insert_waiting(self) -> None:
        insert_rows(self._scratch, "asked" if self._lookup else "waiting", self._waiting)
        self._waiting.clear()

    def _known(self, lookup: CacheLookup) -> Iterator[list[KnownParcel]]:
        """Groups of parcels whose answers are in one block."""
        for _, its in groupby(lookup.hits(), lambda found: (found[1].segment, found[1].block)):
            parcels = (
                parcel
                for name, hits, places in its
                for parcel in _within_bytes(name, map(self._row, places), hits)
            )
            yield from iter(partial(_some_of, parcels, KNOWN_BYTES), [])

    def _parcels(self) -> Iterator[Parcel]:
        for name, count in (+self._counts).items():
            if name is not None:
                for rows in cut(self._ordered(name, count), self._rows_at, count):
                    yield name, rows, []
            else:
                yield from self._refused()

    def _ordered(self, name: str | None, count: int) -> Iterator[Places]:
        """The prefix groups: related ones together, then the longest, then as they first appear."""
        execute = self._scratch.execute
        execute("DELETE FROM groups")
        execute("DELETE FROM branches")
        found = groups(execute(RUNS, (name,)), parcel_rows(count))
        insert_rows(self._scratch, "groups", starmap(_group_row, found))
        execute(BRANCHES)
        (longest_key,) = execute("SELECT max(length(prefix)) FROM branches").fetchone()
        branches = (
            (
                prefix,
                *execute(LONGEST_UNDER, (prefix, prefix.ljust(longest_key, b"\xff"))).fetchone(),
            )
            for (prefix,) in execute("SELECT prefix FROM branches ORDER BY prefix")
        )
        self._scratch.executemany(
            "UPDATE branches SET rank = ?2 WHERE prefix = ?1", branch_ranks(branches)
        )
        return (_decode_places(packed) for (packed,) in execute(GROUPS))

    def _rows_at(self, first: int, length: int) -> Iterable[Row]:
        return [self._row(first)] if length == 1 else self._repeats(first)

    def _repeats(self, first: int) -> Iterator[Row]:
        self._scratch.execute("CREATE INDEX IF NOT EXISTS by_hash ON waiting (hash, name)")
        body = (row := self._row(first)).body
        yield replace(row, repeated=True)
        for (at,) in self._scratch.execute(REPEATS, (first,)):
            yield replace(self._row(at), body=body, repeated=True)

    def _refused(self) -> Iterator[Parcel]:
        rows: list[Row] = []
        records: list[StoredResult] = []
        size = 0
        for at, record in self._scratch.execute("SELECT at, record FROM refused"):
            rows.append(self._row(at))
            records.append(_decode_record(record))
            size += len(rows[-1].body) + len(rows[-1].metadata) + len(record)
            if len(rows) == PARCEL_ROWS or size >= PARCEL_BYTES:
                yield None, rows, records
                rows, records, size = [], [], 0
        if rows:
            yield None, rows, records

    def _row(self, at: int) -> Row:
        file = self._file
        file.seek(at)
        row = _decode_row(file.read(int.from_bytes(file.read(4))))
        if self._lookup and (key := self._lookup.key_at(at)):
            force_setattr(row, "cache_key", key)
        return row


def _within_bytes(name: str, rows: Iterable[Row], hits: Hits) -> Iterator[KnownParcel]:
    part, size, slots = [], 0, hits.slots
    for row in rows:
        part.append(row)
        size += len(row.body) + len(row.metadata)
        if size >= PARCEL_BYTES or len(part) == len(slots):
            yield name, part, replace(hits, slots=slots[: len(part)])
            part, size, slots = [], 0, slots[len(part) :]


def _group_row(outer_prefix: bytes, runs: list[Run]) -> tuple[object, ...]:
    _, first, length, tokens = runs[0]
    places = [(first, length)]
    for _, at, length, its_tokens in runs[1:]:
        first, tokens = min(first, at), max(tokens, its_tokens)
        places.append((at, length))
    return outer_prefix, group_rank(first, tokens), tokens, _encode(places)


def _some_of(parcels: Iterator[P], most_bytes: int = PARCEL_BYTES) -> list[P]:
    some, size = [], 0
    for parcel in islice(parcels, PARCELS_AT_ONCE):
        some.append(parcel)
        size += sum([len(row.body) + len(row.metadata) for row in parcel[1]])
        if size >= most_bytes or parcel[0] is None:
            break
    return some
