"""A batch as a reader sees it: its summary, its rows with their results, and all as one file."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from msgspec.structs import asdict

from batchmill.follow import MAX_PAGE_ROWS, PAGE_ROWS, Summary, one_row, page_of_rows, summary_of
from batchmill.outputs import brief_row, whole_row
from batchmill.protocol import RowFilter, WrongState
from batchmill.store import facets
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Visible, Who
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import download_reply, json_reply
from batchmill_router.api.routes.batches import object_of
from batchmill_router.intake import result_files

routes = APIRouter(prefix="/v1/batches", dependencies=[OWN_ORIGIN])


@routes.get("/{id}/summary")
async def summary(batch: Visible, state: State) -> Response:
    """The batch, its rows by facet, and its throughput."""
    summed = Summary({}, True)
    if batch.has_rows:
        counts = await facets.counts(state.connection, batch.id)
        must_read = counts.rows is None and not batch.is_active
        summed = summary_of(batch, counts, await state.recounts.of(batch) if must_read else None)
    about = await object_of(state, batch)
    return json_reply({"object": "batch.summary", "batch": about, **asdict(summed)})


@routes.get("/{id}/rows")
async def list_rows(
    batch: Visible,
    state: State,
    who: Who,
    where: Annotated[list[str], Query(default_factory=list)],
    text: str = "",
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_ROWS)] = PAGE_ROWS,
) -> Response:
    """The rows that have every facet in `where`, and the `text`. A page may be short or empty."""
    id = batch.with_rows().id
    background, wanted = state.background, RowFilter(tuple(where), text)
    turn = partial(background.turns.of, who.name)
    page, following = await background.run(
        page_of_rows(background.connection, id, wanted, after, limit, brief_row, turn)
    )
    return json_reply({"object": "list", "data": page, "after": following})


@routes.get("/{id}/rows/{row}")
async def retrieve_row(batch: Visible, row: str, state: State, who: Who) -> Response:
    id = batch.with_rows().id
    background = state.background

    async def reply() -> Response:
        async with background.turns.of(who.name):
            if found := await one_row(background.connection, id, row, whole_row):
                return json_reply(found)
        raise ApiError(404, f"{id} has no row {row!r}", code="not_found")

    return await background.run(reply())


@routes.get("/{id}/content")
async def download(
    batch: Visible, state: State, format: Literal["jsonl", result_files.Format] = "jsonl"
) -> Response:
    """Every result of a batch that has ended, errors included, in input order."""
    if batch.with_rows().is_active:
        raise WrongState(f"{batch.id} is still running; wait for its end, or cancel it first")
    file, background = result_files.ResultFile(batch, "all"), state.background
    pieces = (
        result_files.content(background, file)
        if format == "jsonl"
        else result_files.as_table(background, file, format)
    )
    return await download_reply(background.iterate(pieces))
