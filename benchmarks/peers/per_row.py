"""A router that makes one Serve handle call for each row. All else is Batchmill's own code.

Start it with a private Ray's environment. It prints a line when it is ready, and serves the model
"m" until it is killed.
"""

import asyncio
import pkgutil
import sys
from pathlib import Path
from typing import Any

import msgspec

from batchmill.config.model import ModelConfig
from batchmill.protocol.stored import Row, record_for
from batchmill.store import leases
from batchmill.store.connection import Connection
from batchmill.store.queue.leases import Lease, Parcel, PendingResult
from batchmill_router.ray_internals import WORKER_HOOK
from batchmill_workers.replica.committer import Committer

IN_FLIGHT = 256  # with 1,024, Serve's own queues make it slower


class RowAtATime:
    async def __init__(self, url: str, replica: str, config: ModelConfig) -> None:  # type: ignore[misc]
        self._responder = await pkgutil.resolve_name(replica).load("m", config, 0, print)
        self._committer = Committer(Connection(url), "m", IN_FLIGHT, enough=1)

    async def __call__(self, lease: Lease, slot: int, row: Row) -> None:
        completion = await self._responder.respond(row)
        await self._committer.commit(PendingResult(lease, slot, record_for(row, completion, 1)), 1)


async def route(url: str, handle: Any) -> None:
    connection = Connection(url)

    async def send(parcel: Parcel) -> None:
        rows = await parcel.undone()
        await asyncio.gather(*(handle.remote(parcel.lease, *each) for each in rows.items()))
        await leases.seal(connection, parcel)

    async with asyncio.TaskGroup() as tasks:
        while True:
            for parcel in (await leases.claim(connection, ["m"], "per-row", IN_FLIGHT)).parcels:
                tasks.create_task(send(parcel))
            await asyncio.sleep(0.01)


def main(url: str, replica: str, config: str) -> None:
    import ray
    from ray import serve

    ray.init(
        address="local",
        num_cpus=0,
        include_dashboard=False,
        runtime_env={"worker_process_setup_hook": WORKER_HOOK},
        _temp_dir=str(Path.home()),
    )
    serve.start(proxy_location="Disabled")
    deployment = serve.deployment(
        RowAtATime,
        max_ongoing_requests=4 * IN_FLIGHT,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )
    model = msgspec.json.decode(config, type=ModelConfig)
    handle = serve.run(deployment.bind(url, replica, model), route_prefix=None)
    print("ready", flush=True)
    asyncio.run(route(url, handle))


if __name__ == "__main__":
    main(*sys.argv[1:])
