"""What a row costs the router and Redis when they feed a thousand replicas."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import psutil
import redis

from batchmill.protocol import QueueOptions, Row
from batchmill.store import Connection, StagedBatch
from batchmill.submit import PARCEL_ROWS
from benchmarks import crowd, workloads
from benchmarks.release import OURS, RELEASE, run_in, trees
from benchmarks.rounds import Figures, Target, print_table, ratios
from benchmarks.services import own_service
from benchmarks.setting import Setting

REPLICAS = 1000
ROWS, ROWS_PER_ROUND = 3_200_000, 160_000  # enough that the batch's tail is not reached
# Parcels end as fast as they begin only once the first of them have lost their last rows.
WARM_UP_SECONDS, SECONDS = 60 * crowd.SLOWDOWN, 8 * crowd.SLOWDOWN
REDIS_COST = "Redis CPU µs a row"
QUEUE = "import asyncio, benchmarks.fleet as f; print(asyncio.run(f._queue({!r}, {})))"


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


@contextmanager
def _service(tree: Path) -> Iterator[tuple[str, psutil.Process]]:
    """Its queue's URL, and its router."""
    others = _routers()
    with own_service("benchmarks.crowd", str(REPLICAS), tree=tree) as url:
        (router,) = _routers() - others
        yield url, router


def _slow_as_ours(its_crowd: Path) -> None:
    """The release's own pace is for one service on two cores."""
    pace = f"SLOWDOWN = {crowd.SLOWDOWN}"
    its_crowd.write_text(its_crowd.read_text().replace("SLOWDOWN = 5", pace))


def _routers() -> set[psutil.Process]:
    family = psutil.Process().children(recursive=True)
    return {p for p in family if p.status() != "zombie" and ":router" in " ".join(p.cmdline())}


def _measure(url: str, router: psutil.Process, batch: str) -> Figures:
    def sample() -> tuple[float, int, int, list[float]]:
        # This tree's client would try to migrate the release's queue.
        with redis.Redis.from_url(url) as queue:
            rows = queue.hmget(f"batchmill:batch:{batch}", ["succeeded", "failed"])
            server = psutil.Process(queue.info()["process_id"])
        spent = [sum(process.cpu_times()[:2]) for process in (router, server)]
        return time.monotonic(), int(rows[0] or 0), int(rows[1] or 0), spent

    began, first, _, before = sample()
    time.sleep(SECONDS)
    ended, last, failed, after = sample()
    pace = (last - first) / (ended - began) * crowd.SLOWDOWN / REPLICAS
    if failed or pace < 0.8 * crowd.ROWS_PER_SECOND:
        sys.exit(f"the simulated replicas did not keep their pace, but did {pace:.1f} rows/s")
    costs = [(b - a) / (last - first) * 1e6 for a, b in zip(before, after, strict=True)]
    return {"rows/s of a replica": pace, "router CPU µs a row": costs[0], REDIS_COST: costs[1]}


def cost_of_a_row(setting: Setting) -> list[Target]:
    """Both services run throughout, so that in each round the machine is as busy for both."""
    rows = ROWS + setting.rounds * ROWS_PER_ROUND
    with trees() as found, ExitStack() as stack, ThreadPoolExecutor() as threads:
        _slow_as_ours(found[RELEASE] / "benchmarks/crowd.py")
        services = [stack.enter_context(_service(tree)) for tree in found.values()]
        urls, routers = zip(*services, strict=True)
        ids = list(threads.map(run_in, found.values(), [QUEUE.format(url, rows) for url in urls]))
        time.sleep(WARM_UP_SECONDS)
        rounds = [list(threads.map(_measure, urls, routers, ids)) for _ in range(setting.rounds)]
    results = {name: [each[at] for each in rounds] for at, name in enumerate(found)}
    print_table(f"{REPLICAS:,} simulated replicas, each asked for 20 rows a second", results)
    return [
        Target(
            f"Redis's CPU for a row with {REPLICAS:,} simulated replicas, as a part of {RELEASE}'s",
            ratios(results, REDIS_COST, OURS, RELEASE),
            "≤ 0.7",
        )
    ]
