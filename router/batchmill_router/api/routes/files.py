"""/v1/files: uploads, and the files that batches' results make."""

from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Struct

from batchmill.protocol import MAX_DEADLINE_SECONDS, BatchNotFound
from batchmill.store import NoSuchFile, StoredFile, batches, files
from batchmill_router.api.dependencies import ApiState, Caller, Owner, State, Who
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.multipart import FIELDS, MAX_OTHER_BYTES, UploadForm
from batchmill_router.api.http.replies import download_reply
from batchmill_router.api.http.specification import takes_form
from batchmill_router.api.objects import Object, file_object, ids_after, list_object
from batchmill_router.intake import Format, ResultFile, result_files

UPLOADED, RESULTS = "batch", "batch_output"  # the purposes

routes = APIRouter(prefix="/v1/files")


class ExpiresAfter(Struct, frozen=True, forbid_unknown_fields=True):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=1, le=MAX_DEADLINE_SECONDS)]


@routes.post("", openapi_extra=takes_form("file", *FIELDS))
async def upload(request: Request, state: State, owner: Owner) -> Object:
    form = UploadForm(request)
    async with files.Upload(state.connection, batches.new_id("file-"), owner) as file:
        declared = int(request.headers.get("content-length", 0))
        check_size(state, file.storage, declared - MAX_OTHER_BYTES)
        async for piece in form.file_bytes():
            check_purpose(form.fields.get("purpose", UPLOADED))  # it usually comes first
            check_size(state, file.storage, file.size + len(piece))
            await file.write(piece)
        check_purpose(form.fields.get("purpose"))
        stored = await file.finish(form.filename or "", _keep_seconds(form.fields))
    return file_object(file.id, stored, UPLOADED)


def check_size(state: ApiState, storage: str | None, size: int) -> None:
    if size > (limit := state.http.max_upload_bytes or files.usual_limit(storage)):
        setting = "`http.max_upload_bytes`" if storage else "`storage` or `http.max_upload_bytes`"
        raise ApiError(
            413,
            f"the file is over the limit of {limit:,} bytes; split it, or set {setting} in the "
            "service's config",
            param="file",
            code="file_too_large",
        )


def check_purpose(purpose: str | None) -> None:
    if purpose != UPLOADED:
        raise ApiError(400, f"`purpose` must be {UPLOADED!r}", param="purpose")


def _keep_seconds(fields: dict[str, str]) -> int | None:
    given = {n: v for n in ("anchor", "seconds") if (v := fields.get(f"expires_after[{n}]"))}
    try:
        return msgspec.convert(given, ExpiresAfter, strict=False).seconds if given else None
    except msgspec.ValidationError as error:
        raise ApiError(400, f"`expires_after`: {error}", param="expires_after") from error


@routes.get("")
async def list_files(
    state: State,
    owner: Owner,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Object:
    connection = state.connection
    uploads: set[str] = set()
    results: dict[str, ResultFile] = {}
    if purpose in (None, UPLOADED):
        uploads = {
            *await batches.ids(connection, "files", owner, after, limit + 1, order == "desc")
        }
    if purpose in (None, RESULTS):
        results = {file.id: file for file in await result_files.owned(connection, owner)}
    ids = ids_after(uploads | results.keys(), after, order == "desc")
    data: list[Object] = []
    while ids and len(data) < limit:  # some may have gone by the time they are looked at
        count = min(batches.PAGE, limit - len(data))
        page, ids = ids[:count], ids[count:]
        stored = await files.describe(connection, owner, page)
        for id in page:
            with suppress(NoSuchFile, BatchNotFound):
                if file := stored.get(id) or results.get(id):
                    data.append(await _object(state, id, file))
    return list_object(data, has_more=bool(ids))


@routes.get("/{id}")
async def retrieve(id: str, state: State, who: Who) -> Object:
    return await _object(state, id, await _find(state, who, id))


@routes.get("/{id}/content")
async def download(id: str, state: State, who: Who, format: Format = "jsonl") -> Response:
    """With `format`, a file of results comes as a table."""
    file = await _find(state, who, id)
    if isinstance(file, ResultFile):  # it has no stated length, which damage could change
        return await download_reply(result_files.content(state.background, file, format))
    if format != "jsonl":
        raise ApiError(400, "only a batch's results can come as a table", param="format")
    return await download_reply(files.content(state.connection, id), file.bytes)


@routes.delete("/{id}")
async def delete(id: str, state: State, who: Who) -> Object:
    file = await _find(state, who, id)
    if isinstance(file, ResultFile):
        await result_files.delete(state.connection, file)
    else:
        await files.delete(state.connection, id)
    return {"id": id, "object": "file", "deleted": True}


async def _find(state: ApiState, who: Caller, id: str) -> StoredFile | ResultFile:
    stored = await files.describe(state.connection, who.name, [id])
    if file := stored.get(id) or await result_files.find(state.connection, who.scope, id):
        return file
    raise NoSuchFile(id)


async def _object(state: ApiState, id: str, file: StoredFile | ResultFile) -> Object:
    if isinstance(file, ResultFile):
        return file_object(id, await result_files.describe(state.background, file), RESULTS)
    return file_object(id, file, UPLOADED)
