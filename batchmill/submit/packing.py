"""Ordering a batch's rows and cutting them into parcels, the unit that is stored, leased and sent.

Rows wait on scratch disk until the last has come, because any two of them may share a prefix.
"""

import asyncio
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from sqlite3 import Connection

import msgspec
from msgspec.structs import replace

from batchmill.protocol import Record, Row
from batchmill.store import MAX_SEATS, Draft, scratch_database, seats_of
from batchmill.submit.ordering import (
    Run,
    branch_ranks,
    expected_tokens,
    group_rank,
    groups,
    prefix_key,
)
from batchmill.submit.repeats import is_deterministic, request_hash

# Fewer rows make Serve's cost per call the limit; more leave one replica with a long tail.
PARCEL_ROWS = 64
PARCEL_BYTES = 1 << 20
GROUP_BYTES = 8 << 20  # a parcel may grow to this to keep a prefix group whole
# A parcel has at most one in so many of the rows that are left, so that a small batch, and the
# end of a large one, can spread over this many replicas.
SPREAD = 32

SCHEMA = """
CREATE TABLE rows (i INTEGER PRIMARY KEY, row);
CREATE TABLE waiting (i INTEGER PRIMARY KEY, name, key, hash, tokens);
CREATE TABLE settled (name, i, record);
CREATE TABLE groups (outer_prefix, rank, tokens, runs);
CREATE TABLE branches (prefix PRIMARY KEY, tokens, rank) WITHOUT ROWID;
"""
RUNS = """
SELECT key, min(i) AS first, count(*), tokens FROM waiting WHERE name IS ?
GROUP BY hash ORDER BY key, first
"""
BRANCHES = "INSERT INTO branches SELECT outer_prefix, max(tokens), NULL FROM groups GROUP BY 1"
LONGEST_UNDER = "SELECT max(tokens) FROM branches WHERE prefix BETWEEN ? AND ?"
GROUPS = """
SELECT runs FROM groups JOIN branches ON prefix = outer_prefix
ORDER BY CAST(branches.rank || groups.rank AS BLOB)
"""
REPEATS = """
SELECT row FROM waiting AS first JOIN waiting USING (hash, name) JOIN rows ON rows.i = waiting.i
WHERE first.i = ? ORDER BY waiting.i
"""

Parcel = tuple[str | None, list[Row], list[Record]]

_encode = msgspec.msgpack.encode
_decode_row = msgspec.msgpack.Decoder(Row).decode
_decode_runs = msgspec.msgpack.Decoder(list[Run]).decode
_decode_body = msgspec.json.decode
_decode_record = msgspec.msgpack.Decoder(Record).decode


