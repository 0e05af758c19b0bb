"""What a queue has done and how fast, by model: for scaling, and for the metrics."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from batchmill.store.connection import Connection


class ModelSpeed(Struct, frozen=True):
    """What has been measured of a model. None is not known yet."""

    rows_per_second: float | None = None  # of one full replica
    load_seconds: float | None = None  # from asking for a replica until it is ready
    capacity: int | None = None  # the most rows that a replica holds


class Activity(Struct, frozen=True):
    totals: dict[str, Counter[str]]  # model -> counters that only grow, over all batches
    speeds: dict[str, ModelSpeed]
    oldest_seconds: dict[str, float]  # model -> the age of its oldest row without a result
    lease_expiries: int


async def read(connection: Connection, names: Mapping[str, str]) -> Activity:
    """The activity of the models that `names` lead to."""
    flat_totals, flat_speeds, ages = await connection.run("activity", names=list(names))
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for field, total in zip(flat_totals[::2], flat_totals[1::2], strict=True):
        model, counter = msgspec.json.decode(field)
        totals[model][counter] = int(total)
    speeds = dict(zip(flat_speeds[::2], flat_speeds[1::2], strict=True))
    oldest = dict.fromkeys(names.values(), 0.0)
    for model, age in zip(names.values(), ages, strict=True):
        oldest[model] = max(oldest[model], age / 1000)
    return Activity(
        {model: totals[model] for model in oldest},
        {m: msgspec.json.decode(speeds.get(m.encode(), b"{}"), type=ModelSpeed) for m in oldest},
        oldest,
        totals[""]["lease_expiries"],
    )


async def save_speed(connection: Connection, model: str, speed: ModelSpeed) -> None:
    await connection.run("save_speed", msgspec.json.encode(speed), model=model)
