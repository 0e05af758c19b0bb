"""Runs the scaling decision inside Serve's controller, on a thread that may wait for Redis."""

import asyncio
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakValueDictionary, ref

import msgspec
import structlog
from msgspec import Struct

from batchmill.config import redis_url
from batchmill.protocol import QueueUnavailable
from batchmill.store import Activity, Connection, Fleet, QueueRefused, ServiceInfo, activity, fleet
from batchmill_router.autoscale.decision import AutoscalerState, ScalingLimits, decide
from batchmill_router.autoscale.killed_loads import KilledLoads
from batchmill_router.autoscale.rate_estimates import ModelSnapshot
from batchmill_router.autoscale.reasons import reason_for

ROUND_SECONDS = 1.0
MAX_FAILED_ROUNDS = 3
FAILURE_SHOWN_SECONDS = 5
RESTING = "; it keeps failing, so it has given its GPUs back, and tries again within an hour"

log = structlog.get_logger()


class AutoscalerConfig(Struct, frozen=True):
    """Serve logs this, so the queue's URL comes from the environment instead."""

    limits: ScalingLimits
    names: dict[str, str]
    models_digest: str = ""  # so that a corrected model gets a new autoscaler, and loads at once


class DeploymentSize(Struct, frozen=True):
    """One deployment, as Serve sees it."""

    target: int
    ready: int
    called: bool = False  # whether Serve's lagging count of open calls is above zero


def snapshot_of(
    model: str, size: DeploymentSize, service: ServiceInfo, serving: Fleet, done: Activity
) -> ModelSnapshot:
    running = {other.id for other in serving.services}
    replicas = [replica for replica in serving.replicas if replica.model == model]
    own = [replica for replica in replicas if replica.service == service.id]
    others = [r for r in replicas if r.service != service.id and r.service in running]
    failed = frozenset(replica.id for replica in own if replica.state == "failed")
    return ModelSnapshot(
        backlog=serving.backlog_of(model, service.names),
        done=done.totals[model]["succeeded"] + done.totals[model]["failed"],
        target=size.target,
        ready=size.ready,
        loading=sum(replica.state == "loading" for replica in own),
        ready_elsewhere=sum(replica.state == "ready" for replica in others),
        capacity=max((replica.capacity for replica in own), default=0) or None,
        failing=not size.ready and len(failed) >= max(size.target, 1),
        failed=failed,
    )


class Autoscaler:
    """Decides for every model of one application. Its thread ends when nothing refers to it."""

    def __init__(self, config: AutoscalerConfig, service: str) -> None:
        self._limits = config.limits
        self._service = ServiceInfo(service, config.names)
        self._state = AutoscalerState()
        self._killed_loads = KilledLoads()
        self._sizes: dict[str, DeploymentSize] = {}
        self._targets: dict[str, int] = {}
        self._failures = 0  # rounds in a row
        self._start()

    def target(self, model: str, size: DeploymentSize) -> int:
        """The latest decision, or the size that it has if there is none. This never waits."""
        if not self._thread.is_alive():
            self._start()
        target = self._targets.get(model, size.target)
        if size.called and size.ready:  # Serve would overrule a zero, and load a replica again
            target = max(target, min(size.target, 1))
        self._sizes[model] = DeploymentSize(target, size.ready)
        return target

    async def supervised_round(self, connection: Connection) -> None:
        """Rounds that keep failing show in `status`, and fail the router's health check."""
        try:
            await self._round(connection)
        except QueueUnavailable as error:
            refused = isinstance(error, QueueRefused)
            (log.error if refused else log.warning)("scaling_on_hold", cause=str(error))
            if refused:
                await self._failed(connection, error)
        except Exception as error:
            log.exception("scaling_failed")
            await self._failed(connection, error)
        else:
            self._failures = 0

    async def _failed(self, connection: Connection, error: Exception) -> None:
        self._failures += 1
        if self._failures >= MAX_FAILED_ROUNDS:
            id, obstacle = fleet.autoscaler_id(self._service.id), f"the autoscaler fails: {error!r}"
            failing = ServiceInfo(id, self._service.names, obstacle=obstacle)
            with suppress(QueueUnavailable):
                await fleet.heartbeat(connection, failing, FAILURE_SHOWN_SECONDS)

    def _start(self) -> None:
        rounds = _decide_while_wanted(ref(self), Connection(redis_url(None)))
        self._thread = threading.Thread(
            target=asyncio.run, args=[rounds], name="autoscaler", daemon=True
        )
        self._thread.start()

    async def _round(self, connection: Connection) -> None:
        serving = await fleet.read(connection)
        done = await activity.read(connection, self._service.names)
        sizes = self._sizes.copy()
        if sizes.keys() != self._limits.models.keys():
            return
        snapshots = {m: snapshot_of(m, sizes[m], self._service, serving, done) for m in sizes}
        last, before = self._targets, self._state
        self._targets, self._state = decide(
            self._limits, before, snapshots, done.speeds, time.monotonic()
        )
        self._log_changes(snapshots, last)
        for model, earlier in before.models.items():
            if (speed := self._state.models[model].estimates.speed) != earlier.estimates.speed:
                await activity.save_speed(connection, model, speed)
        own = [replica for replica in serving.replicas if replica.service == self._service.id]
        for killed in self._killed_loads.find(own, self._targets, time.monotonic()):
            await fleet.heartbeat(connection, killed, fleet.FAILURE_SHOWN_SECONDS)
        await self._show_rests(connection, own)
        reasons = {
            model: reason_for(
                self._limits.models[model], its, self._targets[model], time.monotonic()
            )
            for model, its in self._state.models.items()
        }
        await fleet.note_scaling(connection, self._service.id, reasons)

    async def _show_rests(self, connection: Connection, own: list[fleet.ReplicaInfo]) -> None:
        """A rest outlasts the report of its cause, which `status` and the alert need."""
        for model, failed in {r.model: r for r in own if r.state == "failed"}.items():
            history = self._state.models.get(model)
            if history and history.failed_loads.is_resting(time.monotonic()):
                note = "" if self._targets[model] else RESTING
                cause = failed.failure.removesuffix(RESTING) + note
                shown = msgspec.structs.replace(failed, failure=cause)
                await fleet.heartbeat(connection, shown, fleet.FAILURE_SHOWN_SECONDS)

    def _log_changes(self, snapshots: Mapping[str, ModelSnapshot], last: Mapping[str, int]) -> None:
        for model, snapshot in snapshots.items():
            if self._targets[model] not in (snapshot.target, last.get(model)):
                estimates = self._state.models[model].estimates
                log.info(
                    "scaling",
                    model=model,
                    was=snapshot.target,
                    replicas=self._targets[model],
                    backlog=snapshot.backlog,
                    arrivals=estimates.arrivals,
                    **msgspec.structs.asdict(estimates.speed),
                )


async def _decide_while_wanted(wanted: ref[Autoscaler], connection: Connection) -> None:
    while autoscaler := wanted():
        await autoscaler.supervised_round(connection)
        del autoscaler
        await asyncio.sleep(ROUND_SECONDS)
    await connection.close()


_autoscalers: WeakValueDictionary[str, Autoscaler] = WeakValueDictionary()


def autoscaler_for(config: str, service: str) -> Autoscaler:
    """The one autoscaler of the application that `config`, as JSON, describes."""
    decoded = msgspec.json.decode(config, type=AutoscalerConfig)
    autoscaler = _autoscalers[config] = _autoscalers.get(config) or Autoscaler(decoded, service)
    return autoscaler
