"""What only the client asks about batches. `transport/over_http.py` is the caller."""

from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Path, Request, Response
from msgspec import Meta

from batchmill.follow import BatchFilter, status_of
from batchmill.follow import State as StateName
from batchmill.store import FetchedParcel, Place, batches, fetch_parcels, fleet
from batchmill.transport import wire
from batchmill_router.api.dependencies import State, Visible, Who, takes
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.replies import LongReply, json_reply, line_from, line_of

PARCELS_AT_ONCE = 4
REPLY_BYTES = 8 << 20  # a reply ends with the parcels that take it past this

routes = APIRouter(prefix=f"/v1/{wire.QUEUE}", include_in_schema=False)


@routes.get("/batches", dependencies=[takes("downloads")])
async def list_batches(
    request: Request,
    api: State,
    who: Who,
    owner: str | None = None,
    model: str | None = None,
    state: StateName | None = None,
    key: str | None = None,
    search: str | None = None,
) -> Response:
    wanted = BatchFilter(who.looking_at(owner), model, state, key, search)

    return LongReply(request, (line_of(status) async for status in api.queue.statuses(wanted)))


@routes.post("/running")
async def running(request: Request, state: State, who: Who) -> Response:
    kind: Any = Annotated[list[str], Meta(max_length=wire.MAX_IDS)]
    found = batches.described(state.connection, await json_body(request, kind))
    return json_reply([b.id async for b in found if b.is_active and who.sees(b.owner)])


@routes.get("/batches/{id}")
async def status(batch: Visible, state: State) -> Response:
    return json_reply(status_of(batch, await fleet.read(state.connection)))


@routes.get("/batches/{id}/labels", dependencies=[takes("reads")])
async def labels(batch: Visible, state: State) -> Response:
    return json_reply(await state.queue.labels(batch.id))


@routes.post("/batches/{id}/verify", dependencies=[takes("jobs")])
async def verify(batch: Visible, request: Request, state: State) -> Response:
    verifying = state.background.queue.verify(batch.id)
    return LongReply(request, line_from(state.background.run(verifying)))


@routes.post("/batches/{id}/advance")
async def advance(batch: Visible, request: Request, state: State) -> Response:
    return json_reply(await state.queue.parcels(batch.id).advance(await json_body(request, Place)))


@routes.post("/batches/{id}/parcels", dependencies=[takes("downloads")])
async def fetch(batch: Visible, request: Request, state: State) -> Response:
    wanted = await json_body(request, wire.ParcelsWanted)
    found, size = list[FetchedParcel](), 0
    fetches = fetch_parcels(
        state.connection,
        batch.id,
        wanted.numbers,
        wanted.with_rows,
        wanted.seen,
        at_once=PARCELS_AT_ONCE,
    )
    async with aclosing(fetches):
        async for fetched in fetches:
            found += [each.to_send() for each in fetched]
            if (size := size + sum(each.size for each in fetched)) >= REPLY_BYTES:
                break
    return Response(msgspec.msgpack.encode(found), media_type=wire.MSGPACK)


@routes.get("/batches/{id}/parcels/{number}", dependencies=[takes("reads")])
async def salvage(
    batch: Visible, number: Annotated[int, Path(ge=0, lt=1 << 40)], state: State
) -> Response:
    parcel = await state.background.run(state.background.queue.parcels(batch.id).salvage(number))
    return Response(msgspec.msgpack.encode(parcel), media_type=wire.MSGPACK)
