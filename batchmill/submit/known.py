"""Finding rows in a cache one by one: a program's calls, and rows that go to a larger model."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import count

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.processes import insert_rows, scratch_database
from batchmill.protocol import Completion, ModelIdentity, Row
from batchmill.store import (
    BLOCK_ENTRIES,
    HASH_BYTES,
    BlockIndex,
    CacheReader,
    Damaged,
    Entry,
    Hits,
    Segment,
    entries_from,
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
KEPT_BLOCKS = 4  # rows are asked for in about the order in which they once ran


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


async def answers_of(
    reader: CacheReader, model: str
) -> Callable[[Row], Awaitable[Completion | None]] | None:
    """Gives what this model has answered to a row's own request, as a row's `cached`."""
    if not (segments := await reader.segments()):
        return None
    now, known = await reader.identity(model), KnownCalls()
    await known.load(reader, segments, now)
    blocks: dict[tuple[str, str], list[Entry]] = {}

    async def answer(row: Row) -> Completion | None:
        is_changed = msgspec.json.decode(row.changes).keys() - {"model"}
        if is_changed or not (hit := known.find(row.cache_key, of_any_row=True)):
            return None
        part = hit.block.segment, str(hit.block.block)
        blocks[part] = blocks.pop(part, []) or entries_from(await reader.read(*part))
        if len(blocks) > KEPT_BLOCKS:
            del blocks[next(iter(blocks))]
        entries = (entry for entry in blocks[part][hit.slot :][:1] if entry.key == hit.key)
        return next((replace(e.completion, identity=hit.block.stale or now) for e in entries), None)

    return answer
