"""The class that Serve runs for each replica of a model."""

import asyncio
import gc
import pkgutil

import structlog
from msgspec.structs import replace
from ray import serve

from batchmill.config import ModelConfig, configure_logging, redis_url
from batchmill.protocol import ServiceError
from batchmill.store import Connection, Parcel, fleet
from batchmill_workers.replica.loading import reporting_load, unless_stalled
from batchmill_workers.replica.worker import Worker
from batchmill_workers.respond import Responder
from batchmill_workers.service_id import service_id

COLLECT_SECONDS = 2

log = structlog.get_logger()


async def _collect_garbage() -> None:
    """By Python's own count, collections would walk again and again through the rows in flight."""
    gc.freeze()  # or through all that vLLM has imported, too
    gc.set_threshold(1_000_000)
    while True:
        await asyncio.sleep(COLLECT_SECONDS)
        gc.collect()


class ModelReplica:
    _worker: Worker | None = None
    _health_checks = 0

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, model: str, config: ModelConfig, responder: str | None
    ) -> None:
        """`responder` is for tests: the import path of a stand-in for `Responder.start`."""
        configure_logging()
        self._id = serve.get_replica_context().replica_id.unique_id
        connection = Connection(redis_url(None))
        info = fleet.ReplicaInfo(self._id, service_id(), model, "loading")
        async with reporting_load(connection, info):
            start = pkgutil.resolve_name(responder) if responder else Responder.start
            self._responder: Responder = await unless_stalled(start(model, config), config)
        if not responder:
            info = replace(info, weights=self._responder.weights)
        self._collecting = asyncio.create_task(_collect_garbage())
        self._worker = Worker(connection, self._responder, info, config.stall_seconds)
        log.info("replica_ready", model=model, replica=self._id)

    async def take(self, replica: str, parcels: list[Parcel]) -> bool:
        """Accept or refuse at once, because an open call keeps a replica from draining."""
        return replica == self._id and self._worker is not None and self._worker.accept(parcels)

    async def check_health(self) -> None:
        if self._worker and not self._worker.working:
            raise ServiceError(self._worker.failure or "the replica is stopping")
        self._health_checks += 1
        # The first is part of the start, where a row that kills us would be a final failure to
        # load. The second comes as soon as Serve counts the replica as running.
        if self._worker and self._health_checks == 2:
            await self._worker.claim_first()

    async def __del__(self) -> None:
        if self._worker:
            self._collecting.cancel()
            await self._worker.stop()
            await self._responder.close()
