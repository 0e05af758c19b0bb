"""A service with the real router, in which one Serve replica plays a thousand.

They skip the model and the worker, and talk to Redis and the router as real replicas do. One
process cannot play so many at their real pace, so the whole service lives in slow motion: rows and
timers alike take `SLOWDOWN` times as long, and each row brings the calls that it really would.
"""

import asyncio
import gc
import random
import signal
import sys
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from batchmill.config import ModelConfig, ServiceConfig
from batchmill.protocol import Row, record_for
from batchmill.store import Connection, Lease, Parcel, PendingResult, fleet, leases
from batchmill_router.dispatch import dispatcher
from batchmill_router.ray_internals import WORKER_HOOK, init_ray
from batchmill_workers.replica import committer
from batchmill_workers.replica.stock import capacity_for, commit_size_for, full_load_for
from batchmill_workers.replica.worker import HEARTBEAT_SECONDS
from batchmill_workers.service_id import service_id
from benchmarks.instant import completion_for

MAX_NUM_SEQS = 256
ROWS_PER_SECOND = 20
TICKS_PER_SECOND = 5
SLOWDOWN = 8
JOIN_SECONDS = 60  # replicas that all began at once would stay in step
ANSWER = completion_for("The river turns the wheel. " * 8)


def slow_the_timers() -> None:
    committer.GATHER_SECONDS *= SLOWDOWN
    dispatcher.POLL_SECONDS *= SLOWDOWN
    leases.LEASE_SECONDS *= SLOWDOWN
    fleet.ALIVE_SECONDS *= SLOWDOWN


class Extra:
    """One replica of the crowd. Its rows end in any order, so a commit touches many parcels."""

    def __init__(self, connection: Connection, id: str) -> None:
        load = full_load_for(MAX_NUM_SEQS)
        info = fleet.ReplicaInfo(id, service_id(), "m", "ready", capacity_for(MAX_NUM_SEQS))
        self._info = replace(info, full_load=load, concurrency=MAX_NUM_SEQS)
        self._connection = connection
        self._committer = committer.Committer(connection, "m", load, commit_size_for(MAX_NUM_SEQS))
        self._waiting: deque[tuple[Parcel, int, Row]] = deque()
        self._running: list[tuple[Parcel, int, Row]] = []
        self._left: Counter[Lease] = Counter()
        self._writes: defaultdict[Lease, list[committer.Write]] = defaultdict(list)
        self._tasks = {asyncio.create_task(self._heartbeat())}

    async def accept(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            rows = await parcel.undone()
            self._left[parcel.lease] = len(rows)
            self._waiting.extend((parcel, *each) for each in rows.items())

    def finish(self, rows: int) -> None:
        running = self._running
        while self._waiting and len(running) < MAX_NUM_SEQS:
            running.append(self._waiting.popleft())
        for _ in range(min(rows, len(running))):
            parcel, slot, row = running.pop(random.randrange(len(running)))
            result = PendingResult(parcel.lease, slot, record_for(row, ANSWER, 1))
            self._writes[parcel.lease].append(self._committer.commit(result, 1))
            self._left[parcel.lease] -= 1
            if not self._left[parcel.lease]:
                self._tasks.add(sealing := asyncio.create_task(self._seal(parcel)))
                sealing.add_done_callback(self._tasks.discard)

    async def _seal(self, parcel: Parcel) -> None:
        stored = await asyncio.gather(*self._writes.pop(parcel.lease))
        await leases.seal(self._connection, parcel, stored)
        del self._left[parcel.lease]

    async def _heartbeat(self) -> None:
        await asyncio.sleep(random.uniform(0, JOIN_SECONDS))
        while True:
            await leases.renew(self._connection, list(self._left), holder=self._info)
            await asyncio.sleep(HEARTBEAT_SECONDS * SLOWDOWN)


class Crowd:
    async def __init__(self, url: str, size: int) -> None:  # type: ignore[misc]
        gc.disable()  # a collection would stall every replica at once
        slow_the_timers()
        connection = Connection(url)
        self._extras = {str(n): Extra(connection, str(n)) for n in range(size)}
        self._pacing = asyncio.create_task(self._pace())

    async def take(self, replica: str, parcels: list[Parcel]) -> bool:
        await self._extras[replica].accept(parcels)
        return True

    async def _pace(self) -> None:
        extras, clock = list(self._extras.values()), asyncio.get_running_loop().time
        due = clock()
        while True:
            for start in range(0, len(extras), 10):
                for extra in extras[start : start + 10]:
                    extra.finish(ROWS_PER_SECOND // TICKS_PER_SECOND)
                due = max(due + 10 / len(extras) / TICKS_PER_SECOND * SLOWDOWN, clock() - SLOWDOWN)
                await asyncio.sleep(max(due - clock(), 0.001))


def main(url: str, size: str) -> None:
    from ray import serve

    from batchmill_router.application import to_named_replica
    from batchmill_router.router import Router, RouterOptions

    class SlowRouter(Router):
        async def __init__(self, *arguments: Any) -> None:  # type: ignore[misc]
            slow_the_timers()
            await super().__init__(*arguments)

    hook = {"worker_process_setup_hook": WORKER_HOOK}
    init_ray(str(Path.home()), num_cpus=0, include_dashboard=False, runtime_env=hook)
    serve.start(proxy_location="Disabled")
    options = {"ray_actor_options": {"num_cpus": 0}, "logging_config": {"enable_access_log": False}}
    crowd = serve.deployment(
        Crowd, max_ongoing_requests=int(size), request_router_config=to_named_replica(), **options
    ).bind(url, int(size))
    config = ServiceConfig({"m": ModelConfig("m")})
    router = serve.deployment(SlowRouter, name="router", **options)
    serve.run(router.bind(config, RouterOptions(), {"m": crowd}), route_prefix=None)
    print("ready", flush=True)
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
