"""Who is serving: services and replicas send heartbeats, which anyone can read."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec
import structlog
from msgspec import Struct, field

from batchmill.protocol import ModelIdentity, QueueUnavailable, Refusal, UnknownModel
from batchmill.store.connection import Connection, QueueRefused, milliseconds

ALIVE_SECONDS = 15
LOADING_SHOWN_SECONDS = 120  # imports can hold the event loop for much longer than a heartbeat
FAILURE_SHOWN_SECONDS = 900
RETRY_SECONDS = 2

log = structlog.get_logger()


class ServiceInfo(Struct, frozen=True):
    id: str
    names: dict[str, str]  # each name that rows may use -> the model that it means
    # The models that it stops when they are idle, and starts for a backlog.
    scale_to_zero: list[str] = field(default=[], name="sleepers")
    obstacle: str = ""  # why it runs no rows now, as `status` is to say it
    fixed_size: bool = False  # whether it has no autoscaler
    settings: dict[str, str] = {}  # each model -> a digest of the settings that shape its answers


class ReplicaInfo(Struct, frozen=True):
    id: str
    service: str
    model: str
    state: Literal["loading", "ready", "failed"]
    capacity: int = 0  # the most seats that it wants to hold
    failure: str = ""  # or while it loads, what it waits for
    full_load: int = field(default=0, name="busy")  # the seats that keep its engine full
    concurrency: int = 0  # the seats that its engine runs at once
    tokens_per_second: float = 0  # that its engine has lately written
    kv_cache_use: float | None = None  # from 0 to 1
    cache_tokens: int = 0  # of contexts that its engine can keep for their next calls
    weights: str = ""  # a digest of what it has loaded
    identity: ModelIdentity | None = None
    adapters: dict[str, str] = {}  # by name, the part of the identity that each has of its own


Member = ServiceInfo | ReplicaInfo


class Fleet(Struct, frozen=True):
    services: list[ServiceInfo]
    replicas: list[ReplicaInfo]
    backlog: dict[str, int]  # model name -> rows without a result
    never_served: list[str]  # names in the backlog that no service has ever known
    levels: dict[str, int] = {}  # model name -> the top level at which batches wait for it

    @property
    def names(self) -> dict[str, str]:
        return {name: model for s in self.services for name, model in s.names.items()}

    def setup_of(self, name: str) -> set[str]:
        """Marks of how the model of this name is set up now, as far as anyone running says."""
        return {
            mark
            for service in self.services
            if (model := service.names.get(name))
            for replica in [None, *(r for r in self.replicas if r.service == service.id)]
            if replica is None or replica.model == model
            for mark in setup_marks(service, model, replica)
        }

    def autoscaler_failure(self, service: str) -> str:
        return next((s.obstacle for s in self.services if s.id == autoscaler_id(service)), "")

    def backlog_of(self, model: str, names: dict[str, str]) -> int:
        """The rows that wait for `model` under any of `names`."""
        return sum(rows for name, rows in self.backlog.items() if names.get(name) == model)


def shares_of(replicas: Sequence[ReplicaInfo]) -> dict[str, float | None]:
    """Each ready replica's part of its model's capacity, or None if it has no other replica to
    leave rows for. One that is loading has no capacity yet, so it is left only those that would
    wait."""
    count, capacity = Counter[str](), Counter[str]()
    for replica in replicas:
        if replica.state != "failed":
            count[replica.model] += 1
            capacity[replica.model] += replica.capacity
    return {
        replica.id: replica.capacity / capacity[replica.model] if count[replica.model] > 1 else None
        for replica in replicas
        if replica.state == "ready"
    }


def setup_marks(service: ServiceInfo, model: str, replica: ReplicaInfo | None) -> list[str]:
    """A service knows a model's settings even while it has no replica, which knows its weights."""
    digests = {"settings": service.settings.get(model), "weights": replica and replica.weights}
    return [f"{kind}={digest}" for kind, digest in digests.items() if digest]


def autoscaler_id(service: str) -> str:
    """An autoscaler is among the services only while it fails."""
    return f"{service}-autoscaler"


async def heartbeat(connection: Connection, member: Member, seconds: float = ALIVE_SECONDS) -> None:
    """Say that `member` is alive for `seconds` more; 0 takes it out of the fleet."""
    await connection.run(
        "heartbeat",
        msgspec.json.encode(member),
        id=member.id,
        alive_ms=milliseconds(seconds),
        names=list(member.names) if isinstance(member, ServiceInfo) else None,
    )


async def register(connection: Connection, member: Member, seconds: float) -> None:
    """Send the first heartbeat as soon as Redis is up; on a cluster it can be the last to start."""
    while True:
        try:
            return await heartbeat(connection, member, seconds)
        except QueueRefused:
            raise
        except QueueUnavailable as error:
            log.warning("waiting_for_queue", cause=str(error))
        await asyncio.sleep(RETRY_SECONDS)


async def lead(connection: Connection, service: str, router: str, seconds: float) -> bool:
    """Whether `router` is the one of its service that works, for `seconds` more; 0 ends that."""
    lease = {"service": service, "router": router, "lead_ms": milliseconds(seconds)}
    return bool(await connection.run("lead", **lease))


async def read(connection: Connection) -> Fleet:
    services, replicas, backlog = await connection.run("fleet")
    return Fleet(
        [msgspec.json.decode(about, type=ServiceInfo) for about in services],
        [msgspec.json.decode(about, type=ReplicaInfo) for about in replicas],
        {name.decode(): rows for name, rows, _, _ in backlog},
        [name.decode() for name, _, served, _ in backlog if not served],
        {name.decode(): level for name, _, _, level in backlog},
    )


async def note_scaling(connection: Connection, service: str, notes: dict[str, str]) -> None:
    """Say for each of a service's models why it has the replicas that it has."""
    keep = {"service": service, "keep_ms": milliseconds(ALIVE_SECONDS)}
    await connection.run("scaling_notes", msgspec.json.encode(notes), services=[], **keep)


async def scaling_notes(connection: Connection, services: list[str]) -> list[dict[str, str]]:
    return list(map(msgspec.json.decode, await connection.run("scaling_notes", services=services)))


def model_for(name: str | None, known: dict[str, str]) -> str | Refusal:
    """The name under which a row is queued. With no service running, any name will do."""
    if name:
        return name if name in known or not known else refuse_model(name, known)
    if len(models := set(known.values())) == 1:
        return models.pop()
    advice = f"the service knows {_listed(known)}" if known else "add one, or give one for all rows"
    return Refusal(f"the request names no `model`; {advice}", param="model")


def check_model(name: str | None, known: dict[str, str]) -> None:
    if name and isinstance(refusal := model_for(name, known), Refusal):
        raise UnknownModel(str(refusal))


def refuse_model(name: str, known: dict[str, str]) -> Refusal:
    return Refusal(
        f"the service has no model {name!r}; it knows {_listed(known)}",
        param="model",
        code="model_not_found",
        status=404,
    )


def _listed(known: dict[str, str]) -> str:
    return ", ".join(map(repr, sorted(known)))
