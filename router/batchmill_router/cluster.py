"""The application builder that a RayService, or `serve deploy` on any Ray cluster, imports."""

import os
from typing import Annotated, Any

import ray
from msgspec import Meta, Struct

from batchmill.config import REDIS_VARIABLE, Name, ServiceConfig, converted
from batchmill.protocol import InvalidInput, ServiceError
from batchmill_router.application import DeployTarget, build
from batchmill_router.autoscale import limits_on_cluster
from batchmill_workers.engines import vllm_engine


class Arguments(Struct, frozen=True, forbid_unknown_fields=True):
    config: ServiceConfig
    gpus: dict[Name, Annotated[int, Meta(ge=0)]] = {}  # worker group -> the most that it can have
    control_resource: Name | None = None  # a Ray resource of the nodes for the router and the API
    # Each takes a node of its own, and with more than one, the router has a standby.
    api_replicas: Annotated[int, Meta(ge=1)] = 1


def application(args: dict[str, Any]) -> Any:
    given = converted(args, Arguments, "the application's `args`")
    if given.config.redis is not None:
        raise InvalidInput(
            f"Ray shows `args` to all who use it, so leave `config.redis` out; "
            f"set {REDIS_VARIABLE} on every node instead"
        )
    if not os.environ.get(REDIS_VARIABLE):
        raise InvalidInput(f"set {REDIS_VARIABLE} on every node, before Ray starts there")
    present = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else 0
    limits = limits_on_cluster(given.config.models, given.gpus, present)
    _check_engine_arguments(given.config)
    target = DeployTarget(True, given.control_resource, given.api_replicas)
    return build(given.config, limits, target)


def _check_engine_arguments(config: ServiceConfig) -> None:
    """Or a model at zero replicas would deploy as healthy, and first fail on a GPU node.

    Serve builds in a process that then ends, so vLLM does not stay in the head's memory.
    """
    for name, model in config.models.items():
        if model.engine and not model.endpoint:
            try:
                vllm_engine.load("arguments").checked_arguments(model.engine, elsewhere=True)
            except ServiceError as error:
                raise InvalidInput(f"`models.{name}.engine`: {error}") from error
