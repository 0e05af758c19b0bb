"""A batch as a reader sees it: its summary, its rows with their results, and all as one file."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec.structs import asdict

from batchmill.follow import (
    MAX_PAGE_ROWS,
    PAGE_ROWS,
    Summary,
    count_by_reading,
    one_row,
    page_of_rows,
    summary_of,
)
from batchmill.outputs import brief_row, whole_row
from batchmill.protocol import RowFilter, WrongState
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Visible, Who
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import download_reply, json_reply
from batchmill_router.api.routes.batches import object_of
from batchmill_router.intake import Format, ResultFile, result_files

routes = APIRouter(prefix="/v1/batches", dependencies=[OWN_ORIGIN])


@routes.get("/{id}/summary")
async def summary(batch: Visible, state: State) -> Response:
    """The batch, its rows by facet, and its throughput."""
    background, summed = state.background, Summary({}, True)
    if batch.has_rows:
        turn = partial(background.turns.of, batch.owner)
        count = partial(count_by_reading, background.connection, batch.id, turn)
        recount = partial(background.shared, batch.owner, (batch.id, batch.finished), count)
        summed = await summary_of(state.connection, batch, recount)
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
    read = partial(one_row, state.background.connection, batch.with_rows().id, row, whole_row)
    if found := await state.background.in_turn(who.name, read):
        return json_reply(found)
    raise ApiError(404, f"{batch.id} has no row {row!r}", code="not_found")


@routes.get("/{id}/content")
async def download(batch: Visible, state: State, format: Format = "jsonl") -> Response:
    """Every result of a batch that has ended, errors included, in input order."""
    if batch.with_rows().is_active:
        raise WrongState(f"{batch.id} is still running; wait for its end, or cancel it first")
    file = ResultFile(batch, "all")
    return await download_reply(result_files.content(state.background, file, format))
