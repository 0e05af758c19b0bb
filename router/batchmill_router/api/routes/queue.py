"""What only the client asks about batches. `transport/over_http.py` is the caller."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Path, Request, Response
from msgspec import Meta

from batchmill.follow import BatchFilter
from batchmill.follow import State as StateName
from batchmill.store import FetchedParcel, Place, batches
from batchmill.transport import wire
from batchmill_router.api.dependencies import ApiState, State, Visible, Who
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.replies import LongReply, json_reply, line_of

PARCELS_AT_ONCE = 4
REPLY_BYTES = 8 << 20  # a reply ends with the parcels that take it past this
STATUSES_AT_ONCE = 100

routes = APIRouter(prefix=f"/v1/{wire.QUEUE}", include_in_schema=False)


async def _id_of(batch: Visible) -> str:
    return batch.id


Id = Annotated[str, Depends(_id_of)]


@routes.get("/batches")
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

    async def lines() -> AsyncGenerator[bytes, None]:
        some = []
        async for status in api.queue.statuses(wanted):
            some.append(line_of(status))
            if len(some) == STATUSES_AT_ONCE:
                yield b"".join(some)
                some.clear()
        yield b"".join(some)

    return LongReply(request, lines())


@routes.post("/running")
async def running(request: Request, state: State, who: Who) -> Response:
    kind: Any = Annotated[list[str], Meta(max_length=wire.MAX_IDS)]
    found = await batches.describe(state.connection, await json_body(request, kind))
    return json_reply([b.id for b in found if b.is_active and who.sees(b.owner)])


@routes.get("/batches/{id}")
async def status(batch: Id, state: State) -> Response:
    return json_reply(await state.queue.status(batch))


@routes.get("/batches/{id}/labels")
async def labels(batch: Visible) -> Response:
    return json_reply(batch.labels)


@routes.post("/batches/{id}/verify")
async def verify(batch: Id, request: Request, state: State) -> Response:
    async def lines() -> AsyncGenerator[bytes, None]:
        yield line_of(await state.background.run(state.background.queue.verify(batch)))

    return LongReply(request, lines())


@routes.post("/batches/{id}/advance")
async def advance(batch: Id, request: Request, state: State) -> Response:
    return json_reply(await state.queue.parcels(batch).advance(await json_body(request, Place)))


@routes.post("/batches/{id}/parcels")
async def fetch(batch: Id, request: Request, state: State) -> Response:
    fetched = await _fetch(state, batch, await json_body(request, wire.ParcelsWanted))
    return Response(msgspec.msgpack.encode(fetched), media_type=wire.MSGPACK)


@routes.get("/batches/{id}/parcels/{number}")
async def salvage(
    batch: Id, number: Annotated[int, Path(ge=0, lt=1 << 40)], state: State
) -> Response:
    parcel = await state.background.run(state.background.queue.parcels(batch).salvage(number))
    return Response(msgspec.msgpack.encode(parcel), media_type=wire.MSGPACK)


async def _fetch(state: ApiState, batch: str, wanted: wire.ParcelsWanted) -> list[FetchedParcel]:
    source, found, size = state.queue.parcels(batch), list[FetchedParcel](), 0
    while size < REPLY_BYTES and (some := wanted.numbers[len(found) :][:PARCELS_AT_ONCE]):
        async for fetched in source.fetch(some, wanted.with_rows, wanted.seen):
            found += [each.to_send() for each in fetched]
            size += sum(each.size for each in fetched)
    return found
