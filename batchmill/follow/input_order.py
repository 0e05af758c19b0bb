"""Putting results back into the order of the input, in bounded memory."""

import heapq
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from typing import Any, TypeVar

import msgspec

from batchmill.follow.rendering import Rendered
from batchmill.processes import scratch_database
from batchmill.protocol import StoredResult

HELD_BYTES = 8 << 20
ENTRY_BYTES = 128  # what Python adds to each result that is held
# Reading back needs a piece of each spill in memory, so pieces are small.
PIECE_BYTES = 8 << 10
PAGE_BYTES = 1 << 20

Entry = tuple[int, bytes]  # a result's index, and the result
T = TypeVar("T", StoredResult, Rendered)

_encode = msgspec.msgpack.Encoder().encode
_decode_piece = msgspec.msgpack.Decoder(list[Entry]).decode


class EarlyResults:
    """A heap that spills to scratch disk in sorted pieces, each filed under its first index."""

    def __init__(self) -> None:
        self._scratch = scratch_database(
            "CREATE TABLE pieces (first, piece); CREATE INDEX by_first ON pieces (first)"
        )
        self._heap: list[Entry] = []
        self._size = 0
        self._spilled: int | None = None  # the least index on disk

    def add(self, entries: list[Entry]) -> None:
        if self._size > HELD_BYTES:
            self._spill()
        for entry in entries:
            heapq.heappush(self._heap, entry)
            self._size += len(entry[1]) + ENTRY_BYTES

    def take(self, start: int | None) -> list[bytes]:
        """The next page in order; with `start`, only an unbroken run from there."""
        heap, spilled, page, size = self._heap, self._spilled, list[bytes](), 0
        while size < PAGE_BYTES:
            on_disk = spilled is not None and not (heap and heap[0][0] < spilled)
            least = spilled if on_disk else heap[0][0] if heap else None
            if least is None or (start is not None and least != start + len(page)):
                break
            if on_disk:
                self._load()
                spilled = self._spilled
            page.append(result := heapq.heappop(heap)[1])
            size += len(result) + ENTRY_BYTES
            self._size -= len(result) + ENTRY_BYTES
        return page

    def close(self) -> None:
        self._scratch.close()

    def _spill(self) -> None:
        self._heap.sort()
        self._scratch.executemany("INSERT INTO pieces VALUES (?, ?)", _pieces(self._heap))
        self._heap.clear()
        self._size = 0
        self._find_spilled()

    def _load(self) -> None:
        execute, first = self._scratch.execute, (self._spilled,)
        (piece,) = execute("SELECT piece FROM pieces WHERE first = ?", first).fetchone()
        execute("DELETE FROM pieces WHERE first = ?", first)
        self.add(_decode_piece(piece))
        self._find_spilled()

    def _find_spilled(self) -> None:
        (self._spilled,) = self._scratch.execute("SELECT min(first) FROM pieces").fetchone()


def _pieces(entries: list[Entry]) -> Iterator[Entry]:
    start = size = 0
    for end, (_, result) in enumerate(entries, start=1):
        size += len(result)
        if size >= PIECE_BYTES or end == len(entries):
            yield entries[start][0], _encode(entries[start:end])
            start, size = end, 0


async def in_input_order(
    pages: AsyncGenerator[list[T], None], kind: Any = StoredResult
) -> AsyncGenerator[list[T], None]:
    """Give each result once those before it have come. An empty page is passed on."""
    decode = msgspec.msgpack.Decoder(kind).decode
    with closing(EarlyResults()) as early:
        given = 0
        async with aclosing(pages):
            async for arrived in pages:
                arrived.sort(key=lambda result: result.index)
                due = sum(result.index == n for n, result in enumerate(arrived, start=given))
                if due or not arrived:
                    given += due
                    yield arrived[:due]
                early.add([(result.index, _encode(result)) for result in arrived[due:]])
                while page := early.take(given):
                    given += len(page)
                    yield list(map(decode, page))
        while page := early.take(None):  # an unfinished batch has gaps
            yield list(map(decode, page))
