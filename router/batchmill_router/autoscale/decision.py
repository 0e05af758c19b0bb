"""The scaling decision for all of a service's models: a pure function of snapshots and state."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from batchmill.store import ModelSpeed
from batchmill_router.autoscale.failed_loads import FailedLoads, count_failures
from batchmill_router.autoscale.gpu_allocation import GpuRequest, ReplicaBounds, allocate
from batchmill_router.autoscale.rate_estimates import Estimates, ModelSnapshot, estimate
from batchmill_router.autoscale.replica_demand import load_seconds, needed

# Replicas but the last stay this long without rows. Shorter reloads them between bursts.
LINGER_SECONDS = 60
# A model whose backlog has just emptied keeps its turn this long, for a caller's next request.
PAUSE_SECONDS = 10
# A turn on contested GPUs. Shorter spends more of their time on loading; longer delays the others.
MIN_TURN_SECONDS = 300
LOADS_PER_TURN = 5
NO_PROGRESS_TURN_SECONDS = 3600
# A model that has had no GPU for this long shows that its pool is smaller than it was said to be.
SHORTAGE_SECONDS = 600


class ScalingLimits(Struct, frozen=True):
    models: dict[str, ReplicaBounds]
    gpus: dict[str, int]  # pool -> the most GPUs that it can have


class ModelHistory(Struct, frozen=True):
    """What is remembered of one model."""

    estimates: Estimates
    busy_at: float  # when it last had rows
    since: float  # when it began to have replicas, or to wait for them
    placed_at: float  # when it last had a GPU, or wanted none
    progressed: bool = False  # whether it has finished a row since it began to have replicas
    needs: dict[int, float] = {}  # replicas -> when it last needed that many
    failed_loads: FailedLoads = FailedLoads()


class AutoscalerState(Struct, frozen=True):
    models: dict[str, ModelHistory] = {}
    shortages: dict[str, tuple[int, float]] = {}  # pool -> the GPUs that it has, and until when


def decide(
    limits: ScalingLimits,
    state: AutoscalerState,
    snapshots: Mapping[str, ModelSnapshot],
    speeds: Mapping[str, ModelSpeed],
    now: float,
) -> tuple[dict[str, int], AutoscalerState]:
    """Each model's replicas, and the state for next time. `speeds` are from earlier services."""
    models = {}
    for model, snapshot in snapshots.items():
        new = ModelHistory(Estimates(now, snapshot, speeds[model]), now, now, now)
        models[model] = _updated(state.models.get(model, new), limits.models[model], snapshot, now)
    shortages = _shortages(limits, models, state.shortages, now)
    gpus = limits.gpus | {pool: held for pool, (held, _) in shortages.items()}
    in_turn = sorted(models, key=lambda model: _place_in_line(models[model], now))
    requests = [_gpu_request(model, limits.models[model], models[model], now) for model in in_turn]
    return allocate(requests, gpus), AutoscalerState(models, shortages)


def _updated(
    history: ModelHistory, bounds: ReplicaBounds, snapshot: ModelSnapshot, now: float
) -> ModelHistory:
    was = history.estimates.snapshot
    estimates = estimate(history.estimates, snapshot, now)
    linger = min(bounds.idle_seconds, LINGER_SECONDS)
    needs = {replicas: at for replicas, at in history.needs.items() if now - at < linger}
    worked = bool(was.ready and snapshot.done > was.done)
    history = replace(
        history,
        estimates=estimates,
        progressed=history.progressed or worked,
        needs=needs | {min(needed(estimates), bounds.max): now},
        failed_loads=count_failures(history.failed_loads, was, snapshot, now),
    )
    if snapshot.backlog or worked:  # quick rows come and go between two snapshots
        history = replace(history, busy_at=now)
    if snapshot.ready or snapshot.loading or snapshot.failing or not snapshot.target:
        history = replace(history, placed_at=now)
    if bool(snapshot.target) != bool(was.target) or not (snapshot.target or was.backlog):
        history = replace(history, since=now, progressed=False)
    return history


def _place_in_line(history: ModelHistory, now: float) -> tuple[int, float]:
    """Models in their turn, then those that have waited longest, then those whose turn is over."""
    snapshot = history.estimates.snapshot
    if not snapshot.target:
        return 1, history.since
    turn = max(MIN_TURN_SECONDS, LOADS_PER_TURN * load_seconds(history.estimates.speed))
    # Slow loads and slow rows would otherwise be cut short in every turn.
    if not (history.progressed or snapshot.failing):
        turn = max(turn, NO_PROGRESS_TURN_SECONDS)
    if now - history.since >= turn:
        return 2, -history.since
    return 0, history.since


def _gpu_request(
    model: str, bounds: ReplicaBounds, history: ModelHistory, now: float
) -> GpuRequest:
    snapshot, idle = history.estimates.snapshot, now - history.busy_at
    ready = min(snapshot.ready, snapshot.target)
    need = history.failed_loads.replicas(min(needed(history.estimates), bounds.max), now)
    if ready and idle < min(bounds.idle_seconds, PAUSE_SECONDS):
        need = max(need, 1)
    kept = min(ready, max(*history.needs, int(idle < bounds.idle_seconds)))
    return GpuRequest(model, bounds, bool(snapshot.target), need, kept)


def _shortages(
    limits: ScalingLimits,
    models: Mapping[str, ModelHistory],
    known: Mapping[str, tuple[int, float]],
    now: float,
) -> dict[str, tuple[int, float]]:
    """Where a quota or a lack of spot nodes starves a model, share only the GPUs that did come."""
    shortages = {pool: found for pool, found in known.items() if now < found[1]}
    for model, history in models.items():
        bounds = limits.models[model]
        if bounds.pools and now - history.placed_at > SHORTAGE_SECONDS:
            pool, held, reserved = bounds.pools[0], 0, 0
            for other, its in limits.models.items():
                snapshot = models[other].estimates.snapshot
                if pool in its.pools:
                    held += its.gpus * min(snapshot.ready + snapshot.loading, snapshot.target)
                    reserved += its.gpus * its.min if other != model else 0
            # Otherwise sharing would gain it nothing, and would withdraw its request for a node.
            if held - reserved >= bounds.gpus:
                shortages.setdefault(pool, (held, now + SHORTAGE_SECONDS))
    return shortages
