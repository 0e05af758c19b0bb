"""A batch's rows with their results, filtered and a page at a time, in the order that they run."""

import re
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from batchmill.protocol import InvalidInput, Row, RowFilter, StoredResult
from batchmill.store import PARCELS_PER_READ, Connection, batches, facets, read_parcel, read_parcels

PAGE_ROWS, MAX_PAGE_ROWS = 50, 200
SEARCH_SECONDS = 1.0  # a page that takes longer to fill ends early, and says where to go on

Form = Callable[[str, Row, StoredResult | None], Any]  # takes the row's id first
Turn = Callable[[], AbstractAsyncContextManager[None]]
_PAST_ALL = 1 << 20  # a slot


def place_of(id: str) -> tuple[int, int]:
    """A row's id is its parcel and its slot."""
    if not (found := re.fullmatch(r"([0-9]{1,12})-([0-9]{1,8})", id)):
        raise InvalidInput(f"{id[:40]!r} is not the id of a row")
    return int(found[1]), int(found[2])


async def one_row(connection: Connection, batch: str, id: str, form: Form) -> Any:
    """None if there is no such row."""
    number, slot = place_of(id)
    if number >= (await batches.describe_rows(connection, batch)).parcels:
        return None
    for row, record in (await read_parcel(connection, batch, number)).rows[slot : slot + 1]:
        return form(id, row, record or row.earlier)
    return None


async def page_of_rows(
    connection: Connection,
    batch: str,
    wanted: RowFilter,
    after: str | None,
    limit: int,
    form: Form,
    turn: Turn,
) -> tuple[list[Any], str | None]:
    """Also the next page's `after`, unless this is the last."""
    start = place_of(after) if after else (0, -1)
    page: list[Any] = []
    last, give_up = after, time.monotonic() + SEARCH_SECONDS
    async with aclosing(_candidates(connection, batch, wanted, start)) as steps:
        async for numbers, following in steps:
            async with turn():
                async for parcel in read_parcels(connection, batch, numbers):
                    for slot, (row, record) in enumerate(parcel.rows):
                        # While a row runs again, it has the result that is to be replaced.
                        shown = record or row.earlier
                        if (parcel.number, slot) > start and wanted.matches(row, shown):
                            if len(page) == limit:
                                return page, last
                            page.append(form(last := f"{parcel.number}-{slot}", row, shown))
            if following is not None and time.monotonic() > give_up:
                return page, f"{following - 1}-{_PAST_ALL}"
    return page, None


async def _candidates(
    connection: Connection, batch: str, wanted: RowFilter, start: tuple[int, int]
) -> AsyncGenerator[tuple[list[int], int | None], None]:
    first: int | None = start[0] + (start[1] >= _PAST_ALL)
    count = 2  # most pages need no more
    while first is not None:
        numbers, first = await facets.parcels_with(connection, batch, wanted.where, first, count)
        yield numbers, first
        count = min(count * 2, PARCELS_PER_READ)
