"""The autoscaling policy that Serve calls. Serve copies this module, so it holds no state.

Ray is imported where it is used: it takes seconds, and the quick checks import this folder.
"""

import hashlib
from typing import Any

import msgspec

from batchmill.config import ServiceConfig, configure_logging
from batchmill_router.autoscale.control_loop import AutoscalerConfig, DeploymentSize, autoscaler_for
from batchmill_router.autoscale.decision import ScalingLimits
from batchmill_workers.service_id import service_id


class Policy:
    """One model's view of the autoscaler that all models share.

    Serve's own application-level hook can be set only in a config file, not by a builder.
    """

    def __init__(self, model: str, config: str) -> None:
        from ray.util.metrics import Gauge

        configure_logging()
        self._model = model
        self._autoscaler = autoscaler_for(config, service_id())
        self._wanted = Gauge(
            "batchmill_replicas_wanted", "Replicas that the policy asks for.", ("model",)
        )

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        called = context.total_num_requests > 0
        size = DeploymentSize(context.target_num_replicas, context.current_num_replicas, called)
        target = self._autoscaler.target(self._model, size)
        self._wanted.set(target, {"model": self._model})
        return target, {}


def autoscaling_config(model: str, limits: ScalingLimits, service: ServiceConfig) -> Any:
    from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

    digest = hashlib.sha256(msgspec.json.encode(service.models)).hexdigest()
    config = msgspec.json.encode(AutoscalerConfig(limits, service.names, digest)).decode()
    return AutoscalingConfig(
        min_replicas=limits.models[model].min,
        max_replicas=limits.models[model].max,
        upscale_delay_s=0,  # the decision has delays of its own
        downscale_delay_s=0,
        # Serve wakes a model, whatever the policy says, while its count of open calls is above
        # zero. The lowest count of its window gets there soonest, even while parcels are sent.
        aggregation_function="min",
        policy=AutoscalingPolicy(
            policy_function=f"{__name__}:Policy", policy_kwargs={"model": model, "config": config}
        ),
    )