def parcel_rows(left: int) -> int:
    return max(1, min(left // SPREAD, PARCEL_ROWS))


def cut(grouped: Iterable[list[tuple[int, Iterator[Row]]]], left: int) -> Iterator[list[Row]]:
    """Fill parcels with whole groups of runs, each with its length. `left` counts all the rows."""
    parcel: list[Row] = []
    size = seats = 0
    for runs in grouped:
        in_group = sum(length for length, _ in runs)
        is_full = len(parcel) + in_group > parcel_rows(left) or size >= PARCEL_BYTES
        for length, rows in runs:
            first = next(rows)
            its_seats = seats_of(first)
            is_full = is_full or seats + length * its_seats > MAX_SEATS
            spreads = 1 < length == in_group and not is_deterministic(_decode_body(first.body))
            for row in chain([first], rows):
                most = parcel_rows(left) if spreads else PARCEL_ROWS
                its_seats = seats_of(row)
                is_full = is_full or len(parcel) >= most or seats + its_seats > MAX_SEATS
                if parcel and (is_full or size >= GROUP_BYTES):
                    yield parcel
                    left, parcel, size, seats = left - len(parcel), [], 0, 0
                is_full = False
                parcel.append(row)
                seats += its_seats
                size += len(row.body) + len(row.metadata)
    if parcel:
        yield parcel


class Packer:
    """Keeps models apart, and rows that have a result already apart from those that wait."""

    def __init__(self, draft: Draft, dedupe: bool = True) -> None:
        self._draft = draft
        self._dedupe = dedupe
        self._first: tuple[str | None, Row, Record | None] | None = None
        self._counts: Counter[tuple[str | None, bool]] = Counter()

    async def add(self, name: str | None, row: Row, record: Record | None) -> None:
        if self._first is None:  # kept aside, so that a single job opens no database
            self._first = (name, row, record)
        else:
            self._keep(name, row, record)

    async def flush(self) -> None:
        if self._first is None:
            return
        name, row, record = self._first
        if not self._counts:
            await self._draft.add(name, [row], [record] if record else [])
            return
        self._keep(name, row, record)
        parcels = self._parcels()
        try:
            # The first step of a large sort takes minutes, so none runs on the event loop.
            while parcel := await asyncio.to_thread(next, parcels, None):
                await self._draft.add(*parcel)
        except asyncio.CancelledError:
            self._scratch.interrupt()
            raise

    @cached_property
    def _scratch(self) -> Connection:
        database = scratch_database(SCHEMA)
        weakref.finalize(self, database.close)  # not sooner: a thread may outlive a cancellation
        return database

    def _keep(self, name: str | None, row: Row, record: Record | None) -> None:
        self._counts[name, record is None] += 1
        execute = self._scratch.execute
        execute("INSERT INTO rows VALUES (?, ?)", (row.index, _encode(row)))
        if record:
            execute("INSERT INTO settled VALUES (?, ?, ?)", (name, row.index, _encode(record)))
        else:
            request = _decode_body(row.body)
            same = request_hash(request) if self._dedupe else row.index
            about = (row.index, name, prefix_key(request), same, expected_tokens(request))
            execute("INSERT INTO waiting VALUES (?, ?, ?, ?, ?)", about)

    def _parcels(self) -> Iterator[Parcel]:
        for (name, waits), count in self._counts.items():
            if waits:
                yield from ((name, rows, []) for rows in cut(self._ordered(name, count), count))
            else:
                yield from self._settled(name)

    def _ordered(self, name: str | None, count: int) -> Iterator[list[tuple[int, Iterator[Row]]]]:
        """The prefix groups: related ones together, then the longest, then as they first appear."""
        execute = self._scratch.execute
        execute("DELETE FROM groups")
        execute("DELETE FROM branches")
        keyed = ((key, Run(*run)) for key, *run in execute(RUNS, (name,)))
        self._scratch.executemany(
            "INSERT INTO groups VALUES (?, ?, ?, ?)",
            (
                (g.outer_prefix, group_rank(g), max(run.tokens for run in g.runs), _encode(g.runs))
                for g in groups(keyed, parcel_rows(count))
            ),
        )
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
        execute("CREATE INDEX by_hash ON waiting (hash, name)")
        for (packed,) in execute(GROUPS):
            yield [(run.rows, self._rows_of(run)) for run in _decode_runs(packed)]
        execute("DROP INDEX by_hash")

    def _rows_of(self, run: Run) -> Iterator[Row]:
        first = self._row(run.first)
        if run.rows == 1:
            yield first
            return
        for (packed,) in self._scratch.execute(REPEATS, (run.first,)):
            yield replace(_decode_row(packed), body=first.body, repeated=True)

    def _settled(self, name: str | None) -> Iterator[Parcel]:
        rows: list[Row] = []
        records: list[Record] = []
        size = 0
        query = "SELECT i, record FROM settled WHERE name IS ?"
        for index, record in self._scratch.execute(query, (name,)):
            rows.append(self._row(index))
            records.append(_decode_record(record))
            size += len(rows[-1].body) + len(rows[-1].metadata) + len(record)
            if len(rows) == PARCEL_ROWS or size >= PARCEL_BYTES:
                yield name, rows, records
                rows, records, size = [], [], 0
        if rows:
            yield name, rows, records

    def _row(self, index: int) -> Row:
        found = self._scratch.execute("SELECT row FROM rows WHERE i = ?", (index,))
        return _decode_row(found.fetchone()[0])
