"""What a row costs the router and Redis when they feed a thousand replicas."""

import asyncio
import sys
import time
from functools import partial

import msgspec

import batchmill
from batchmill.protocol import QueueOptions, Row
from batchmill.store import Connection, StagedBatch
from batchmill.submit import PARCEL_ROWS
from benchmarks import crowd, workloads
from benchmarks.on_simulated import cpu_seconds
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.services import own_service
from benchmarks.setting import Setting

REPLICAS = 1000
ROWS, ROWS_PER_ROUND = 3_200_000, 160_000  # enough that the batch's tail is not reached
# Parcels end as fast as they begin only once the first of them have lost their last rows.
WARM_UP_SECONDS, SECONDS = 300, 40
PARTS = {"router": ":router", "Redis": "redis-server"}


async def _queue(url: str, rows: int) -> str:
    """Straight into parcels, because submitting is not what is measured."""
    bodies = [msgspec.json.encode(each) for each in workloads.unique(1009, 24, 128)]
    connection = Connection(url)
    staged = StagedBatch(connection, QueueOptions())
    for first in range(0, rows, PARCEL_ROWS):
        indexes = range(first, first + PARCEL_ROWS)
        await staged.add("m", [Row(n, n + 1, str(n), bodies[n % 1009]) for n in indexes], [])
    batch, _ = await staged.publish("")
    await connection.close()
    return batch


def _measure(batch: batchmill.Batch) -> Figures:
    def sample() -> tuple[float, int, dict[str, float]]:
        spent = {part: cpu_seconds(title) for part, title in PARTS.items()}
        return time.monotonic(), batch.status().succeeded, spent

    began, first, before = sample()
    time.sleep(SECONDS)
    ended, last, after = sample()
    pace = (last - first) / (ended - began) * crowd.SLOWDOWN / REPLICAS
    if batch.status().failed or pace < 0.8 * crowd.ROWS_PER_SECOND:
        sys.exit(f"the simulated replicas did not keep their pace, but did {pace:.1f} rows/s")
    costs = {part: (after[part] - before[part]) / (last - first) * 1e6 for part in PARTS}
    return {"rows/s of a replica": pace} | {f"{p} CPU µs a row": us for p, us in costs.items()}


def cost_of_a_row(setting: Setting) -> list[Target]:
    """The rounds follow each other in one service, which is slow to warm up."""
    with own_service("benchmarks.crowd", str(REPLICAS)) as url, batchmill.Client(url) as client:
        batch = client.batch(asyncio.run(_queue(url, ROWS + setting.rounds * ROWS_PER_ROUND)))
        time.sleep(WARM_UP_SECONDS)
        results = alternate({"Batchmill": partial(_measure, batch)}, setting.rounds)
    print_table(f"{REPLICAS:,} simulated replicas, each asked for 20 rows a second", results)
    return [
        Target(
            f"CPU µs a row in {name}, with {REPLICAS:,} simulated replicas",
            [figures[f"{part} CPU µs a row"] for figures in results["Batchmill"]],
            "≤ 40",
        )
        for part, name in (("router", "the router"), ("Redis", "Redis"))
    ]
