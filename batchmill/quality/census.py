"""A whole input on scratch disk, in the order that brings shared prefixes together."""

import random
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from msgspec import Struct

from batchmill.processes import ProcessPool, insert_rows, scratch_database
from batchmill.protocol import EMBEDDINGS_URL, RERANK_URL, InvalidInput
from batchmill.submit import BLOCK_BYTES, NO_LIMIT, chunks_of, parse_item, shared_blocks, sort_key

# A request's copies have the places from `start` on. The first pays for the `unshared` bytes of its
# body, and any other that runs for the `tail`.
SCHEMA = """
CREATE TABLE lines (line);
CREATE TABLE rows (key, hash, size, most);
CREATE TABLE requests (start INTEGER PRIMARY KEY, row, copies, size, most, unshared, tail);
"""
IN_ORDER = """
SELECT key, min(rowid) AS first, count(*), size, most FROM rows GROUP BY hash ORDER BY key, first
"""
AT_PLACE = "SELECT * FROM requests WHERE start <= ? ORDER BY start DESC LIMIT 1"
SUMS = """
SELECT total(times), total(times * size), total(times * most), total(times * most * most),
    total(unshared + (times - 1) * tail)
FROM (
    SELECT iif(:once, 1, copies) AS times, size, min(most, :cap) AS most, unshared, tail
    FROM requests
)
"""


class Drawn(Struct, frozen=True):
    """A row of the sample. Its sizes are bytes."""

    place: int
    start: int
    row: int  # of the first of its copies, in the input's order
    copies: int
    size: int
    most: int  # tokens that it may write; 0 if it does not say
    unshared: int
    tail: int


class Census:
    def __init__(self, items: Iterable[object], overrides: dict[str, Any]) -> None:
        self._database = database = scratch_database(SCHEMA)
        weakref.finalize(self, database.close)
        self.rows = self.refused = 0  # the first are those that can run
        self.first_refusal = ""
        models: set[str | None] = set()
        with ProcessPool() as pool:
            describe = partial(_described, overrides=overrides)
            for found, refusals in pool.map(describe, chunks_of(items)):
                insert_rows(database, "lines", [(line,) for _, line, _ in found])
                insert_rows(database, "rows", [about for *_, about in found])
                models |= {model for model, *_ in found}
                self.refused += len(refusals)
                self.first_refusal = self.first_refusal or next(iter(refusals), "")
                if len(models) > 1:
                    raise InvalidInput("the rows name several models; estimate them on one `model`")
        insert_rows(database, "requests", self._requests())
        self._taken: set[int] = set()

    def draw(self, rows: int, chance: random.Random) -> list[Drawn]:
        """Pairs of neighbours, so that it shows what they share. No row is drawn twice."""
        pairs = range(-(-self.rows // 2))
        wanted = -(-rows // 2)
        enough = chance.sample(pairs, min(wanted + len(self._taken), len(pairs)))
        new = sorted([pair for pair in enough if pair not in self._taken][:wanted])
        self._taken.update(new)
        places = (at for pair in new for at in (2 * pair, 2 * pair + 1) if at < self.rows)
        return [Drawn(at, *self._database.execute(AT_PLACE, (at,)).fetchone()) for at in places]

    def lines(self, drawn: Iterable[Drawn]) -> Iterator[str]:
        return (self._cell("SELECT line FROM lines WHERE rowid = ?", each) for each in drawn)

    def unshared_among(self, drawn: Iterable[Drawn]) -> Iterator[int]:
        """The bytes of each that it would not share if these were the only rows."""
        before = b""
        for each in drawn:
            key = self._cell("SELECT key FROM rows WHERE rowid = ?", each)
            yield _unshared(each.size, key, before)
            before = key

    def sums(self, once: bool, cap: int) -> tuple[float, ...]:
        """Of 1, `size`, `most` up to a cap, its square, and the bytes that no neighbour shares.

        With `once`, identical rows count as one.
        """
        return tuple(self._database.execute(SUMS, {"once": once, "cap": cap}).fetchone())

    def _cell(self, query: str, drawn: Drawn) -> Any:
        return self._database.execute(query, (drawn.row,)).fetchone()[0]

    def _requests(self) -> Iterator[tuple[int, ...]]:
        before = b""
        for key, first, copies, size, most in self._database.execute(IN_ORDER):
            parts = _unshared(size, key, before), _unshared(size, key, key)
            yield self.rows, first, copies, size, most, *parts
            before, self.rows = key, self.rows + copies


def _unshared(size: int, key: bytes, before: bytes) -> int:
    return size - BLOCK_BYTES * shared_blocks(key, before)


def _described(items: list[object], overrides: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """The model, the line and the measures of each row that can run, and why the others cannot."""
    found, refusals = [], []
    for *_, row in (parse_item(item, overrides) for item in items):
        if row and row.refusal:
            refusals.append(str(row.refusal))
        elif row:
            key, hash, most = sort_key(row.body)
            line = row.body.decode()
            if row.url in (EMBEDDINGS_URL, RERANK_URL):
                line = f'{{"url":"{row.url}","body":{line}}}'
            found.append((row.model, line, (key, hash, len(row.body), most % NO_LIMIT)))
    return found, refusals
