"""A service with the real router, in which one Serve replica plays a thousand.

They skip the model and the worker, and talk to Redis and the router as real replicas do.
"""

import asyncio
import random
import signal
import sys
from collections import Counter, deque
from pathlib import Path

from msgspec.structs import replace

from batchmill.config import ModelConfig, ServiceConfig
from batchmill.protocol import Row, record_for
from batchmill.store import MAX_SEATS, Connection, Lease, Parcel, PendingResult, fleet, leases
from batchmill_router.ray_internals import WORKER_HOOK, init_ray
from batchmill_workers.replica.committer import Committer, enough_for
from batchmill_workers.replica.worker import HEARTBEAT_SECONDS, full_load_for
from batchmill_workers.service_id import service_id
from benchmarks.instant import completion_for

MAX_NUM_SEQS = 256
ROWS_PER_SECOND = 20
TICKS_PER_SECOND = 5
ANSWER = completion_for("The river turns the wheel. " * 8)


class Extra:
    """One replica of the crowd. Its rows end in any order, so a commit touches many parcels."""

    def __init__(self, connection: Connection, id: str) -> None:
        load = full_load_for(MAX_NUM_SEQS)
        info = fleet.ReplicaInfo(id, service_id(), "m", "ready", load + MAX_SEATS)
        self._info = replace(info, full_load=load, concurrency=MAX_NUM_SEQS)
        self._connection = connection
        self._committer = Committer(connection, "m", info.capacity, enough_for(MAX_NUM_SEQS))
        self._waiting: deque[tuple[Parcel, int, Row]] = deque()
        self._running: list[tuple[Parcel, int, Row]] = []
        self._left: Counter[Lease] = Counter()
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
            written = self._committer.commit(result, 1)
            self._left[parcel.lease] -= 1
            if not self._left[parcel.lease]:
                self._tasks.add(sealing := asyncio.create_task(self._seal(parcel, written)))
                sealing.add_done_callback(self._tasks.discard)

    async def _seal(self, parcel: Parcel, written: asyncio.Future[None]) -> None:
        self._committer.hurry()
        await written
        await leases.seal(self._connection, parcel)
        del self._left[parcel.lease]

    async def _heartbeat(self) -> None:
        await asyncio.sleep(random.uniform(0, HEARTBEAT_SECONDS))
        while True:
            await fleet.heartbeat(self._connection, self._info)
            await leases.renew(self._connection, list(self._left))
            await asyncio.sleep(HEARTBEAT_SECONDS)


class Crowd:
    async def __init__(self, url: str, size: int) -> None:  # type: ignore[misc]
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
            for start in range(0, len(extras), 50):
                for extra in extras[start : start + 50]:
                    extra.finish(ROWS_PER_SECOND // TICKS_PER_SECOND)
                due = max(due + 50 / len(extras) / TICKS_PER_SECOND, clock() - 0.2)
                await asyncio.sleep(max(due - clock(), 0.001))


def main(url: str, size: str) -> None:
    from ray import serve

    from batchmill_router.application import DeployTarget, Router, to_named_replica

    hook = {"worker_process_setup_hook": WORKER_HOOK}
    init_ray(str(Path.home()), num_cpus=0, include_dashboard=False, runtime_env=hook)
    serve.start(proxy_location="Disabled")
    options = {"ray_actor_options": {"num_cpus": 0}, "logging_config": {"enable_access_log": False}}
    crowd = serve.deployment(
        Crowd, max_ongoing_requests=int(size), request_router_config=to_named_replica(), **options
    ).bind(url, int(size))
    config = ServiceConfig({"m": ModelConfig("m")})
    router = serve.deployment(Router, name="router", **options)
    serve.run(router.bind(config, DeployTarget(), [], {"m": crowd}), route_prefix=None)
    print("ready", flush=True)
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
