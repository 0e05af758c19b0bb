"""What a batch's answers add up to: its rows by facet, and its throughput."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import pairwise

from msgspec import Struct, field

from batchmill.follow.browsing import Found, Search, Turn
from batchmill.protocol import FAILED_ROW, SUCCEEDED, UNFINISHED, Result, facets_of, result_of
from batchmill.store import BatchState, Connection, all_parcels, facets


class Pace(Struct, frozen=True):
    start: float  # seconds since 1970
    end: float
    rows_per_second: float
    tokens_per_second: float  # written


class Summary(Struct, frozen=True):
    facets: dict[str, int]
    complete: bool  # whether every facet that some row has is there
    throughput: list[Pace] = []


class Counts(Struct):
    """Of the rows that match a filter, as far as `after`. The parts of one count add up."""

    rows: int = 0
    facets: Counter[str] = field(default_factory=Counter)
    refused: int = 0  # when their file was read, so that they can never run
    to_rerun: int = 0  # what a retry of the filter would run, which has every unfinished row too
    after: str | None = None


async def count_matches(search: Search, batch: BatchState, after: str | None) -> Counts:
    counts = Counts(to_rerun=0 if after else batch.total - batch.succeeded - batch.failed)

    def take(found: Found) -> None:
        counts.rows += 1
        counts.facets.update(facets_of(found.result))
        if found.parcel.name is None:
            counts.refused += 1
        elif found.result is not found.row.earlier:  # or it is unfinished
            counts.to_rerun += 1

    counts.after = await search.scan(after, take)
    return counts


async def summary_of(
    connection: Connection, batch: BatchState, recount: Callable[[], Awaitable[Counter[str] | None]]
) -> Summary:
    """`recount` runs `count_by_reading`, for an ended batch that has no index, or gives up."""
    counts = await facets.counts(connection, batch.id)
    read = await recount() if counts.rows is None and not batch.is_active else None
    rows = counts.rows or read or _counted_anyway(batch)
    complete = bool(read or (counts.rows and not counts.is_full))
    found = {facet: count for facet, count in sorted(rows.items()) if count}
    return Summary(found, complete, _throughput(batch, counts.marks))


async def count_by_reading(connection: Connection, batch: str, turn: Turn) -> Counter[str]:
    counts: Counter[str] = Counter()
    async for parcel in all_parcels(connection, batch):
        async with turn():
            for row, record in parcel.rows:
                counts.update(facets_of(record or row.earlier))
    return counts


async def results_by_reading(
    connection: Connection, batch: str, turn: Turn
) -> AsyncIterator[Result]:
    """One for each row of an ended batch, in any order."""
    async for parcel in all_parcels(connection, batch):
        async with turn():
            stored = (its or row.earlier or row.result("") for row, its in parcel.rows)
            results = list(map(result_of, stored))
        for result in results:
            yield result


def _counted_anyway(batch: BatchState) -> dict[str, int]:
    succeeded, failed = batch.succeeded + batch.redo_succeeded, batch.failed + batch.redo_failed
    flags = {f"flag:{flag}": rows for flag, rows in batch.flags.items()}
    left = batch.total - succeeded - failed
    return {SUCCEEDED: succeeded, FAILED_ROW: failed, UNFINISHED: left, **flags}


def _throughput(batch: BatchState, marks: list[facets.Mark]) -> list[Pace]:
    if not marks or marks[0][0] != batch.started:
        return []
    written = (batch.usage + batch.replaced_usage).completion_tokens
    now = (batch.finished or batch.now, batch.succeeded + batch.failed, written)
    marks = [mark for mark in marks if mark[0] < now[0]]
    # Results are stored in bursts, so a short last step would show only whether it held one.
    if len(marks) > 1 and now[0] - marks[-1][0] < marks[-1][0] - marks[-2][0]:
        marks.pop()
    return [
        Pace(start / 1000, end / 1000, *((b - a) * 1000 / (end - start) for a, b in done))
        for (start, *before), (end, *after) in pairwise([*marks, now])
        if end > start and (done := list(zip(before, after, strict=True)))
    ]
