"""The index that counts a batch's rows by facet, and finds them without reading the others."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from batchmill.protocol import UNFINISHED, StoredResult, facets_of
from batchmill.store.connection import Connection
from batchmill.store.queue import batches

Mark = Sequence[int]  # milliseconds, and by then the rows done and the tokens written


class FacetCounts(Struct, frozen=True):
    rows: dict[str, int] | None  # None if the batch has no index
    is_full: bool  # whether some labels or error codes were left out
    marks: list[Mark]  # of its latest run; a retry starts another


def gained(results: Iterable[tuple[StoredResult, StoredResult | None]]) -> dict[str, int]:
    """What results change in the index, each with the one that it replaces."""
    rows: dict[str, int] = {}
    for record, earlier in results:
        for facet in facets_of(record):
            rows[facet] = rows.get(facet, 0) + 1
        for facet in facets_of(earlier):
            rows[facet] = rows.get(facet, 0) - 1
    return rows


def at_first(rows: int, records: list[StoredResult]) -> dict[str, int]:
    """The facets of a new parcel, which has either all of its results or none."""
    if not records:
        return {UNFINISHED: rows}
    return Counter(facet for record in records for facet in facets_of(record))


async def counts(connection: Connection, batch: str) -> FacetCounts:
    rows, is_full, history = await connection.run("facet_counts", batch=batch)
    return FacetCounts(
        msgspec.json.decode(rows, type=dict[str, int]) if rows else None,
        bool(is_full),
        msgspec.json.decode(history)["marks"] if history else [],
    )


async def parcels_with(
    connection: Connection, batch: str, facets: Sequence[str], first: int, count: int
) -> tuple[list[int], int | None]:
    """The next parcels that may have such rows, and where to look on, if anywhere."""
    reply = await connection.run(
        "facet_parcels", batch=batch, facets=facets, first=first, count=count
    )
    if reply is None:
        raise batches.not_found(batch)
    return reply[0], reply[1] if reply[1] >= 0 else None
