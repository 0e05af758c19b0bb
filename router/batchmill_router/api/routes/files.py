"""/v1/files: uploads, and the files that batches' results make."""

from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request
from msgspec import Meta, Struct

from batchmill.protocol import MAX_DEADLINE_SECONDS, BatchNotFound
from batchmill.store import NoSuchFile, StoredFile, batches, files
from batchmill_router.api.dependencies import ApiState, Caller, Owner, State, Who, takes
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.multipart import FIELDS, MAX_OTHER_BYTES, UploadForm
from batchmill_router.api.http.specification import takes_form
from batchmill_router.api.objects import Object, file_object, list_object
from batchmill_router.intake import ResultFile, result_files

UPLOADED, RESULTS = "batch", "batch_output"  # the purposes

routes = APIRouter(prefix="/v1/files")


class ExpiresAfter(Struct, frozen=True, forbid_unknown_fields=True):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=1, le=MAX_DEADLINE_SECONDS)]


@routes.post("", dependencies=[takes("uploads")], openapi_extra=takes_form("file", *FIELDS))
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


@routes.get("", dependencies=[takes("jobs")])
async def list_files(
    state: State,
    owner: Owner,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Object:
    connection, newest_first = state.connection, order == "desc"
    found: dict[str, StoredFile | ResultFile] = {}
    if purpose in (None, UPLOADED):
        uploads = await batches.ids(connection, "files", owner, after, limit + 1, newest_first)
        found |= await files.describe(connection, owner, uploads)
    if purpose in (None, RESULTS):
        found |= {file.id: file for file in await result_files.owned(connection, owner)}
    # Ids sort by age, so `after` marks a place even once its file has been deleted.
    later = (id for id in found if not after or (id < after if newest_first else id > after))
    ids, data = sorted(later, reverse=newest_first), []
    for id in ids[:limit]:
        with suppress(NoSuchFile, BatchNotFound):  # it has gone since
            data.append(await _object(state, id, found[id]))
    return list_object(data, has_more=len(ids) > limit)


@routes.get("/{id}")
async def retrieve(id: str, state: State, who: Who) -> Object:
    return await _object(state, id, await find_file(state, who, id))


@routes.delete("/{id}")
async def delete(id: str, state: State, who: Who) -> Object:
    file = await find_file(state, who, id)
    if isinstance(file, ResultFile):
        await result_files.delete(state.connection, file)
    else:
        await files.delete(state.connection, id)
    return {"id": id, "object": "file", "deleted": True}


async def find_file(state: ApiState, who: Caller, id: str) -> StoredFile | ResultFile:
    stored = await files.describe(state.connection, who.name, [id])
    if file := stored.get(id) or await result_files.find(state.connection, who.scope, id):
        return file
    raise NoSuchFile(id)


async def _object(state: ApiState, id: str, file: StoredFile | ResultFile) -> Object:
    if isinstance(file, ResultFile):
        return file_object(id, await result_files.describe(state.background, file), RESULTS)
    return file_object(id, file, UPLOADED)
