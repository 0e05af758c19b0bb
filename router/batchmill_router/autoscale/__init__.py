"""How many replicas each model gets. `decision.py` is the pure part."""

from .decision import ScalingLimits
from .gpu_allocation import ReplicaBounds
from .limits import gpus_for, limits_on_cluster, limits_on_machine, vllm_is_cpu_build
from .serve_policy import autoscaling_config
