"""Who is serving: services and replicas announce themselves, and anyone can look."""

from typing import Literal

import msgspec
from msgspec import Struct

from batchmill.errors import Refusal
from batchmill.store.connection import Connection, milliseconds

ALIVE_SECONDS = 15


class Service(Struct, frozen=True):
    id: str
    names: dict[str, str]  # each name that rows may use -> the model that it means


class Replica(Struct, frozen=True):
    id: str
    service: str
    model: str
    state: Literal["loading", "ready", "failed"]
    capacity: int = 0  # the most rows that it wants to hold
    failure: str = ""


class Fleet(Struct, frozen=True):
    services: list[Service]
    replicas: list[Replica]
    backlog: dict[str, int]  # model name -> rows without a result
    never_served: list[str]  # names in the backlog that no service has ever known

    @property
    def names(self) -> dict[str, str]:
        return {name: model for s in self.services for name, model in s.names.items()}


async def announce(
    connection: Connection, member: Service | Replica, seconds: float = ALIVE_SECONDS
) -> None:
    """Say that `member` is alive for `seconds` more; 0 takes it out of the fleet."""
    await connection.run(
        "announce",
        msgspec.json.encode(member),
        id=member.id,
        alive_ms=milliseconds(seconds),
        names=list(member.names) if isinstance(member, Service) else None,
    )


async def look(connection: Connection) -> Fleet:
    services, replicas, backlog = await connection.run("fleet")
    return Fleet(
        [msgspec.json.decode(about, type=Service) for about in services],
        [msgspec.json.decode(about, type=Replica) for about in replicas],
        {name.decode(): rows for name, rows, _ in backlog},
        [name.decode() for name, _, served in backlog if not served],
    )


def refuse_model(name: str, known: dict[str, str]) -> Refusal:
    return Refusal(
        f"the service has no model {name!r}; it knows {', '.join(map(repr, sorted(known)))}",
        param="model",
        code="model_not_found",
        status=404,
    )
