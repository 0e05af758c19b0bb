"""Tokens and GPU time by owner, model and day. Deleting a batch does not change them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, timedelta

import msgspec
from msgspec import Struct

from batchmill.protocol import InvalidInput, Usage
from batchmill.store.connection import Connection
from batchmill.store.counters import spent_in, usage_in

EPOCH = date(1970, 1, 1)
GROUPINGS = ("owner", "model", "day")


class LedgerEntry(Struct, frozen=True):
    """The totals of one group. What the report was not grouped by is None."""

    owner: str | None
    model: str | None
    day: date | None  # in UTC
    succeeded: int
    failed: int
    usage: Usage
    shared_usage: Usage = Usage()  # the part of `usage` that was saved, and not computed
    gpu_seconds: float = 0
    cost: float | None = None  # of those that had a price


async def totals(
    connection: Connection, by: Sequence[str], since: date | None, only: str | None = None
) -> list[LedgerEntry]:
    """Everyone's, or `only` one owner's."""
    for grouping in by:
        if grouping not in GROUPINGS:
            raise InvalidInput(f"cannot group usage by {grouping!r}; use owner, model or day")
    groups: dict[tuple[date | None, str | None, str | None], Counter[str]] = defaultdict(Counter)
    number = since.toordinal() - EPOCH.toordinal() if since else 0
    while reply := await connection.run("ledger", day=number):
        number, flat = reply
        day = EPOCH + timedelta(number) if "day" in by else None
        for field, total in zip(flat[::2], flat[1::2], strict=True):
            owner, model, counter = msgspec.json.decode(field)
            group = (day, owner if "owner" in by else None, model if "model" in by else None)
            if only in (None, owner):
                groups[group][counter] += int(total)
        number += 1
    return [
        LedgerEntry(
            owner,
            model,
            day,
            its["succeeded"],
            its["failed"],
            usage_in(its),
            usage_in(its, "shared:"),
            **spent_in(its),
        )
        for (day, owner, model), its in sorted(groups.items())
    ]
