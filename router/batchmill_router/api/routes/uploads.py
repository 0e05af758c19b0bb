"""/v1/uploads: a file that comes in parts, each of which can be sent again by itself."""

import asyncio
import hashlib
from typing import Annotated

from fastapi import APIRouter, Request
from msgspec import Meta, Struct

from batchmill.store import NoSuchFile, files, parts, storage_in_use
from batchmill_router.api.dependencies import ApiState, Owner, State, takes
from batchmill_router.api.http.bodies import json_body
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.multipart import UploadForm
from batchmill_router.api.http.specification import takes_form, takes_json
from batchmill_router.api.objects import Object, file_object
from batchmill_router.api.routes.files import UPLOADED, ExpiresAfter, check_purpose, check_size

MAX_PART_BYTES = 64 << 20  # as with OpenAI
MAX_PARTS = 10_000

routes = APIRouter(prefix="/v1/uploads")


class CreateUploadBody(Struct, frozen=True, forbid_unknown_fields=True):
    filename: Annotated[str, Meta(max_length=4096)]
    purpose: str
    bytes: Annotated[int, Meta(ge=0)]
    mime_type: str = ""
    expires_after: ExpiresAfter | None = None


class CompleteUploadBody(Struct, frozen=True, forbid_unknown_fields=True):
    part_ids: Annotated[list[str], Meta(max_length=MAX_PARTS)]
    md5: str | None = None


@routes.post("", openapi_extra=takes_json(CreateUploadBody))
async def create_upload(request: Request, state: State, owner: Owner) -> Object:
    asked = await json_body(request, CreateUploadBody)
    check_purpose(asked.purpose)
    check_size(state, await storage_in_use(state.connection), asked.bytes)
    keep = asked.expires_after.seconds if asked.expires_after else None
    declared = files.Declared(asked.filename, asked.bytes, keep)
    return _object(await parts.start(state.connection, owner, declared), "pending")


@routes.post("/{id}/parts", dependencies=[takes("uploads")], openapi_extra=takes_form("data"))
async def add_upload_part(id: str, request: Request, state: State, owner: Owner) -> Object:
    upload = await _pending(state, owner, id)
    # Parts that were sent twice, or cut short, stay until the file goes.
    if (
        upload.received > 2 * upload.declared.bytes + 4 * MAX_PART_BYTES
        or len(upload.parts) >= MAX_PARTS
    ):
        raise ApiError(400, "this upload has had far more than its `bytes`; start another")
    async with parts.PartUpload(state.connection, upload.file, owner) as part:
        async for piece in UploadForm(request, "data", ()).file_bytes():
            if part.size + len(piece) > MAX_PART_BYTES:
                raise ApiError(413, f"a part has at most {MAX_PART_BYTES:,} bytes", param="data")
            await part.write(piece)
        await part.finish()
    return {
        "id": part.part,
        "object": "upload.part",
        "upload_id": id,
        "created_at": upload.now // 1000,
    }


@routes.post(
    "/{id}/complete", dependencies=[takes("jobs")], openapi_extra=takes_json(CompleteUploadBody)
)
async def complete_upload(id: str, request: Request, state: State, owner: Owner) -> Object:
    upload = await _find(state, owner, id)
    asked = await json_body(request, CompleteUploadBody)
    await _check_parts(state, upload, asked)
    order = upload.chunks_of(asked.part_ids)
    if not (stored := await files.finish(state.connection, upload.file, upload.declared, order)):
        raise NoSuchFile(id)
    return _object(upload, "completed") | {"file": file_object(upload.file, stored, UPLOADED)}


@routes.post("/{id}/cancel")
async def cancel_upload(id: str, state: State, owner: Owner) -> Object:
    upload = await _pending(state, owner, id)
    await files.delete(state.connection, upload.file)
    return _object(upload, "cancelled")


async def _check_parts(
    state: ApiState, upload: parts.PartedFile, asked: CompleteUploadBody
) -> None:
    for part in asked.part_ids:
        if part not in upload.parts:
            raise ApiError(400, f"this upload has no part {part!r}", param="part_ids")
    if len(set(asked.part_ids)) < len(asked.part_ids):
        raise ApiError(400, "`part_ids` has a part twice", param="part_ids")
    if (size := sum(upload.parts[part].bytes for part in asked.part_ids)) != upload.declared.bytes:
        problem = f"these parts have {size:,} bytes, and `bytes` is {upload.declared.bytes:,}"
        raise ApiError(400, problem, param="part_ids")
    if asked.md5 is not None:
        digest = hashlib.md5(usedforsecurity=False)
        for name in upload.chunks_of(asked.part_ids):
            await asyncio.to_thread(
                digest.update, await files.chunk(state.connection, upload.file, name)
            )
        if digest.hexdigest() != asked.md5.strip().lower():
            raise ApiError(400, f"these parts have the MD5 {digest.hexdigest()}", param="md5")


async def _find(state: ApiState, owner: str, id: str) -> parts.PartedFile:
    file = f"file-{id.removeprefix('upload_')}"
    if id.startswith("upload_") and (found := await parts.describe(state.connection, owner, file)):
        return found
    raise NoSuchFile(id)


async def _pending(state: ApiState, owner: str, id: str) -> parts.PartedFile:
    if (upload := await _find(state, owner, id)).is_complete:
        raise ApiError(409, f"{id} is complete, and has become {upload.file}")
    return upload


def _object(upload: parts.PartedFile, status: str) -> Object:
    return {
        "id": f"upload_{upload.file.removeprefix('file-')}",
        "object": "upload",
        "filename": upload.declared.filename,
        "bytes": upload.declared.bytes,
        "purpose": UPLOADED,
        "status": status,
        "created_at": upload.opened // 1000,
        "expires_at": upload.now // 1000 + files.IDLE_SECONDS,
    }
