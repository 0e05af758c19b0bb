"""A batch as a reader sees it: its summary, and its rows with their results."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from msgspec.structs import asdict

from batchmill.follow import (
    MAX_PAGE_ROWS,
    PAGE_ROWS,
    Search,
    Summary,
    count_by_reading,
    count_matches,
    least_sure,
    one_row,
    summary_of,
)
from batchmill.outputs import brief_row, whole_row
from batchmill.protocol import RowFilter
from batchmill_router.api.dependencies import OWN_ORIGIN, State, Visible, Who, takes
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import json_reply
from batchmill_router.api.routes.batches import object_of

routes = APIRouter(prefix="/v1/batches", dependencies=[OWN_ORIGIN, takes("reads")])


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


async def _search(
    batch: Visible,
    state: State,
    who: Who,
    where: Annotated[list[str], Query(default_factory=list)],
    text: str = "",
    confidence_below: float | None = None,
    line: Annotated[int | None, Query(ge=0)] = None,
    file: str | None = None,
) -> Search:
    wanted = RowFilter(tuple(where), text, confidence_below=confidence_below, line=line, file=file)
    turn = partial(state.background.turns.of, who.name)
    return Search(state.background.connection, batch.with_rows().id, wanted, turn)


Filtered = Annotated[Search, Depends(_search)]


@routes.get("/{id}/rows")
async def list_rows(
    search: Filtered,
    state: State,
    order: Literal["confidence"] | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_ROWS)] = PAGE_ROWS,
) -> Response:
    """The rows that meet every filter. A page may be short or empty."""
    read = partial(least_sure, search) if order else search.page
    page, following = await state.background.run(read(after, limit, brief_row))
    return json_reply({"object": "list", "data": page, "after": following})


@routes.get("/{id}/counts")
async def counts(
    batch: Visible, search: Filtered, state: State, after: str | None = None
) -> Response:
    """The rows that meet every filter, by facet. Add the replies up until `after` is null."""
    counted = await state.background.run(count_matches(search, batch, after))
    return json_reply({"object": "batch.counts", **asdict(counted)})


@routes.get("/{id}/rows/{row}")
async def retrieve_row(batch: Visible, row: str, state: State, who: Who) -> Response:
    read = partial(one_row, state.background.connection, batch.with_rows().id, row, whole_row)
    if found := await state.background.in_turn(who.name, read):
        return json_reply(found)
    raise ApiError(404, f"{batch.id} has no row {row!r}", code="not_found")
