"""The class that Serve runs for each replica of a model."""

import asyncio
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from typing import ClassVar

import structlog
from msgspec.structs import replace
from ray import serve

from batchmill.config import ModelConfig, configure_logging, redis_url
from batchmill.protocol import ServiceError
from batchmill.store import Connection, Parcel, fleet
from batchmill_workers.engines import EngineFactory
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


@contextmanager
def keeping_serves_log() -> Iterator[None]:
    """vLLM's `dictConfig` closes every handler. A Serve controller that has restarted asks for the
    file behind this one, and would replace a replica that has none."""
    handlers = logging.getLogger("ray.serve").handlers
    targets = {each: each.target for each in handlers if isinstance(each, MemoryHandler)}
    try:
        yield
    finally:
        for handler, target in targets.items():
            handler.setTarget(target)


def _rank() -> int:
    """Serve numbers a deployment's replicas from 0, and gives a new one the number that is free."""
    return int(serve.get_replica_context().rank.rank)


class ModelReplica:
    engine_factory: ClassVar[EngineFactory | None] = None  # None: the engine that the config names
    _worker: Worker | None = None
    _health_checks = 0

    async def __init__(self, model: str, config: ModelConfig) -> None:  # type: ignore[misc]  # Serve awaits it
        configure_logging()
        self._id = serve.get_replica_context().replica_id.unique_id
        connection = Connection(redis_url(None))
        info = fleet.ReplicaInfo(self._id, service_id(), model, "loading")
        self._rank, self._has_servers = _rank(), bool(config.endpoint)
        async with reporting_load(connection, info) as on_wait:
            loading = self.load(model, config, self._rank, on_wait)
            with keeping_serves_log():
                self._responder: Responder = await unless_stalled(loading, config)
        info = replace(info, weights=self._responder.weights)
        self._collecting = asyncio.create_task(_collect_garbage())
        self._worker = Worker(connection, self._responder, info, config)
        log.info("replica_ready", model=model, replica=self._id)

    @classmethod
    async def load(
        cls, model: str, config: ModelConfig, rank: int, on_wait: Callable[[str], None]
    ) -> Responder:
        return await Responder.start(model, config, cls.engine_factory, rank=rank, on_wait=on_wait)

    async def take(self, replica: str, parcels: list[Parcel]) -> bool:
        """Accept or refuse at once, because an open call keeps a replica from draining."""
        return replica == self._id and self._worker is not None and self._worker.accept(parcels)

    async def check_health(self) -> None:
        if self._worker and not self._worker.working:
            raise ServiceError(self._worker.failure or "the replica is stopping")
        if self._has_servers and _rank() != self._rank:
            raise ServiceError("the replica now has the rank of another of the endpoint's servers")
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
