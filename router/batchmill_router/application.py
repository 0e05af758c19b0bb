"""The Serve application: one router, and one deployment of replicas for each model."""

import re
from typing import Any

import msgspec
from msgspec import Struct
from ray import serve
from ray.serve.config import RequestRouterConfig

from batchmill.config import ServiceConfig
from batchmill_router import api
from batchmill_router.autoscale import ReplicaBounds, ScalingLimits, autoscaling_config
from batchmill_router.router import Router, RouterOptions
from batchmill_workers.replica import ModelReplica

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
    api_replicas: int = 1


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
    config: ServiceConfig,
    limits: ScalingLimits,
    target: DeployTarget,
    replica: type[ModelReplica] = ModelReplica,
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
            replica,
            name=deployment_name,
            request_router_config=to_named_replica(),
            **size,
            **_replica_options(bounds, target, bool(model.endpoint)),
        )
        handles[name] = deployment.bind(name, model)
    control = _options(target.control_resource, retry_forever=target.cluster)
    scale_to_zero = [name for name, bounds in limits.models.items() if not bounds.min]
    routers = min(target.api_replicas, 2)
    routing = serve.deployment(Router, name="router", **control, **_spread(routers)).bind(
        config, RouterOptions(scale_to_zero, scales, target.cluster, routers > 1), handles
    )
    if not config.http:
        return routing
    # In an update, several are replaced in turn, and a single one once its successor is up.
    surge = {"max_surge_percent": 100} if target.api_replicas == 1 else {}
    return api.in_front_of(routing, config, **control, **_spread(target.api_replicas), **surge)


def _spread(replicas: int) -> dict[str, Any]:
    return {"num_replicas": replicas} | ({"max_replicas_per_node": 1} if replicas > 1 else {})


def _replica_options(bounds: ReplicaBounds, target: DeployTarget, is_light: bool) -> dict[str, Any]:
    resource = GROUP_RESOURCE.format(bounds.group) if bounds.group else None
    retry_forever = target.cluster or not bounds.min
    if is_light:  # it loads no weights, so it runs beside the router unless it has a group
        return _options(resource or target.control_resource, retry_forever)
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
