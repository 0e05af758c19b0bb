"""A cluster on paper: replicas that load and work at set speeds, under the real decision."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby

from batchmill.store.fleet.activity import ModelSpeed
from batchmill_router.autoscale.decision import AutoscalerState, ScalingLimits, decide
from batchmill_router.autoscale.gpu_allocation import ALL, ReplicaBounds
from batchmill_router.autoscale.rate_estimates import ModelSnapshot

TICK = 2


@dataclass
class Model:
    rate: float = 20
    load: float = 100
    capacity: int = 300
    min: int = 0
    max: int = 16
    gpus: int = 1
    idle: float = 300
    group: str | None = None
    measured: bool = True
    broken: bool = False
    backlog: float = 0
    arrivals: float = 0
    done: float = 0
    failed: int = 0  # loads
    replicas: list = field(default_factory=list)  # when each is ready; None until it has GPUs


class World:
    """`gpus` is what the policy is told, and `real` is how many the cluster can truly get."""

    def __init__(self, gpus=None, real=None, **models):
        self.models, self.now, self.state, self.real = models, 0, AutoscalerState(), real
        bounds = {
            n: ReplicaBounds(m.min, m.max, m.gpus, m.idle, m.group) for n, m in models.items()
        }
        self.limits = ScalingLimits(bounds, {ALL: gpus} if isinstance(gpus, int) else gpus or {})
        self.speeds = {
            name: ModelSpeed(m.rate, m.load, m.capacity) if m.measured else ModelSpeed()
            for name, m in models.items()
        }
        self.history = defaultdict(list)
        self.reachable = True

    def run(self, seconds):
        for _ in range(seconds // TICK):
            self.now += TICK
            for model in self.models.values():
                self._work(model)
            if self.reachable:
                self._scale()
            for name, model in self.models.items():
                self.history[name].append(len(model.replicas))
        return self

    def sizes(self, name):
        """Each size that the model has had, in order."""
        return [size for size, _ in groupby(self.history[name])]

    def estimates(self, name):
        return self.state.models[name].estimates

    def _ready(self, model):
        return sum(at is not None and at <= self.now for at in model.replicas)

    def _work(self, model):
        if model.broken and self._ready(model):
            model.failed += self._ready(model)
            model.replicas = [None] * len(model.replicas)
        if self.reachable:
            model.backlog += model.arrivals * TICK
            rows = min(model.backlog, self._ready(model) * model.rate * TICK)
            model.backlog, model.done = model.backlog - rows, model.done + rows

    def _scale(self):
        snapshots = {name: self._snapshot(model) for name, model in self.models.items()}
        targets, self.state = decide(self.limits, self.state, snapshots, self.speeds, self.now)
        for pool, gpus in self.limits.gpus.items():
            sharers = [(n, b) for n, b in self.limits.models.items() if pool in b.pools]
            assert sum(targets[name] * bounds.gpus for name, bounds in sharers) <= gpus
        for name, model in self.models.items():
            assert model.min <= targets[name] <= model.max
            model.replicas = (model.replicas + [None] * model.max)[: targets[name]]
        used = sum(m.gpus for m in self.models.values() for at in m.replicas if at is not None)
        for model in self.models.values():
            while None in model.replicas and (self.real is None or used + model.gpus <= self.real):
                model.replicas[model.replicas.index(None)] = self.now + model.load
                used += model.gpus

    def _snapshot(self, model):
        ready = self._ready(model)
        return ModelSnapshot(
            backlog=round(model.backlog + model.done) - round(model.done),
            done=round(model.done),
            target=len(model.replicas),
            ready=ready,
            loading=len(model.replicas) - model.replicas.count(None) - ready,
            capacity=model.capacity if ready else None,
            failing=bool(model.failed) and not ready,
            failed=frozenset(map(str, range(model.failed))),
        )
