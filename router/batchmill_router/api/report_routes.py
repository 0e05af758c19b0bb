"""/v1/usage and /v1/fleet, which OpenAI's API lacks."""

from datetime import date

from fastapi import APIRouter, Response

from batchmill.store import GROUPINGS
from batchmill_router.api.dependencies import State, Who
from batchmill_router.api.errors import ApiError
from batchmill_router.api.replies import json_reply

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
