"""/v1/batches as OpenAI has it, with its results so far."""

import base64
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from msgspec import Raw
from msgspec.structs import asdict, replace

from batchmill.config import seconds_in
from batchmill.follow import (
    NO_FLEET,
    BatchFilter,
    ResultPage,
    check_measured,
    find_batches,
    status_of,
)
from batchmill.follow import State as StateName
from batchmill.protocol import (
    MAX_DEADLINE_SECONDS,
    URLS,
    Priority,
    RowFilter,
    RowOptions,
    check_cache_name,
    output_line,
)
from batchmill.store import BatchRequest, BatchState, Cursor, files, fleet, tickets
from batchmill.submit import overrides_of
from batchmill_router.api.dependencies import ApiState, State, Visible, Who, takes
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import json_reply
from batchmill_router.api.http.specification import takes_json
from batchmill_router.api.objects import Object, batch_object, list_object
from batchmill_router.api.routes.files import ExpiresAfter

LIST_BYTES = 8 << 20  # a page ends with the batch that takes it past this
_IN_OVERRIDES = ("schema", "choices", "confidence", "show_schema")  # as they are stored

routes = APIRouter(prefix="/v1/batches")


class RowsBody(RowOptions, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A file, and how it becomes rows. OpenAI has only the file; the rest is as for `submit`."""

    input_file_id: str
    schema: dict[str, Any] | None = None  # never a path


class CreateBatchBody(RowsBody, frozen=True, kw_only=True):
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_expires_after: ExpiresAfter | None = None
    priority: Priority = 0
    cache: str | None = None


@routes.post("", dependencies=[takes("reads")], openapi_extra=takes_json(CreateBatchBody))
async def create(
    request: Request,
    state: State,
    who: Who,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
) -> Object:
    asked = await json_body(request, CreateBatchBody)
    if asked.endpoint not in URLS:
        raise ApiError(400, f"`endpoint` must be one of {', '.join(URLS)}", param="endpoint")
    if asked.cache is not None:
        check_cache_name(asked.cache)
    keep = asked.output_expires_after.seconds if asked.output_expires_after else None
    overrides = overrides_of(replace(asked, model=None)) or None
    uploads = await files.describe(state.connection, who.name, [asked.input_file_id])
    name = next((file.filename for file in uploads.values()), None)
    given = {n: value for n, value in asdict(asked).items() if n not in _IN_OVERRIDES}
    retention = state.live.retention_seconds()
    created = await tickets.create(
        state.connection,
        who.name,
        BatchRequest.among(given | {"overrides": overrides, "keep_seconds": keep, "name": name}),
        key=idempotency_key or None,
        window_seconds=_window_seconds(asked.completion_window),
        keep_seconds=None if keep and retention and keep > retention else keep,
    )
    await state.background.run(state.validator.wake())
    return await object_of(state, created)


def _window_seconds(window: str) -> float:
    with suppress(ValueError):
        if (seconds := seconds_in(window)) <= MAX_DEADLINE_SECONDS:
            return seconds
    raise ApiError(
        400,
        "`completion_window` must be a length of time up to a year, such as 30m, 24h or 7d",
        param="completion_window",
    )


@routes.get("", dependencies=[takes("reads")])
async def list_batches(
    api: State,
    who: Who,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    state: StateName | None = None,
    model: str | None = None,
    search: str | None = None,
    key: str | None = None,
    owner: str | None = None,
) -> Object:
    """The caller's own. An admin can name another `owner`, or `*` for everyone."""
    scope = who.scope if owner == "*" else who.looking_at(owner or who.name)
    wanted, page = BatchFilter(scope, model, state, key, search), list[Object]()
    size = 0
    async for batch, status in find_batches(api.connection, wanted, after, limit + 1):
        if len(page) == limit or size > LIST_BYTES:
            return list_object(page, has_more=True)
        page.append(batch_object(batch, status))
        size += len(msgspec.json.encode(page[-1]))
    return list_object(page, has_more=False)


@routes.get("/{id}")
async def retrieve(batch: Visible, state: State) -> Object:
    return await object_of(state, batch)


@routes.get("/{id}/results", dependencies=[takes("reads")])
async def results(
    batch: Visible,
    state: State,
    who: Who,
    where: Annotated[list[str], Query(default_factory=list)],
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    confidence_below: Annotated[float | None, Query(gt=0, le=1)] = None,
) -> Response:
    cursor, wanted = _cursor(batch.id, after), RowFilter.of(where, None, confidence_below)
    if batch.state != "validating":
        check_measured(status_of(batch.with_rows(), NO_FLEET), wanted)

    async def reply() -> Response:
        page = ResultPage(state.background.connection, cursor, limit)
        if batch.has_rows:
            await page.fill()
        kept = (each for each in page.records if not wanted or wanted.matches(None, each))
        encoded = base64.urlsafe_b64encode(msgspec.msgpack.encode(cursor)).decode().rstrip("=")
        data = [Raw(output_line(each).rstrip()) for each in kept]
        place = {"cursor": encoded, "has_more": page.full and not page.done, "done": page.done}
        return json_reply({"object": "list", "data": data, **place})

    return await state.background.in_turn(who.name, reply)


def _cursor(batch: str, after: str | None) -> Cursor:
    if not after:
        return Cursor(batch)
    with suppress(ValueError, msgspec.DecodeError):
        cursor = msgspec.msgpack.decode(base64.urlsafe_b64decode(f"{after}=="), type=Cursor)
        if cursor.batch == batch:
            return cursor
    raise ApiError(400, "`after` must be a `cursor` from this batch's results", param="after")


async def object_of(state: ApiState, batch: BatchState) -> Object:
    return batch_object(batch, status_of(batch, await fleet.read(state.connection)))
