"""Finding which of a batch's rows a cache has answered. Both sides are joined on scratch disk."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, nullcontext, suppress
from itertools import count, groupby, islice
from operator import itemgetter
from sqlite3 import Connection

import msgspec
from msgspec import Struct

from batchmill.processes import insert_rows
from batchmill.protocol import ModelIdentity, ServiceError
from batchmill.store import (
    BLOCK_ENTRIES,
    HASH_BYTES,
    INDEX,
    BlockIndex,
    CacheReader,
    Damaged,
    Filling,
    Hits,
    Segment,
    key_of,
    sample_in,
    unpack,
)
from batchmill.submit.reuse import usable, what_changed

# The hashes of so many rows are held in memory, to pass over the entries of a far larger cache.
FEW_ROWS = 100_000
INDEXES_AHEAD = 4
HIT_BYTES = 8 << 20  # of the answers in a parcel of known rows
FEW_KNOWN = 0.5  # below this share of the rows, it says what has changed

# `asked` has the columns of the packer's `waiting`. A place counts blocks from the worst to the
# best, and then the slots of one. Known rows thus come in the order in which they once ran.
SCHEMA = """
CREATE TABLE asked (at INTEGER PRIMARY KEY, name, key, hash, tokens);
CREATE TABLE taken (hash, sample, PRIMARY KEY (hash, sample) ON CONFLICT IGNORE) WITHOUT ROWID;
CREATE TABLE samples (at INTEGER PRIMARY KEY, key);
CREATE TABLE places (at, place);
"""
NUMBERED = """
SELECT hash, at, name FROM asked WHERE hash IN (
    SELECT hash FROM asked GROUP BY hash HAVING count(*) > 1 UNION SELECT hash FROM taken
) ORDER BY hash, at
"""
JOIN = """
INSERT INTO places SELECT at, coalesce(
    (SELECT max(place) FROM entries WHERE entries.key = coalesce(samples.key, hash)),
    CASE WHEN ? AND samples.key NOT NULL THEN
        (SELECT max(place) FROM entries WHERE entries.key = hash AND fixed) END
) FROM asked INDEXED BY asked_by_hash LEFT JOIN samples USING (at) WHERE name = ?
"""
MISSES = """
INSERT INTO waiting SELECT at, name, key, CASE WHEN ? THEN hash END, tokens FROM asked
WHERE at IN (SELECT at FROM places WHERE place IS NULL)
"""


class CacheCheck(Struct, frozen=True):
    """How much of an input a cache knows."""

    known: int
    note: str | None = None  # if that is few, what has changed


class _FoundBlock(Struct, frozen=True):
    name: str  # that the rows ask for
    hits: Hits  # with no slots
    rows: int  # that a parcel may take of it


async def indexes_of(
    reader: CacheReader, segments: list[Segment]
) -> AsyncGenerator[tuple[Segment, bytes], None]:
    reading: deque[asyncio.Future[bytes]] = deque()
    ahead = (asyncio.ensure_future(reader.read(s.id, INDEX)) for s in segments)
    try:
        for segment in segments:
            reading.extend(islice(ahead, INDEXES_AHEAD - len(reading)))
            yield segment, await reading.popleft()
    finally:
        for each in reading:
            each.cancel()
        await asyncio.gather(*reading, return_exceptions=True)


class CacheLookup:
    """It works in the packer's database, where it leaves the rows to run in `waiting`."""

    def __init__(self, reader: CacheReader, database: Connection, parcel_rows: int) -> None:
        self._reader = reader
        self._parcel_rows = parcel_rows
        self._database = database
        self._blocks: list[_FoundBlock] = []
        self._wanted: set[bytes] | None = None
        self._has_samples = False
        database.executescript(SCHEMA)

    async def run(
        self, rows: dict[str, int], batch: Filling, taken: Iterable[list[bytes]]
    ) -> CacheCheck:
        """`rows` counts them by their model's name. `taken` are keys that no row is to get."""
        execute, total = self._database.execute, sum(rows.values())
        segments, identities = await self._reader.segments(), {}
        for name in rows if segments or len(rows) > 1 else ():
            # For an empty cache, it only tells which names mean one model.
            with nullcontext() if segments else suppress(ServiceError):
                identities[name] = await self._reader.identity(name)
        await asyncio.to_thread(self._number, total, taken, identities)
        for name in rows:
            found = usable(segments, identities[name], batch.runs) if segments else []
            await self._load_all(name, found, identities.get(name))
            # Adding --no-dedupe to a run costs none of its answers.
            await asyncio.to_thread(execute, JOIN, (batch.dedupe or bool(batch.runs), name))
        await asyncio.to_thread(execute, MISSES, (batch.dedupe,))
        (known,) = execute("SELECT count(place) FROM places").fetchone()
        if not segments or known >= total * FEW_KNOWN:
            return CacheCheck(known)
        return CacheCheck(
            known, what_changed(segments, identities[next(iter(rows))], batch.request)
        )

    def key_at(self, at: int) -> bytes | None:
        """None for a row whose key is its hash, as most are."""
        if not self._has_samples:
            return None
        found = self._database.execute("SELECT key FROM samples WHERE at = ?", (at,)).fetchone()
        return found[0] if found else None

    def hits(self) -> Iterator[tuple[str, Hits, list[int]]]:
        """Each parcel of known rows: their model's name, their answers' places, and their own."""
        query = f"SELECT place / {BLOCK_ENTRIES}, place % {BLOCK_ENTRIES}, at FROM places"
        found = self._database.execute(f"{query} WHERE place NOT NULL ORDER BY place")
        waiting: list[tuple[int, int, int]] = []
        while waiting := waiting + found.fetchmany(self._parcel_rows + 1 - len(waiting)):
            block = self._blocks[number := waiting[0][0]]
            some = [each for each in waiting[: block.rows] if each[0] == number]
            _, slots, places = map(list, zip(*some, strict=True))
            yield block.name, msgspec.structs.replace(block.hits, slots=slots), places
            del waiting[: len(some)]

    def _number(
        self, total: int, taken: Iterable[list[bytes]], identities: dict[str, ModelIdentity]
    ) -> None:
        """Equal requests to one model take the lowest free numbers, in the input's order."""
        database = self._database
        database.execute("CREATE INDEX asked_by_hash ON asked (hash, name)")
        if total <= FEW_ROWS:
            self._wanted = {hash for (hash,) in database.execute("SELECT hash FROM asked")}
        has_taken = False
        for keys in taken:
            if pairs := [(key[:HASH_BYTES], sample_in(key)) for key in self._among_wanted(keys)]:
                insert_rows(database, "taken", pairs)
                has_taken = True

        def free(hash: bytes) -> Iterator[int]:
            query, start = "SELECT sample FROM taken WHERE hash = ? ORDER BY sample", 0
            for (used,) in database.execute(query, (hash,)) if has_taken else ():
                yield from range(start, used)
                start = used + 1
            yield from count(start)

        def samples() -> Iterator[tuple[int, bytes]]:
            for hash, equal in groupby(database.execute(NUMBERED), itemgetter(0)):
                numbers: dict[object, Iterator[int]] = {}
                for _, at, name in equal:
                    if (model := identities.get(name, name)) not in numbers:
                        numbers[model] = free(hash)
                    if sample := next(numbers[model]):
                        self._has_samples = True
                        yield at, key_of(hash, sample)

        insert_rows(database, "samples", samples())

    def _among_wanted(self, keys: list[bytes]) -> list[bytes]:
        if (wanted := self._wanted) is None:
            return keys
        return [key for key in keys if key[:HASH_BYTES] in wanted]

    async def _load_all(
        self, name: str, segments: list[Segment], now: ModelIdentity | None
    ) -> None:
        database = self._database
        database.executescript(
            "DROP TABLE IF EXISTS entries; CREATE TABLE entries (key, place, fixed)"
        )
        async with aclosing(indexes_of(self._reader, segments[::-1])) as indexes:
            async for segment, packed in indexes:
                assert now
                stale = None if (its := segment.origin.identity).parses_like(now) else its
                await asyncio.to_thread(self._load, name, Hits(segment.id, 0, [], stale), packed)
        index = "CREATE INDEX entries_by_key ON entries (key, place, fixed)"
        await asyncio.to_thread(database.execute, index)

    def _load(self, name: str, hits: Hits, packed: bytes) -> None:
        """The rows of an index that is damaged or has gone run again."""
        try:
            index = unpack(packed, list[BlockIndex])
        except Damaged:
            return
        for number, block in enumerate(index):
            if not (keys := self._among_wanted(block.keys)):
                continue
            places = count(len(self._blocks) * BLOCK_ENTRIES)
            entries: Iterable[tuple[bytes, int, int]] = zip(
                block.keys, places, block.fixed, strict=False
            )
            if len(keys) < len(block.keys):
                kept = set(keys)
                entries = [entry for entry in entries if entry[0] in kept]
            insert_rows(self._database, "entries", entries)
            rows = max(1, min(self._parcel_rows, HIT_BYTES // block.largest))
            self._blocks.append(
                _FoundBlock(name, msgspec.structs.replace(hits, block=number), rows)
            )
