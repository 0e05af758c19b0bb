"""What a queue has done and how fast, by model: for scaling, and for the metrics."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from batchmill.store.connection import Connection


class Pace(Struct, frozen=True):
    """What has been measured of a model. None is not known yet."""

    rows_per_second: float | None = None  # of one full replica
    load_seconds: float | None = None  # from asking for a replica until it is ready
    capacity: int | None = None  # the most rows that a replica holds


class Activity(Struct, frozen=True):
    totals: dict[str, Counter[str]]  # model -> counters that only grow, over all batches
    paces: dict[str, Pace]
    oldest_seconds: dict[str, float]  # model -> the age of its oldest row without a result
    lease_expiries: int


async def look(connection: Connection, names: Mapping[str, str]) -> Activity:
    """The activity of the models that `names` lead to."""
    flat_totals, flat_paces, ages = await connection.run("activity", names=list(names))
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for field, total in zip(flat_totals[::2], flat_totals[1::2], strict=True):
        model, counter = msgspec.json.decode(field)
        totals[model][counter] = int(total)
    paces = dict(zip(flat_paces[::2], flat_paces[1::2], strict=True))
    oldest = dict.fromkeys(names.values(), 0.0)
    for model, age in zip(names.values(), ages, strict=True):
        oldest[model] = max(oldest[model], age / 1000)
    return Activity(
        {model: totals[model] for model in oldest},
        {m: msgspec.json.decode(paces.get(m.encode(), b"{}"), type=Pace) for m in oldest},
        oldest,
        totals[""]["lease_expiries"],
    )


async def keep_pace(connection: Connection, model: str, pace: Pace) -> None:
    await connection.run("pace", msgspec.json.encode(pace), model=model)
