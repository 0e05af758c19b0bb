"""/v1/caches, and what the client reads of a cache to find the rows that it knows."""

from contextlib import nullcontext

import msgspec
from fastapi import APIRouter, Request, Response

from batchmill.protocol import DEFAULT_OWNER
from batchmill.store import INDEX, StoredCache, fleet
from batchmill.transport import wire
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Who, takes
from batchmill_router.api.http.replies import LongReply, json_reply, line_from
from batchmill_router.api.objects import Object
from batchmill_router.api.routes.actions import for_a_while

routes = APIRouter(prefix="/v1")


@routes.get("/caches", dependencies=[takes("reads")])
async def list_caches(state: State, who: Who, owner: str | None = None) -> Response:
    """The caller's caches of answers, newest first. An admin sees every owner's."""
    return json_reply({"object": "list", "data": await state.queue.caches(who.looking_at(owner))})


@routes.delete("/caches", dependencies=[OWN_ORIGIN])
async def delete(state: State, who: Who, name: str, owner: str = DEFAULT_OWNER) -> Object:
    """Remove a cache. Batches keep their results."""
    deleting = state.background.queue.delete_cache(who.acting_for(owner), name)
    await for_a_while(state, deleting, nullcontext())
    return {"name": name, "object": "cache", "deleted": True}


@routes.get(f"/{wire.QUEUE}/segments", dependencies=[takes("jobs")], include_in_schema=False)
async def segments(request: Request, state: State, who: Who, owner: str, name: str) -> Response:
    cache = StoredCache(state.background.connection, who.acting_for(owner), name)
    return LongReply(request, line_from(state.background.run(cache.segments())))


@routes.get(
    f"/{wire.QUEUE}/segments/{{segment}}/{INDEX}",
    dependencies=[takes("downloads")],
    include_in_schema=False,
)
async def index(segment: str, state: State, who: Who, owner: str, name: str) -> Response:
    packed = await StoredCache(state.connection, who.acting_for(owner), name).read(segment, INDEX)
    return Response(msgspec.msgpack.encode(packed), media_type=wire.MSGPACK)


@routes.get(f"/{wire.QUEUE}/identity", dependencies=[takes("jobs")], include_in_schema=False)
async def identity(request: Request, state: State, model: str) -> Response:
    fleet.check_model(model, await state.names())
    asking = state.background.queue.identity(model)
    return LongReply(request, line_from(state.background.run(asking)))
