"""/v1/usage, /v1/fleet, /v1/me and /v1/tasks, which OpenAI's API lacks."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query, Response

from batchmill.protocol import DEFAULT_OWNER
from batchmill.store import GROUPINGS, holdings, owners
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Who
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import json_reply
from batchmill_router.intake import tasks_of

MAX_OWNERS = 100  # whose use one call can ask for

routes = APIRouter(prefix="/v1")


@routes.get("/usage")
async def usage(
    state: State,
    who: Who,
    by: str = ",".join(GROUPINGS),
    since: date | None = None,
    owner: str | None = None,
) -> Response:
    """Tokens and GPU time, grouped by any of owner, model and day. An admin sees every owner's."""
    groupings = [name.strip() for name in by.split(",") if name.strip()]
    entries = await state.queue.usage(groupings, since, who.looking_at(owner))
    return json_reply({"object": "list", "data": entries})


@routes.get("/fleet")
async def fleet(state: State, who: Who) -> Response:
    """Each model's replicas, backlog and speed. With keys, it is for admins."""
    if state.keys and not who.is_admin:
        raise ApiError(403, "only an admin's key can see the fleet", code="admin_required")
    return json_reply({"object": "list", "data": await state.queue.fleet()})


@routes.get("/me", dependencies=[OWN_ORIGIN])
async def me(
    state: State,
    who: Who,
    owner: Annotated[list[str], Query(default_factory=list, max_length=MAX_OWNERS)],
) -> Response:
    """Whose key this is, and the quotas that it may see. `default` holds for owners not listed."""
    limits = owners.in_force(state.live.owners())
    if not who.is_admin:
        limits = {who.name: limits.get(who.name, limits.get(DEFAULT_OWNER, {}))}
    about = {"owner": who.name, "admin": who.is_admin, "keys": bool(state.keys), "limits": limits}
    named = [who.looking_at(name) or name for name in owner]  # only an admin can name others
    used = await holdings.read(state.connection, named or [who.name])
    return json_reply({"object": "caller", **about, "used": used})


@routes.get("/tasks", dependencies=[OWN_ORIGIN])
async def tasks(state: State, who: Who) -> Response:
    """What each name in /v1/models is for: `generate`, `pooling`, or null if that is not known."""
    found = await tasks_of(state.background, state.config.models)
    data = [{"id": name, "task": found.get(model)} for name, model in (await state.names()).items()]
    return json_reply({"object": "list", "data": data})
