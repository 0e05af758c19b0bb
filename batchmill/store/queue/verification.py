"""Reading all that is stored of a batch, to find damage before it is met."""

from collections import Counter
from collections.abc import AsyncIterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from batchmill.protocol import Row, place
from batchmill.store import counters
from batchmill.store.connection import Connection
from batchmill.store.packed import Damaged
from batchmill.store.queue import batches, damage
from batchmill.store.queue.parcels import StoredParcel, all_parcels

MAX_FINDINGS = 100
_TOTALS = ("succeeded", "failed", "prompt_tokens", "completion_tokens")


class Verification(Struct):
    id: str
    rows: int
    damaged_rows: int = 0  # that cannot run, or run again
    damaged_results: int = 0
    unchecked_rows: int = 0  # among the oldest stored ones, which have no checksum
    findings: list[str] = []  # the first few
    of_program: bool = False  # whether its rows are a program's calls and steps

    def note(self, finding: str) -> None:
        if len(self.findings) < MAX_FINDINGS:
            self.findings.append(finding)


async def verify(connection: Connection, batch: str) -> Verification:
    """It changes nothing."""
    before = (await batches.describe_one(connection, batch)).with_rows()
    found = Verification(batch, before.total, of_program=bool(before.program))
    counts: Counter[str] = Counter()
    async for parcel in all_parcels(connection, batch):
        counts.update(counters.count_stored(parcel.rows))
        _look_over(parcel, found)
    async for finding in _damaged_ids(connection, batch, before.parcels):
        found.note(finding)
    # The totals of a batch that is running move while it is read.
    after = replace(await batches.describe_one(connection, batch), now=before.now)
    if not found.findings and before == after:
        totals = asdict(before) | asdict(before.usage)
        for name in _TOTALS:
            if counts[name] != (total := totals[name]):
                found.note(f"the results add up to {counts[name]:,} {name}, and not {total:,}")
    return found


def _look_over(parcel: StoredParcel, found: Verification) -> None:
    found.unchecked_rows += len(parcel.rows) * parcel.unchecked
    if cause := parcel.damage.get("rows"):
        rows = [row for row, _ in parcel.rows]
        found.damaged_rows += len(rows)
        found.note(f"rows-{parcel.number} {cause}: {_named(rows)}")
    if lost := [
        row for row, record in parcel.rows if damage.is_lost(record, damage.RESULT_DAMAGED)
    ]:
        found.damaged_results += len(lost)
        cause = parcel.damage.get("results", "was damaged before it was sealed")
        found.note(f"results-{parcel.number} {cause}: {_named(lost)}")


def _named(rows: list[Row]) -> str:
    first = min(rows, key=lambda row: row.index)
    if not first.line:
        return "the lines of its rows are lost"
    return place(first.file, first.line) + (f" and {len(rows) - 1} more" if rows[1:] else "")


async def _damaged_ids(connection: Connection, batch: str, parcels: int) -> AsyncIterator[str]:
    for group, parcel in enumerate(range(0, parcels, damage.PARCELS_PER_IDS)):
        try:
            await damage.read_ids(connection, batch, parcel)
        except Damaged as error:
            yield f"ids-{group} {error}; it is a spare copy of rows' ids, so no row is lost"
