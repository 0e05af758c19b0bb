"""The class that Serve runs as the router, and as its standby."""

import asyncio
from functools import partial
from typing import Any

from msgspec import Struct

from batchmill.config import LiveConfig, ServiceConfig, configure_logging, redis_url
from batchmill.protocol import ServiceError
from batchmill.store import Connection, Parcel, adopt_storage, fleet, owners
from batchmill_router.dispatch import Dispatcher, metrics, while_leading
from batchmill_workers.profile import identity_in
from batchmill_workers.service_id import service_id


class RouterOptions(Struct, frozen=True):
    scale_to_zero: list[str] = []
    scales: bool = False
    sets_up_queue: bool = False  # or else the command that started it has
    has_standby: bool = False


class Router:
    _dispatcher: Dispatcher | None = None
    _running: asyncio.Task[None] | None = None

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: ServiceConfig, options: RouterOptions, handles: dict[str, Any]
    ) -> None:
        configure_logging()
        self._live, self._handles = LiveConfig(config), handles
        self._has_standby = options.has_standby
        if options.has_standby:  # a handle finds its replicas on its first use, through the head
            self._handles = {model: handle.options() for model, handle in handles.items()}
        self._identify = partial(identity_in, config)
        self._connection = connection = Connection(redis_url(None))
        self._service = service = fleet.ServiceInfo(
            service_id(),
            config.names,
            options.scale_to_zero,
            fixed_size=not options.scales,
            settings=config.settings_digests,
        )
        exporting = asyncio.create_task(metrics.export(connection, service))  # that Redis is down
        try:
            await fleet.register(connection, service, fleet.ALIVE_SECONDS)
        finally:
            exporting.cancel()
        if options.sets_up_queue:
            await set_up_queue(connection, service, config)
        self._running = asyncio.create_task(
            while_leading(connection, service.id, self._route)
            if options.has_standby
            else self._route()
        )

    async def _route(self) -> None:
        connection, service, identify = self._connection, self._service, self._identify
        retention = self._live.retention_seconds
        self._dispatcher = Dispatcher(connection, service, self._send, identify, retention)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._dispatcher.run(self._has_standby))
                tasks.create_task(metrics.export(connection, service))
                tasks.create_task(owners.keep_limits(connection, self._live.owners))
        finally:
            self._dispatcher = None

    async def _send(self, replica: fleet.ReplicaInfo, parcels: list[Parcel]) -> bool:
        response = self._handles[replica.model].take.remote(replica.id, parcels)
        try:
            return bool(await response)
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def check_health(self) -> None:
        if self._running and self._running.done():
            error = None if self._running.cancelled() else self._running.exception()
            raise ServiceError(f"the router has stopped: {error!r}") from error
        # The autoscaler runs in Serve's controller, which has no health check of ours.
        if self._dispatcher and self._dispatcher.autoscaler_failure:
            raise ServiceError(self._dispatcher.autoscaler_failure)

    async def __del__(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])


async def set_up_queue(
    connection: Connection, me: fleet.ServiceInfo, config: ServiceConfig
) -> None:
    await connection.warn_of_unsafe_settings()
    alone = all(service.id == me.id for service in (await fleet.read(connection)).services)
    await adopt_storage(connection, config.storage, alone=alone)
    await owners.adopt_limits(connection, LiveConfig(config).owners(), alone=alone)
