"""/v1/queue/batches: what the client asks about batches. `transport/over_http.py` is the caller."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Path, Request, Response
from msgspec import Meta

from batchmill.follow import State as BatchState
from batchmill.store import FetchedParcel, Place, batches
from batchmill.transport import BatchFilter, wire
from batchmill_router.api.bodies import json_body
from batchmill_router.api.dependencies import ApiState, State, Who
from batchmill_router.api.errors import no_batch
from batchmill_router.api.replies import LongReply, json_reply, line_of

PARCELS_AT_ONCE = 4
REPLY_BYTES = 8 << 20  # a reply ends with the parcels that take it past this
STATUSES_AT_ONCE = 100

routes = APIRouter(prefix="/v1/queue", include_in_schema=False)


async def _visible(id: str, state: State, who: Who) -> str:
    if not who.sees(
        (await batches.describe_one(state.connection, id, tickets=True)).fields["owner"]
    ):
        raise no_batch(id)
    return id


Id = Annotated[str, Depends(_visible)]


@routes.get("/batches")
async def list_batches(
    request: Request,
    api: State,
    who: Who,
    owner: str | None = None,
    model: str | None = None,
    state: BatchState | None = None,
    key: str | None = None,
) -> Response:
    wanted = BatchFilter(who.looking_at(owner), model, state, key)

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
    found = await batches.describe(state.connection, await json_body(request, kind), tickets=True)
    return json_reply([b.id for b in found if b.is_active and who.sees(b.fields["owner"])])


@routes.get("/batches/{id}")
async def status(batch: Id, state: State) -> Response:
    return json_reply(await state.queue.status(batch))


@routes.get("/batches/{id}/labels")
async def labels(batch: Id, state: State) -> Response:
    return json_reply(await state.queue.labels(batch))


@routes.post("/batches/{id}/cancel")
async def cancel(batch: Id, state: State) -> None:
    await state.queue.cancel(batch)


@routes.post("/batches/{id}/pause")
async def pause(batch: Id, state: State) -> None:
    await state.queue.pause(batch, True)


@routes.post("/batches/{id}/resume")
async def resume(batch: Id, state: State) -> None:
    await state.queue.pause(batch, False)


@routes.post("/batches/{id}/priority")
async def prioritize(batch: Id, request: Request, state: State, who: Who) -> None:
    await state.queue.prioritize(batch, await json_body(request, int), limited=not who.is_admin)


@routes.post("/batches/{id}/retry")
async def retry(batch: Id, request: Request, state: State) -> Response:
    asked = await json_body(request, wire.RetryWanted)
    work = state.background.queue.retry(
        batch, asked.flags, asked.overrides, asked.confidence_below, asked.request
    )
    # Stopping half way, as when the client hangs up, would leave the batch held.
    return _slowly(request, asyncio.shield(state.background.run(work)))


@routes.post("/batches/{id}/verify")
async def verify(batch: Id, request: Request, state: State) -> Response:
    return _slowly(request, state.background.run(state.background.queue.verify(batch)))


@routes.delete("/batches/{id}")
async def delete(batch: Id, request: Request, state: State) -> Response:
    return _slowly(request, state.queue.delete(batch))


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


def _slowly(request: Request, work: Awaitable[object]) -> Response:
    async def lines() -> AsyncGenerator[bytes, None]:
        yield line_of(await work)

    return LongReply(request, lines())
