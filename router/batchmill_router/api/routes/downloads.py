"""The content of a file, and all of a batch's results as one."""

from pathlib import PurePath
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response

from batchmill.follow import NO_FLEET, check_measured, status_of
from batchmill.protocol import RowFilter, WrongState
from batchmill.store import BatchState, files
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Visible, Who, takes
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import DOWNLOAD, LongReply
from batchmill_router.api.routes.files import find_file
from batchmill_router.intake import Format, ResultFile, result_files

routes = APIRouter(prefix="/v1", dependencies=[takes("downloads")])


@routes.get("/files/{id}/content")
async def download_file(
    id: str, request: Request, state: State, who: Who, format: Format = "jsonl"
) -> Response:
    """With `format`, a file of results comes as a table."""
    file = await find_file(state, who, id)
    if isinstance(file, ResultFile):  # it has no stated length, which damage could change
        return LongReply(request, result_files.content(state.background, file, format), DOWNLOAD)
    if format != "jsonl":
        raise ApiError(400, "only a batch's results can come as a table", param="format")
    reply = LongReply(request, files.content(state.connection, id), DOWNLOAD)
    reply.headers["content-length"] = str(file.bytes)
    return reply


@routes.get("/batches/{id}/content", dependencies=[OWN_ORIGIN])
async def download_results(
    batch: Visible,
    request: Request,
    state: State,
    where: Annotated[list[str], Query(default_factory=list)],
    text: str | None = None,
    confidence_below: float | None = None,
    format: Format = "jsonl",
    raw: bool = False,
) -> Response:
    """The results of a batch that has ended, errors included, in input order."""
    if batch.with_rows().is_active:
        raise WrongState(f"{batch.id} is still running; wait for its end, or cancel it first")
    wanted = RowFilter.of(where or None, text, confidence_below)
    check_measured(status_of(batch, NO_FLEET), wanted)
    pieces = result_files.content(state.background, ResultFile(batch, "all"), format, wanted, raw)
    reply, name = LongReply(request, pieces, DOWNLOAD), quote(f"{_stem(batch)}.{format}", safe="")
    reply.headers["content-disposition"] = f"attachment; filename*=UTF-8''{name}"
    return reply


def _stem(batch: BatchState) -> str:
    name = batch.from_file and batch.from_file.request.name
    return f"{PurePath(name).stem[:100]}-results" if name else batch.id
