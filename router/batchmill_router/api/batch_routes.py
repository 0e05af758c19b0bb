"""/v1/batches as OpenAI has it, with results so far, and retry."""

import asyncio
import base64
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from msgspec import Meta, Raw, Struct

from batchmill.config import seconds_in
from batchmill.follow import ENDED, ResultPage
from batchmill.follow import State as BatchState
from batchmill.inputs import with_schema
from batchmill.protocol import URLS, RowFilter, is_doubtful, output_line
from batchmill.store import (
    ApiBatch,
    BatchRequest,
    Cursor,
    TableOptions,
    batches,
    files,
    fleet,
    tickets,
)
from batchmill.submit import MAX_DEADLINE_SECONDS, checked_overrides
from batchmill_router.api import tables
from batchmill_router.api.bodies import json_body
from batchmill_router.api.dependencies import ApiState, Caller, State, Who
from batchmill_router.api.errors import ApiError, no_batch
from batchmill_router.api.file_routes import ExpiresAfter
from batchmill_router.api.listing import BatchQuery, page_of_batches
from batchmill_router.api.objects import Object, batch_object, list_object
from batchmill_router.api.specification import takes_json

routes = APIRouter(prefix="/v1/batches")


class RowsBody(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A file, and how it becomes rows. OpenAI has only the file; the rest is as for `submit`."""

    input_file_id: str
    model: str | None = None
    overrides: dict[str, Any] | None = None
    schema: dict[str, Any] | None = None
    prompt: str | None = None
    system: str | None = None
    id_column: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    embed: str | None = None
    choices: list[str] | None = None
    confidence: bool = False
    show_schema: bool | None = None
    shorten: str | None = None

    def all_overrides(self) -> dict[str, Any]:
        merged = with_schema(
            self.overrides, self.schema, self.choices, self.confidence, self.show_schema
        )
        return checked_overrides(merged)

    def table_options(self, filename: str) -> TableOptions:
        reading = (self.id_column, self.encoding, self.quoted)
        return TableOptions(filename, self.prompt, self.system, *reading, self.embed, self.shorten)


class CreateBatchBody(RowsBody, frozen=True, kw_only=True):
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_expires_after: ExpiresAfter | None = None
    limit: Annotated[int, Meta(ge=1, lt=1 << 53)] | None = None


class RetryBody(Struct, frozen=True, forbid_unknown_fields=True):
    flags: list[str] = []
    overrides: dict[str, Any] = {}
    confidence_below: float | None = None
    model: str | None = None
    where: list[str] | None = None
    text: str | None = None

    def row_filter(self) -> RowFilter | None:
        if self.where is None and not self.text:
            return None
        if self.flags or self.confidence_below is not None:
            raise ApiError(400, "`where` and `text` cannot go with `flags` or `confidence_below`")
        return RowFilter(tuple(self.where or ()), self.text or "")


@routes.post("", openapi_extra=takes_json(CreateBatchBody))
async def create(
    request: Request,
    state: State,
    who: Who,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
) -> Object:
    asked = await json_body(request, CreateBatchBody)
    if asked.endpoint not in URLS:
        raise ApiError(400, f"`endpoint` must be one of {', '.join(URLS)}", param="endpoint")
    keep = asked.output_expires_after.seconds if asked.output_expires_after else None
    overrides = asked.all_overrides()
    uploads = await files.describe(state.connection, who.name, [asked.input_file_id])
    name = next((file.filename for file in uploads.values()), None)
    retention = state.config.retention
    id = await tickets.create(
        state.connection,
        who.name,
        BatchRequest(
            asked.input_file_id,
            asked.endpoint,
            asked.completion_window,
            asked.metadata,
            keep,
            asked.model,
            overrides or None,
            None if name is None else _table_options(asked, name),
            asked.limit,
            name,
        ),
        key=idempotency_key or None,
        window_seconds=_window_seconds(asked.completion_window),
        keep_seconds=None if keep and retention and keep > seconds_in(retention) else keep,
    )
    created = await retrieve(id, state, who)
    await state.background.run(state.validator.wake())
    return created


def _table_options(asked: CreateBatchBody, filename: str) -> TableOptions | None:
    """None for all of a file of JSON lines, which the API reads itself."""
    options = asked.table_options(filename)
    is_plain = options == TableOptions(filename) and not tables.needs_reader(filename)
    return None if is_plain and not asked.limit else options


def _window_seconds(window: str) -> float:
    with suppress(ValueError):
        if (seconds := seconds_in(window)) <= MAX_DEADLINE_SECONDS:
            return seconds
    raise ApiError(
        400,
        "`completion_window` must be a length of time up to a year, such as 30m, 24h or 7d",
        param="completion_window",
    )


@routes.get("")
async def list_batches(
    api: State,
    who: Who,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    state: BatchState | None = None,
    model: str | None = None,
    search: str = "",
    owner: str | None = None,
) -> Object:
    """The caller's own. An admin can name another `owner`, or `*` for everyone."""
    scope = who.scope if owner == "*" else who.looking_at(owner or who.name)
    query = BatchQuery(scope, state, model, search)
    return list_object(*await page_of_batches(api.connection, query, after, limit))


@routes.get("/{id}")
async def retrieve(id: str, state: State, who: Who) -> Object:
    return batch_object(await find_batch(state, who, id), await fleet.read(state.connection))


@routes.post("/{id}/cancel")
async def cancel(id: str, state: State, who: Who) -> Object:
    await find_batch(state, who, id)
    await batches.cancel(state.connection, id)
    batch = await retrieve(id, state, who)
    if batch["status"] != "cancelled":
        raise ApiError(409, f"{id} cannot be cancelled: its status is {batch['status']}")
    return batch


@routes.post("/{id}/retry", openapi_extra=takes_json(RetryBody))
async def retry(id: str, request: Request, state: State, who: Who) -> Object:
    asked = await json_body(request, RetryBody)
    batch = (await find_batch(state, who, id)).batch
    if batch is None:
        raise ApiError(409, f"{id} has no rows to retry")
    if batch.fields["state"] not in ENDED and "paused" not in batch.fields:
        raise ApiError(409, f"{id} is still running; wait for its end, or cancel it first")
    changes = asked.overrides | ({"model": asked.model} if asked.model else {})
    work = state.background.queue.retry(
        id, asked.flags, changes, asked.confidence_below, only=asked.row_filter()
    )
    # Stopping half way, as when the client hangs up, would leave the batch held.
    await asyncio.shield(state.background.run(work))
    return await retrieve(id, state, who)


@routes.get("/{id}/results")
async def results(
    id: str,
    state: State,
    who: Who,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    confidence_below: Annotated[float | None, Query(gt=0, le=1)] = None,
) -> Response:
    found = await find_batch(state, who, id)
    cursor = _cursor(id, after)
    if not found.batch and found.ticket and found.ticket.state != "validating":
        why = "they were deleted" if found.ticket.final else f"its status is {found.ticket.state}"
        raise ApiError(409, f"{id} has no results: {why}")

    async def reply() -> bytes:
        page = ResultPage(state.background.connection, cursor, limit)
        async with state.background.turns.of(who.name):
            if found.batch:
                await page.fill()
            return _page_object(page, cursor, confidence_below)

    return Response(await state.background.run(reply()), media_type="application/json")


def _page_object(page: ResultPage, cursor: Cursor, below: float | None) -> bytes:
    records = [each for each in page.records if below is None or is_doubtful(each, below)]
    reply = {
        "object": "list",
        "data": [Raw(output_line(record).rstrip()) for record in records],
        "cursor": base64.urlsafe_b64encode(msgspec.msgpack.encode(cursor)).decode().rstrip("="),
        "has_more": page.full and not page.done,
        "done": page.done,
    }
    return msgspec.json.encode(reply)


def _cursor(batch: str, after: str | None) -> Cursor:
    if not after:
        return Cursor(batch)
    with suppress(ValueError, msgspec.DecodeError):
        cursor = msgspec.msgpack.decode(base64.urlsafe_b64decode(f"{after}=="), type=Cursor)
        if cursor.batch == batch:
            return cursor
    raise ApiError(400, "`after` must be a `cursor` from this batch's results", param="after")


async def find_batch(state: ApiState, who: Caller, id: str) -> ApiBatch:
    for found in await tickets.describe(state.connection, who.scope, [id]):
        return found
    raise no_batch(id)
