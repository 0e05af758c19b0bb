"""Finding a program's calls in its cache one by one, since they are not known beforehand."""

import asyncio
import weakref
from contextlib import aclosing
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from batchmill.processes import insert_rows, scratch_database
from batchmill.protocol import ModelIdentity
from batchmill.store import (
    BLOCK_ENTRIES,
    HASH_BYTES,
    BlockIndex,
    CacheReader,
    Damaged,
    Hits,
    Segment,
    unpack,
)
from batchmill.submit.lookup import indexes_of
from batchmill.submit.reuse import usable

# A place counts blocks from the worst to the best, and then the slots of one.
SCHEMA = "CREATE TABLE entries (key, place, fixed)"
# Without the second, each miss would read every sample that other rows have of its request.
INDEXED = """
CREATE INDEX entries_by_key ON entries (key, place);
CREATE INDEX fixed_by_key ON entries (key, place DESC, fixed) WHERE fixed;
"""
OWN = "SELECT key, place FROM entries WHERE key = ? ORDER BY place DESC LIMIT 1"
OF_ANY_ROW = """
SELECT key, place FROM entries INDEXED BY fixed_by_key
WHERE key BETWEEN ? AND ? AND fixed ORDER BY key, place DESC LIMIT 1
"""


class Hit(Struct, frozen=True):
    key: bytes  # that the answer is stored under
    block: Hits  # with no slots
    slot: int
    size: int  # at most, in bytes


class KnownCalls:
    """The keys that a cache has of one model, on scratch disk."""

    def __init__(self) -> None:
        self._database = scratch_database(SCHEMA)
        weakref.finalize(self, self._database.close)  # a thread may outlive a cancellation
        self._blocks: list[tuple[Hits, int]] = []

    async def load(self, reader: CacheReader, segments: list[Segment], now: ModelIdentity) -> None:
        async with aclosing(indexes_of(reader, usable(segments, now, ())[::-1])) as indexes:
            async for segment, packed in indexes:
                stale = None if (its := segment.origin.identity).parses_like(now) else its
                await asyncio.to_thread(self._add, Hits(segment.id, 0, [], stale), packed)
        await asyncio.to_thread(self._database.executescript, INDEXED)

    def find(self, key: bytes, of_any_row: bool) -> Hit | None:
        """With `of_any_row`, another row's answer will do if an equal request has no other."""
        if not self._blocks:
            return None
        found = self._database.execute(OWN, (key,)).fetchone()
        if of_any_row and not found:
            request = key[:HASH_BYTES]
            found = self._database.execute(OF_ANY_ROW, (request, request + b"\xff" * 9)).fetchone()
        if not found:
            return None
        hits, size = self._blocks[found[1] // BLOCK_ENTRIES]
        return Hit(found[0], hits, found[1] % BLOCK_ENTRIES, size)

    def _add(self, hits: Hits, packed: bytes) -> None:
        try:
            index = unpack(packed, list[BlockIndex])
        except Damaged:  # then its calls run again
            return
        for number, block in enumerate(index):
            places = count(len(self._blocks) * BLOCK_ENTRIES)
            insert_rows(
                self._database, "entries", zip(block.keys, places, block.fixed, strict=False)
            )
            self._blocks.append((replace(hits, block=number), block.largest))
