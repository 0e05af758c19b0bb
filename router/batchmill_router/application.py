"""The Serve application: one router, and one deployment of replicas for each model."""

import asyncio
import re
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from ray import serve
from ray.serve.config import RequestRouterConfig

from batchmill.config import LiveOwners, ServiceConfig, configure_logging, redis_url, seconds_in
from batchmill.protocol import ServiceError
from batchmill.store import Connection, Parcel, adopt_storage, fleet, owners
from batchmill_router import api
from batchmill_router.autoscale import ReplicaBounds, ScalingLimits, autoscaling_config
from batchmill_router.dispatch import Dispatcher, metrics
from batchmill_workers.profile import identity_in
from batchmill_workers.replica import ModelReplica
from batchmill_workers.service_id import service_id

GROUP_RESOURCE = "batchmill-group-{}"
MARKER_AMOUNT = 0.001  # of a resource that only marks nodes
UNLIMITED_RETRIES = 2**31 - 1

_COMMON: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": 20,  # a node's drain timeout and grace period must be longer
    "health_check_period_s": 1,
    # Three in a row replace a frozen replica or router. One that is only slow would have to load
    # again on the same busy machine. A frozen replica's rows move on as its leases run out.
    "health_check_timeout_s": 60,
    "logging_config": {"enable_access_log": False},
}
# Ray would set OMP_NUM_THREADS=1. vLLM takes that for the user's choice, and loads on one thread.
_VLLM_CHOOSES_THREADS = {"env_vars": {"RAY_NUM_THREADS_ENV_VARS": ""}}


class DeployTarget(Struct, frozen=True):
    """Where the application runs: on a cluster, or under a command that has set up the queue."""

    cluster: bool = False
    control_resource: str | None = None


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        config: ServiceConfig,
        target: DeployTarget,
        scale_to_zero: list[str],
        scales: bool,
        handles: dict[str, Any],
    ) -> None:
        configure_logging()
        self._handles = handles
        service = fleet.ServiceInfo(
            service_id(),
            config.names,
            scale_to_zero,
            fixed_size=not scales,
            settings=config.settings_digests,
        )
        connection = Connection(redis_url(None))
        self._exporting = asyncio.create_task(metrics.export(connection, service))
        await fleet.register(connection, service, fleet.ALIVE_SECONDS)
        if target.cluster:
            await set_up_queue(connection, service, config)
        keeping = owners.keep_limits(connection, LiveOwners(config).current)
        self._keeping = asyncio.create_task(keeping)
        retention = seconds_in(config.retention) if config.retention else None
        self._dispatcher = Dispatcher(
            connection, service, self._send, partial(identity_in, config), retention
        )
        self._running = asyncio.create_task(self._dispatcher.run())

    async def _send(self, replica: fleet.ReplicaInfo, parcels: list[Parcel]) -> bool:
        response = self._handles[replica.model].take.remote(replica.id, parcels)
        try:
            return bool(await response)
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def check_health(self) -> None:
        for job, task in (("dispatch", self._running), ("the metrics export", self._exporting)):
            if task.done():
                error = None if task.cancelled() else task.exception()
                raise ServiceError(f"{job} has stopped: {error!r}") from error
        # The autoscaler runs in Serve's controller, which has no health check of ours.
        if self._dispatcher.autoscaler_failure:
            raise ServiceError(self._dispatcher.autoscaler_failure)

    async def __del__(self) -> None:
        for name in ("_exporting", "_keeping", "_running"):
            if task := getattr(self, name, None):
                task.cancel()
                await asyncio.wait([task])


async def set_up_queue(
    connection: Connection, me: fleet.ServiceInfo, config: ServiceConfig
) -> None:
    await connection.warn_of_unsafe_settings()
    alone = all(service.id == me.id for service in (await fleet.read(connection)).services)
    await adopt_storage(connection, config.storage, alone=alone)
    await owners.adopt_limits(connection, LiveOwners(config).current(), alone=alone)


def deployment_names(config: ServiceConfig) -> dict[str, str]:
    """By model. Serve puts the name in file names, and a model's may hold slashes."""
    return {
        name: f"model-{number}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[-40:]}"
        for number, name in enumerate(config.models)
    }


def to_named_replica() -> RequestRouterConfig:
    return RequestRouterConfig(
        request_router_class="batchmill_router.dispatch.request_router:ToNamedReplica"
    )


def build(
    config: ServiceConfig, limits: ScalingLimits, target: DeployTarget, responder: str | None = None
) -> Any:
    """Every process of the application finds the queue's URL in its environment."""
    config = msgspec.structs.replace(config, redis=None)
    # One autoscaler needs to see every model, as even those of a fixed size take GPUs.
    scales = any(bounds.min < bounds.max for bounds in limits.models.values())
    handles = {}
    for name, deployment_name in deployment_names(config).items():
        model, bounds = config.models[name], limits.models[name]
        size = (
            {"autoscaling_config": autoscaling_config(name, limits, config)}
            if scales or target.cluster
            else {"num_replicas": bounds.min}
        )
        deployment = serve.deployment(
            ModelReplica,
            name=deployment_name,
            request_router_config=to_named_replica(),
            **size,
            **_replica_options(bounds, target),
        )
        handles[name] = deployment.bind(name, model, responder)
    control = _options(target.control_resource, retry_forever=target.cluster)
    scale_to_zero = [name for name, bounds in limits.models.items() if not bounds.min]
    routing = serve.deployment(Router, name="router", **control).bind(
        config, target, scale_to_zero, scales, handles
    )
    return api.in_front_of(routing, config, **control) if config.http else routing


def _replica_options(bounds: ReplicaBounds, target: DeployTarget) -> dict[str, Any]:
    resource = GROUP_RESOURCE.format(bounds.group) if bounds.group else None
    retry_forever = target.cluster or not bounds.min
    if target.cluster and not bounds.gpus:
        # Asking for a CPU keeps it off a head that offers none. vLLM then uses all of the node's.
        return _options(resource, retry_forever, num_cpus=1) | {"max_replicas_per_node": 1}
    on_gpus = {"runtime_env": _VLLM_CHOOSES_THREADS} if bounds.gpus else {}
    return _options(resource, retry_forever, num_gpus=bounds.gpus, **on_gpus)


def _options(resource: str | None, retry_forever: bool, **needs: Any) -> dict[str, Any]:
    """Without `retry_forever` a failed start is final, for the sake of a command that waits."""
    marked = {"resources": {resource: MARKER_AMOUNT}} if resource else {}
    return _COMMON | {
        "ray_actor_options": {"num_cpus": 0, **needs, **marked},
        "max_constructor_retry_count": UNLIMITED_RETRIES if retry_forever else 1,
    }
