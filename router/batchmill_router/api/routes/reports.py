"""/v1/usage, /v1/fleet and /v1/me, which OpenAI's API lacks."""

from datetime import date

from fastapi import APIRouter, Response

from batchmill.protocol import DEFAULT_OWNER
from batchmill.store import GROUPINGS, owners
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Who
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import json_reply

routes = APIRouter(prefix="/v1")


@routes.get("/usage")
async def usage(
    state: State,
    who: Who,
    by: str = ",".join(GROUPINGS),
    since: date | None = None,
    owner: str | None = None,
) -> Response:
    """Token totals, grouped by any of owner, model and day. An admin sees every owner's."""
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
async def me(state: State, who: Who) -> Response:
    """Whose key this is, and the quotas that it may see. `default` holds for owners not listed."""
    limits = owners.in_force(state.owners.current())
    if not who.is_admin:
        limits = {who.name: limits.get(who.name, limits.get(DEFAULT_OWNER, {}))}
    about = {"owner": who.name, "admin": who.is_admin, "keys": bool(state.keys), "limits": limits}
    return json_reply({"object": "caller", **about})
