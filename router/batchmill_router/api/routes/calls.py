"""The open batches of programs. The client has checked its calls, but is not trusted."""

from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import astuple, replace

from batchmill.protocol import MAX_ROW_CHARACTERS
from batchmill.store import CallParcel, Calls, Damaged, Heard, StagedState, decompress
from batchmill.transport import RedisTransport, wire
from batchmill_router.api.dependencies import State, Who, takes
from batchmill_router.api.http.bodies import raw_body
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import json_reply
from batchmill_router.api.routes.staging import MAX_PART_BYTES, checked_rows, find_own, options_in

# Of one message's steps. Written as JSON, a value can take six times as much.
MAX_VALUE_CHARACTERS = MAX_ROW_CHARACTERS

routes = APIRouter(prefix=f"/v1/{wire.QUEUE}", include_in_schema=False)

_decode = msgspec.msgpack.Decoder(wire.SentCalls).decode


@routes.post("/open-batches")
async def open_batch(request: Request, state: State, who: Who) -> Response:
    options = await options_in(request, who)
    if options.kind != "listed" or options.key is not None:
        raise ApiError(400, "an open batch is listed, and has no key")
    id, _ = await state.queue.open_batch(options)
    return json_reply(id)


@routes.post("/open-batches/{id}/calls", dependencies=[takes("parts")])
async def exchange(id: str, request: Request, state: State, who: Who) -> Response:
    found = await find_own(state.connection, who, id)
    packed = await raw_body(request, MAX_PART_BYTES)
    work = partial(_exchange, state.background.queue, id, found, packed)
    heard = await state.background.in_turn(who.name, work)
    return Response(msgspec.msgpack.encode(heard), media_type=wire.MSGPACK)


async def _exchange(queue: RedisTransport, id: str, found: StagedState, packed: bytes) -> Heard:
    try:
        sent = _decode(decompress(packed, MAX_PART_BYTES))
    except (Damaged, ValueError) as error:
        raise ApiError(400, f"these are not a program's calls: {error}") from None
    if not found.program:
        raise ApiError(400, f"{id} is not a program's batch")
    if sum([len(value) for each in sent.parcels for value in each.values]) > MAX_VALUE_CHARACTERS:
        raise ApiError(400, f"the steps' values have over {MAX_VALUE_CHARACTERS:,} characters")
    calls = replace(Calls(*astuple(sent)), parcels=[*map(_checked, sent.parcels)])
    return await queue.calls_to(id, found)(calls)


def _checked(parcel: wire.SentCallParcel) -> CallParcel:
    rows, is_new_step = parcel.rows, parcel.name is None and not parcel.hits
    if parcel.name == "" or len(parcel.values) != len(rows) * is_new_step:
        raise ApiError(400, "a parcel has a model, or else each step's value or place in the cache")
    if any(row.index != index for index, row in enumerate(rows, start=rows[0].index)):
        raise ApiError(400, "a parcel's rows are numbered without gaps")
    checked = checked_rows(rows, has_requests=True)
    return replace(CallParcel(*astuple(parcel)), rows=checked)
