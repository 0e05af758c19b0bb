"""What a row costs the router and Redis when they feed a thousand replicas."""

import asyncio
import sys
import time

import msgspec

import batchmill
from batchmill.protocol import Row
from batchmill.store import BatchOptions, Connection, Draft
from batchmill.submit import PARCEL_ROWS
from benchmarks import workloads
from benchmarks.on_simulated import cpu_seconds
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.services import own_service
from benchmarks.setting import Setting

REPLICAS = 1000
ROWS = 2_400_000  # enough that the backlog outlasts the measurement
# The first parcels all start together, and take this long to spread out and begin to end.
WARM_UP_SECONDS, SECONDS = 60, 30
PARTS = {"router": ":router", "Redis": "redis-server"}


async def _queue(url: str) -> str:
    """Straight into parcels, because submitting is not what is measured."""
    bodies = [msgspec.json.encode(each) for each in workloads.unique(1009, 24, 128)]
    connection = Connection(url)
    draft = Draft(connection, BatchOptions("default"))
    for first in range(0, ROWS, PARCEL_ROWS):
        indexes = range(first, first + PARCEL_ROWS)
        await draft.add("m", [Row(n, n + 1, str(n), bodies[n % 1009]) for n in indexes], [])
    batch, _ = await draft.publish("")
    await connection.close()
    return batch


def _measure() -> Figures:
    with own_service("benchmarks.crowd", str(REPLICAS)) as url, batchmill.Client(url) as client:
        batch = client.batch(asyncio.run(_queue(url)))

        def sample(after: float) -> tuple[float, int, dict[str, float]]:
            time.sleep(after)
            spent = {part: cpu_seconds(title) for part, title in PARTS.items()}
            return time.monotonic(), batch.status().succeeded, spent

        (began, first, before), (ended, last, after) = sample(WARM_UP_SECONDS), sample(SECONDS)
        if batch.status().failed or last == first:
            sys.exit("the simulated replicas did not answer their rows")
    costs = {part: (after[part] - before[part]) / (last - first) * 1e6 for part in PARTS}
    return {"rows/s": (last - first) / (ended - began)} | {
        f"{part} CPU µs a row": cost for part, cost in costs.items()
    }


def cost_of_a_row(setting: Setting) -> list[Target]:
    results = alternate({"Batchmill": _measure}, setting.rounds)
    print_table(f"{REPLICAS:,} simulated replicas, each asked for 20 rows a second", results)
    return [
        Target(
            f"CPU µs a row in {name}, with {REPLICAS:,} simulated replicas",
            [figures[f"{part} CPU µs a row"] for figures in results["Batchmill"]],
            "≤ 40",
        )
        for part, name in (("router", "the router"), ("Redis", "Redis"))
    ]
