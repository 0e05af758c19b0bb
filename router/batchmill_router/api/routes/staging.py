"""The batches that the client stages. It has checked its rows, but is not trusted."""

import secrets

import msgspec
from fastapi import APIRouter, Request, Response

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
    decompress,
    describe_staged,
    seats_of,
)
from batchmill.transport import wire
from batchmill_router.api.dependencies import Caller, State, Who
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
    found = await state.queue.stage(await _options(request, who)).open()
    return json_reply(msgspec.structs.replace(found, names=state.config.names | found.names))


@routes.post("/staged")
async def start(request: Request, state: State, who: Who) -> Response:
    staged = StagedBatch(state.connection, await _options(request, who), idle_seconds=IDLE_SECONDS)
    await staged.start()
    return json_reply(staged.id)


@routes.post("/staged/{id}/parts")
async def add_part(id: str, request: Request, state: State, who: Who) -> Response:
    background = state.background

    async def store(packed: bytes) -> tuple[str, str] | None:
        async with background.turns.of(who.name):
            found = await _find(background.connection, who, id)
            if found.options is None:  # the reply to its last part was lost
                return id, found.digest
            return await _store(
                StagedBatch(background.connection, found.options, found.storage, IDLE_SECONDS, id),
                found,
                packed,
            )

    await _find(state.connection, who, id)
    async with state.uploading[who.name]:
        return json_reply(await background.run(store(await raw_body(request, MAX_PART_BYTES))))


@routes.delete("/staged/{id}")
async def discard(id: str, state: State, who: Who) -> Response:
    await _find(state.connection, who, id)
    await batches.delete(state.connection, id, only="staged")
    return json_reply(None)


async def _options(request: Request, who: Caller) -> QueueOptions:
    asked = await json_body(request, QueueOptions)
    if asked.kind not in ("listed", "single"):
        raise ApiError(400, "a direct answer has a route of its own")
    return msgspec.structs.replace(asked, owner=who.acting_for(asked.owner))


async def _find(connection: Connection, who: Caller, id: str) -> StagedState:
    if (found := await describe_staged(connection, id)) and who.sees(found.owner):
        return found
    raise no_batch(id)


async def _store(staged: StagedBatch, found: StagedState, packed: bytes) -> tuple[str, str] | None:
    assert found.options
    try:
        part = _decode_part(decompress(packed, MAX_PART_BYTES))
    except (Damaged, ValueError) as error:
        raise ApiError(400, f"this is not a part of a batch: {error}") from None
    if part.first > found.parcels:  # Redis has lost what came before
        raise no_batch(staged.id)
    new = part.parcels[found.parcels - part.first :]
    rows = found.rows + sum(len(parcel.rows) for parcel in new)
    if found.options.kind == "single" and (rows > 1 or part.ids):
        raise ApiError(400, "a single job has one row")
    try:
        for number, parcel in enumerate(new, start=found.parcels):
            await staged.put_parcel(number, parcel.name, *_checked(parcel))
        for ids in (each for each in part.ids if each.group >= found.id_groups):
            named = [[Row(*id[:3], b"", file=id[3]) for id in each] for each in ids.parcels]
            staged.put_ids(ids.group, named)
        await staged.stage(leaving=0)
    finally:
        await staged.settle()
    if part.digest is None:
        return None
    return await staged.publish_parcels(part.first + len(part.parcels), part.digest, part.labels)


def _checked(parcel: wire.SentParcel) -> tuple[list[Row], list[StoredResult]]:
    """Replicas judge each request again. This is for what must hold before they can."""
    if len(parcel.errors) != (0 if parcel.name else len(parcel.rows)):
        raise ApiError(400, "a parcel has either a model, or an error for each row")
    rows = []
    for index, line, id, body, metadata, file, repeated, exact, kind in map(
        msgspec.structs.astuple, parcel.rows
    ):
        try:
            if metadata != b"null":
                check_json(metadata.decode())
                msgspec.json.decode(metadata)
                metadata = metadata.translate(None, b"\r\n")
            if exact:
                check_json(exact.decode())
                msgspec.json.decode(exact, type=dict[str, object])
            if parcel.name:
                check_json(body.decode())
                body = msgspec.json.encode(msgspec.json.decode(body))  # as seats are counted from
            rows.append(
                Row(
                    index,
                    line,
                    id,
                    body,
                    metadata,
                    file=file,
                    repeated=repeated,
                    exact=exact,
                    kind=kind,
                )
            )
            seats_of(rows[-1])
        except (Refusal, ValueError) as error:
            raise ApiError(400, f"line {line}: {error}") from None
    return rows, list(map(_refused, rows, parcel.errors))


def _refused(row: Row, sent: RowError) -> StoredResult:
    status = min(max(sent.status_code or 400, 400), 499)
    param = sent.param and excerpt(sent.param, 1000)
    error = RowError(excerpt(sent.code), excerpt(sent.message, 8000), param, status)
    place = (row.index, row.line, row.custom_id, row.metadata)
    return StoredResult(
        secrets.token_hex(12), *place, 0, error=error, file=row.file, exact=row.exact
    )
