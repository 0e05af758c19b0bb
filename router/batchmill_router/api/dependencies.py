"""What every route starts from: the API's state, and whose request it is."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import structlog
from fastapi import Depends, Request

from batchmill.config import HttpConfig, LiveConfig, ServiceConfig
from batchmill.protocol import DEFAULT_OWNER
from batchmill.store import BatchState, Connection, batches, fleet
from batchmill.transport import RedisTransport
from batchmill_router.api.http.errors import ApiError, no_batch
from batchmill_router.api.http.keys import KEYS_VARIABLE, Keys, KeysUnreadable
from batchmill_router.api.http.slots import AllSlots, Kind
from batchmill_router.console import is_from_elsewhere, may_be_rebound, names_loopback
from batchmill_router.intake import Background, PreflightProcess, Validator


@dataclass(frozen=True)
class ApiState:
    config: ServiceConfig
    http: HttpConfig
    keys: Keys
    live: LiveConfig
    slots: AllSlots
    queue: RedisTransport
    background: Background
    validator: Validator
    validating: asyncio.Task[None]
    preflight: PreflightProcess = field(
        default_factory=PreflightProcess
    )  # on the background's loop
    answering: Counter[str] = field(default_factory=Counter)  # each owner's direct answers here
    answering_bytes: Counter[str] = field(default_factory=Counter)

    @property
    def connection(self) -> Connection:
        return self.queue.connection

    async def names(self) -> dict[str, str]:
        """Other services on the same queue run this one's batches too."""
        return self.config.names | (await fleet.read(self.connection)).names


@dataclass(frozen=True)
class Caller:
    name: str
    is_admin: bool

    @property
    def scope(self) -> str | None:
        """Whose batches it may touch. None is everyone's."""
        return None if self.is_admin else self.name

    def sees(self, owner: str) -> bool:
        return self.scope in (None, owner)

    def acting_for(self, owner: str) -> str:
        """A client that names no owner sends the default one, which means the key's own."""
        if owner in (DEFAULT_OWNER, self.name):
            return self.name
        if not self.is_admin:
            problem = f"the key belongs to {self.name!r}, and only an admin can act for {owner!r}"
            raise ApiError(403, problem, code="admin_required")
        return owner

    def looking_at(self, owner: str | None) -> str | None:
        return owner if self.is_admin else self.acting_for(owner or self.name)


async def _state(request: Request) -> ApiState:
    state: ApiState = request.app.state.api
    return state


State = Annotated[ApiState, Depends(_state)]


async def owner_of(request: Request, state: State) -> str:
    if not state.keys:
        _refuse_web_pages(request, state.http)
        return DEFAULT_OWNER
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise ApiError(401, "send a key as `Authorization: Bearer KEY`", code="invalid_api_key")
    try:
        if owner := state.keys.owner_of(secret.strip()):
            return owner
    except KeysUnreadable as error:
        structlog.get_logger().error("keys_unreadable", cause=str(error))
        raise ApiError(503, "the service cannot read its keys; its log has the cause") from None
    advice = "the service has no such key; send the secret alone, without its name"
    raise ApiError(401, advice, code="invalid_api_key")


def _refuse_web_pages(request: Request, http: HttpConfig) -> None:
    """Any site can make a browser post to loopback, or point a name of its own there."""
    headers = request.headers
    if is_from_elsewhere(headers) or not (http.allow_anonymous or names_loopback(headers)):
        raise ApiError(
            403,
            "with no key, the service answers only those who call it as localhost or by a loopback "
            f"address, and no web page but its console; give it keys in {KEYS_VARIABLE}",
            code="key_required",
        )
    if may_be_rebound(headers):
        raise ApiError(
            403,
            "with no key, the console can change things only over HTTPS, or at an IP address or "
            f"localhost; open it so, or give the service keys in {KEYS_VARIABLE}",
            code="key_required",
        )


async def _refuse_other_origins(request: Request) -> None:
    if is_from_elsewhere(request.headers):
        raise ApiError(403, "the pages of other sites cannot use this route", code="other_origin")


# OpenAI's routes do without this, since a page may reach them with a key through a proxy for CORS.
OWN_ORIGIN = Depends(_refuse_other_origins)
Owner = Annotated[str, Depends(owner_of)]


def takes(kind: Kind) -> Any:
    """A dependency that holds one of the owner's slots until the reply has been sent."""

    async def slot(state: State, owner: Owner) -> AsyncIterator[None]:
        async with state.slots.one(owner, kind):
            yield

    return Depends(slot, scope="request")


async def _caller(state: State, name: Owner) -> Caller:
    return Caller(name, state.live.is_admin(name))


Who = Annotated[Caller, Depends(_caller)]


async def _visible(id: str, state: State, who: Who) -> BatchState:
    if not who.sees((batch := await batches.describe_one(state.connection, id)).owner):
        raise no_batch(id)
    return batch


Visible = Annotated[BatchState, Depends(_visible)]
