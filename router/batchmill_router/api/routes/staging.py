"""The batches that the client stages. It has checked its rows, but is not trusted."""

import secrets
from collections.abc import Sequence
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from batchmill.protocol import (
    MAX_ROW_CHARACTERS,
    QueueOptions,
    Refusal,
    Row,
    RowError,
    StoredResult,
    check_json,
    excerpt,
)
from batchmill.store import (
    Connection,
    Damaged,
    StagedBatch,
    StagedState,
    batches,
    damage,
    decompress,
    describe_staged,
    mean_seats,
)
from batchmill.transport import RedisTransport, wire
from batchmill_router.api.dependencies import Caller, State, Who, takes
from batchmill_router.api.http.bodies import json_body, raw_body
from batchmill_router.api.http.errors import ApiError, no_batch
from batchmill_router.api.http.replies import json_reply

MAX_PART_BYTES = 5 * MAX_ROW_CHARACTERS  # a full parcel, and then the largest row
# Until then, what a client staged before it died counts as its owner's stored bytes.
IDLE_SECONDS = 1800

routes = APIRouter(prefix=f"/v1/{wire.QUEUE}", include_in_schema=False)

_decode_part = msgspec.msgpack.Decoder(wire.StagedPart).decode


@routes.post("/openings")
async def opening(request: Request, state: State, who: Who) -> Response:
    found = await state.queue.stage(await options_in(request, who)).open()
    return json_reply(replace(found, names=state.config.names | found.names))


@routes.post("/staged")
async def start(request: Request, state: State, who: Who) -> Response:
    staged = StagedBatch(
        state.connection, await options_in(request, who), idle_seconds=IDLE_SECONDS
    )
    await staged.start()
    return json_reply(staged.id)


@routes.post("/staged/{id}/parts", dependencies=[takes("parts")])
async def add_part(id: str, request: Request, state: State, who: Who) -> Response:
    await find_own(state.connection, who, id)
    packed = await raw_body(request, MAX_PART_BYTES)
    store = partial(_store, state.background.queue, who, id, packed)
    return json_reply(await state.background.in_turn(who.name, store))


@routes.delete("/staged/{id}")
async def discard(id: str, state: State, who: Who) -> Response:
    await find_own(state.connection, who, id)
    await batches.delete(state.connection, id, only="staged")
    return json_reply(None)


async def options_in(request: Request, who: Caller) -> QueueOptions:
    asked = await json_body(request, QueueOptions)
    if asked.kind not in ("listed", "single"):
        raise ApiError(400, "a direct answer has a route of its own")
    if asked.kind == "single" and asked.cache:
        raise ApiError(400, "a single job has no cache")
    return replace(asked, owner=who.acting_for(asked.owner))


async def find_own(connection: Connection, who: Caller, id: str) -> StagedState:
    if (found := await describe_staged(connection, id)) and who.sees(found.uploader):
        return found
    raise no_batch(id)


async def _store(queue: RedisTransport, who: Caller, id: str, packed: bytes) -> wire.Published:
    found = await find_own(queue.connection, who, id)
    if not found.options:  # the reply to its last part was lost
        return id, found.digest
    options = msgspec.json.decode(found.options, type=QueueOptions)
    staged = queue.stage(options, storage=found.storage, idle_seconds=IDLE_SECONDS, id=id)
    try:
        part = _decode_part(decompress(packed, MAX_PART_BYTES))
    except (Damaged, ValueError) as error:
        raise ApiError(400, f"this is not a part of a batch: {error}") from None
    if part.first > found.parcels:  # Redis has lost what came before
        raise no_batch(staged.id)
    new = part.parcels[found.parcels - part.first :]
    rows = found.total + sum(len(parcel.rows) for parcel in new)
    if options.kind == "single" and (rows > 1 or part.ids):
        raise ApiError(400, "a single job has one row")
    try:
        for number, parcel in enumerate(new, start=found.parcels):
            checked, refusals = _checked(parcel)
            if parcel.hits and parcel.name and staged.cache:
                await staged.put_known(number, parcel.name, checked, parcel.hits)
            else:
                await staged.put_parcel(number, parcel.name, checked, refusals)
        for group, ids in part.ids.items():
            if group >= found.id_groups:
                await staged.put_ids(group, [[*map(damage.id_of, rows)] for rows in ids])
        await staged.stage(leaving=0)
    finally:
        await staged.settle()
    if part.digest is None:
        return None
    return await staged.publish_parcels(part.first + len(part.parcels), part.digest, part.labels)


def _checked(parcel: wire.SentParcel) -> tuple[list[Row], list[StoredResult]]:
    if len(parcel.errors) != (0 if parcel.name else len(parcel.rows)):
        raise ApiError(400, "a parcel has either a model, or an error for each row")
    if any(row.conversation for row in parcel.rows):
        raise ApiError(400, "a program's calls go to an open batch")
    rows = checked_rows(parcel.rows, has_requests=bool(parcel.name))
    return rows, list(map(_refused, rows, parcel.errors))


def checked_rows(sent: Sequence[Row], has_requests: bool) -> list[Row]:
    """Replicas judge each request again. This is for what must hold before they can."""
    rows: list[Row] = []
    for row in sent:
        try:
            check_json(row.metadata.decode())
            msgspec.json.decode(row.metadata)
            if row.exact:
                check_json(row.exact.decode())
                msgspec.json.decode(row.exact, type=dict[str, object])
            if has_requests:  # seats are counted from its usual spelling
                check_json(row.body.decode())
                row = replace(row, body=msgspec.json.encode(msgspec.json.decode(row.body)))
            metadata = row.metadata.translate(None, b"\r\n")
            rows.append(replace(row, metadata=metadata, changes=b"{}", streamed=False))
            mean_seats(rows[-1:])
        except (Refusal, ValueError) as error:
            raise ApiError(400, f"line {row.line}: {error}") from None
    return rows


def _refused(row: Row, sent: RowError) -> StoredResult:
    status = min(max(sent.status_code or 400, 400), 499)
    param = sent.param and excerpt(sent.param, 1000)
    error = RowError(excerpt(sent.code), excerpt(sent.message, 8000), param, status)
    return row.result(secrets.token_hex(12), error=error)
