"""The Serve application: one router, and one deployment of replicas for each model."""

import asyncio
import re
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from batchmill.durations import seconds_in
from batchmill.logs import configure_logging
from batchmill.settings import ServiceConfig
from batchmill.store import fleet
from batchmill.store.connection import Connection
from batchmill.store.leases import Parcel
from batchmill_router.dispatch import Dispatcher
from batchmill_router.placement import Placement
from batchmill_workers.replica import Replica, service_id

_COMMON: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.1,
    "health_check_period_s": 1,
    "health_check_timeout_s": 10,  # three in a row replace a frozen replica or router
    "logging_config": {"enable_access_log": False},
    "max_constructor_retry_count": 1,  # a model that did not load will not load next time either
}


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, redis: str, config: ServiceConfig, handles: dict[str, Any]
    ) -> None:
        configure_logging()
        self._handles = handles
        service = fleet.Service(service_id(), config.names)
        connection = Connection(redis)
        await fleet.announce(connection, service)
        retention = seconds_in(config.retention) if config.retention else None
        dispatcher = Dispatcher(connection, service, self._send, retention)
        self._running = asyncio.create_task(dispatcher.run())

    async def _send(self, replica: fleet.Replica, parcels: list[Parcel]) -> bool:
        response = self._handles[replica.model].take.remote(replica.id, parcels)
        try:
            return bool(await response)
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def check_health(self) -> None:
        if self._running.done():
            raise RuntimeError("dispatch has stopped") from self._running.exception()

    async def __del__(self) -> None:
        if running := getattr(self, "_running", None):
            running.cancel()
            await asyncio.wait([running])


def build(
    config: ServiceConfig,
    redis: str,
    placements: dict[str, Placement],
    responder: str | None = None,
) -> Any:
    handles = {}
    for number, (name, model) in enumerate(config.models.items()):
        deployment = serve.deployment(
            Replica,
            # Serve puts the name in file names, and a model's may hold slashes.
            name=f"model-{number}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[-40:]}",
            num_replicas=placements[name].replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": placements[name].gpus},
            request_router_config=RequestRouterConfig(
                request_router_class="batchmill_router.addressing:ToNamedReplica"
            ),
            **_COMMON,
        )
        handles[name] = deployment.bind(redis, name, model, responder)
    router = serve.deployment(Router, name="router", ray_actor_options={"num_cpus": 0}, **_COMMON)
    return router.bind(redis, config, handles)
