"""/v1/queue/drafts: the client's uploads. It has checked its rows, but is not trusted."""

import secrets

import msgspec
from fastapi import APIRouter, Request, Response

from batchmill.protocol import (
    MAX_ROW_CHARACTERS,
    Record,
    Refusal,
    Row,
    RowError,
    check_json,
    excerpt,
)
from batchmill.store import (
    BatchOptions,
    Connection,
    Damaged,
    Draft,
    DraftState,
    batches,
    decompress,
    describe_draft,
    seats_of,
)
from batchmill.submit import check_options
from batchmill.transport import SINGLE_JOB_SECONDS, wire
from batchmill_router.api.bodies import json_body, raw_body
from batchmill_router.api.dependencies import Caller, State, Who
from batchmill_router.api.errors import ApiError, no_batch
from batchmill_router.api.replies import json_reply

MAX_PART_BYTES = 5 * MAX_ROW_CHARACTERS  # a full parcel, and then the largest row
IDLE_SECONDS = (
    1800  # until then, the draft of a client that died counts as its owner's stored bytes
)

routes = APIRouter(prefix="/v1/queue", include_in_schema=False)

_decode_part = msgspec.msgpack.Decoder(wire.DraftPart).decode


@routes.post("/openings")
async def opening(request: Request, state: State, who: Who) -> Response:
    found = await state.queue.draft(await _options(request, who)).open()
    return json_reply(msgspec.structs.replace(found, names=state.config.names | found.names))


@routes.post("/drafts")
async def start(request: Request, state: State, who: Who) -> Response:
    draft = Draft(state.connection, await _options(request, who), idle_seconds=IDLE_SECONDS)
    await draft.start()
    return json_reply(draft.id)


@routes.post("/drafts/{id}/parts")
async def add_part(id: str, request: Request, state: State, who: Who) -> Response:
    background = state.background

    async def store(packed: bytes) -> tuple[str, str] | None:
        async with background.turns.of(who.name):
            found = await _find(background.connection, who, id)
            if found.options is None:  # the reply to its last part was lost
                return id, found.digest
            return await _store(
                Draft(background.connection, found.options, found.storage, IDLE_SECONDS),
                found,
                packed,
            )

    await _find(state.connection, who, id)
    async with state.uploading[who.name]:
        return json_reply(await background.run(store(await raw_body(request, MAX_PART_BYTES))))


@routes.delete("/drafts/{id}")
async def discard(id: str, state: State, who: Who) -> Response:
    await _find(state.connection, who, id)
    await batches.delete(state.connection, id, only="draft")
    return json_reply(None)


async def _options(request: Request, who: Caller) -> BatchOptions:
    asked = await json_body(request, wire.DraftOptions)
    keep = SINGLE_JOB_SECONDS if asked.single else None
    owner = who.acting_for(asked.owner)
    options = BatchOptions(owner, asked.priority, asked.key, asked.deadline, keep, asked.labels)
    check_options(options)
    return options


async def _find(connection: Connection, who: Caller, id: str) -> DraftState:
    if (found := await describe_draft(connection, id)) and who.sees(found.owner):
        return found
    raise no_batch(id)


async def _store(draft: Draft, found: DraftState, packed: bytes) -> tuple[str, str] | None:
    assert found.options
    try:
        part = _decode_part(decompress(packed, MAX_PART_BYTES))
    except (Damaged, ValueError) as error:
        raise ApiError(400, f"this is not a part of a batch: {error}") from None
    if part.first > found.parcels:  # Redis has lost what came before
        raise no_batch(draft.id)
    new = part.parcels[found.parcels - part.first :]
    rows = found.rows + sum(len(parcel.rows) for parcel in new)
    if found.options.keep_seconds is not None and (rows > 1 or part.ids):
        raise ApiError(400, "a single job has one row")
    try:
        for number, parcel in enumerate(new, start=found.parcels):
            await draft.put_parcel(number, parcel.name, *_checked(parcel))
        for ids in (each for each in part.ids if each.group >= found.id_groups):
            named = [[Row(*id[:3], b"", file=id[3]) for id in each] for each in ids.parcels]
            draft.put_ids(ids.group, named)
        await draft.stage(leaving=0)
    finally:
        await draft.settle()
    if part.digest is None:
        return None
    return await draft.publish_parcels(part.first + len(part.parcels), part.digest, part.labels)


def _checked(parcel: wire.SentParcel) -> tuple[list[Row], list[Record]]:
    """Replicas judge each request again. This is for what must hold before they can."""
    if len(parcel.errors) != (0 if parcel.name else len(parcel.rows)):
        raise ApiError(400, "a parcel has either a model, or an error for each row")
    rows = []
    for index, line, id, body, metadata, file, repeated, exact in map(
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
                Row(index, line, id, body, metadata, file=file, repeated=repeated, exact=exact)
            )
            seats_of(rows[-1])
        except (Refusal, ValueError) as error:
            raise ApiError(400, f"line {line}: {error}") from None
    return rows, list(map(_refused, rows, parcel.errors))


def _refused(row: Row, sent: RowError) -> Record:
    status = min(max(sent.status_code or 400, 400), 499)
    param = sent.param and excerpt(sent.param, 1000)
    error = RowError(excerpt(sent.code), excerpt(sent.message, 8000), param, status)
    place = (row.index, row.line, row.custom_id, row.metadata)
    return Record(secrets.token_hex(12), *place, 0, error=error, file=row.file, exact=row.exact)
