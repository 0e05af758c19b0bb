"""Why a model has the replicas that it has, in words for `batchmill fleet`."""

from batchmill_router.autoscale.decision import ModelHistory
from batchmill_router.autoscale.gpu_allocation import ReplicaBounds
from batchmill_router.autoscale.replica_demand import needed


def reason_for(bounds: ReplicaBounds, history: ModelHistory, target: int, now: float) -> str:
    snapshot, wanted = history.estimates.snapshot, needed(history.estimates)
    if history.failed_loads.is_resting(now):
        return "it rests after loads that failed"
    if snapshot.failing:
        return "its replicas fail to load"
    if target > snapshot.ready + snapshot.loading:
        return f"growing to {target}: it waits for a machine"
    if target > snapshot.ready:
        return f"growing to {target}: a replica is loading"
    if min(wanted, bounds.max) > target:
        return f"it could use {min(wanted, bounds.max)} replicas, but no more GPUs are free"
    if wanted > target:
        return f"it could use {wanted} replicas, but `replicas.max` allows {bounds.max}"
    if snapshot.backlog:
        return "its backlog is too small to pay for loading another replica"
    if target > bounds.min:
        return "it has no rows, and shrinks when it has been idle for long enough"
    return "it has no rows"
