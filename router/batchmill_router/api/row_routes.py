"""A batch as a reader sees it: its summary, its rows with their results, and all as one file."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from msgspec.structs import asdict

from batchmill.follow import (
    ENDED,
    MAX_PAGE_ROWS,
    PAGE_ROWS,
    Summary,
    one_row,
    page_of_rows,
    summary_of,
)
from batchmill.outputs import brief_row, whole_row
from batchmill.protocol import RowFilter
from batchmill.store import StoredBatch, facets, fleet
from batchmill_router.api import result_files
from batchmill_router.api.batch_routes import find_batch
from batchmill_router.api.dependencies import OWN_ORIGIN, ApiState, Caller, State, Who
from batchmill_router.api.errors import ApiError
from batchmill_router.api.objects import batch_object
from batchmill_router.api.replies import download_reply, json_reply

routes = APIRouter(prefix="/v1/batches", dependencies=[OWN_ORIGIN])


@routes.get("/{id}/summary")
async def summary(id: str, state: State, who: Who) -> Response:
    """The batch, its rows by facet, and its throughput."""
    found, summed = await find_batch(state, who, id), Summary({}, True)
    if batch := found.batch:
        counts, read = await facets.counts(state.connection, id), None
        if counts.rows is None and batch.fields["state"] in ENDED:
            read = await state.recounts.of(batch)
        summed = summary_of(batch, counts, read)
    about = batch_object(found, await fleet.read(state.connection))
    return json_reply({"object": "batch.summary", "batch": about, **asdict(summed)})


@routes.get("/{id}/rows")
async def list_rows(
    id: str,
    state: State,
    who: Who,
    where: Annotated[list[str], Query(default_factory=list)],
    text: str = "",
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_ROWS)] = PAGE_ROWS,
) -> Response:
    """The rows that have every facet in `where`, and the `text`. A page may be short or empty."""
    await _with_rows(state, who, id)
    background, wanted = state.background, RowFilter(tuple(where), text)
    turn = partial(background.turns.of, who.name)
    page, following = await background.run(
        page_of_rows(background.connection, id, wanted, after, limit, brief_row, turn)
    )
    return json_reply({"object": "list", "data": page, "after": following})


@routes.get("/{id}/rows/{row}")
async def retrieve_row(id: str, row: str, state: State, who: Who) -> Response:
    await _with_rows(state, who, id)
    background = state.background

    async def reply() -> Response:
        async with background.turns.of(who.name):
            if found := await one_row(background.connection, id, row, whole_row):
                return json_reply(found)
        raise ApiError(404, f"{id} has no row {row!r}", code="not_found")

    return await background.run(reply())


@routes.get("/{id}/content")
async def download(
    id: str, state: State, who: Who, format: Literal["jsonl", result_files.Format] = "jsonl"
) -> Response:
    """Every result of a batch that has ended, errors included, in input order."""
    batch = await _with_rows(state, who, id)
    if batch.fields["state"] not in ENDED:
        raise ApiError(409, f"{id} is still running; wait for its end, or cancel it first")
    file, background = result_files.ResultFile(batch, "all"), state.background
    pieces = (
        result_files.content(background, file)
        if format == "jsonl"
        else result_files.as_table(background, file, format)
    )
    return await download_reply(background.iterate(pieces))


async def _with_rows(state: ApiState, who: Caller, id: str) -> StoredBatch:
    found = await find_batch(state, who, id)
    if found.batch:
        return found.batch
    assert found.ticket
    why = "they were deleted" if found.ticket.final else f"its status is {found.ticket.state}"
    raise ApiError(409, f"{id} has no rows: {why}")
