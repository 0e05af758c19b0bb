"""Drawing an input's rows a few at a time, so that what waits to be checked stays small."""

from collections.abc import Iterable, Iterator

import msgspec

from batchmill.inputs import Record
from batchmill.protocol import InputRow

# These bound the memory of a chunk, and how long it can hold an event loop. With fewer rows,
# passing chunks between threads and processes takes a noticeable part of a submit.
CHUNK_ROWS = 1024
CHUNK_BYTES = 1 << 20


def chunks_of(rows: Iterable[object]) -> Iterator[list[object]]:
    chunk: list[object] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += _size_of(row.value if isinstance(row, InputRow) else row)
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _size_of(row: object) -> int:
    try:
        return len(row if isinstance(row, str | Record) else msgspec.msgpack.encode(row))
    except (TypeError, ValueError, OverflowError, RecursionError):  # checking it will say why
        return CHUNK_BYTES
