"""A batch's rows with their results, filtered and a page at a time, in the order that they run."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec import Struct

from batchmill.protocol import InvalidInput, Row, RowFilter, StoredResult
from batchmill.store import (
    PARCELS_PER_READ,
    Connection,
    StoredParcel,
    batches,
    facets,
    read_parcel,
    read_parcels,
)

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


class Found(Struct, frozen=True):
    parcel: StoredParcel
    slot: int
    row: Row
    result: StoredResult | None  # while a row runs again, the one that is to be replaced

    @property
    def id(self) -> str:
        return f"{self.parcel.number}-{self.slot}"


class Search(Struct, frozen=True):
    """Each call of it works for about a second, in turns, and says where to go on, if anywhere."""

    connection: Connection
    batch: str
    wanted: RowFilter
    turn: Turn

    async def scan(
        self, after: str | None, take: Callable[[Found], object], also: Sequence[str] = ()
    ) -> str | None:
        """Offer each row to `take` until that returns True. `also` are facets to find it by."""
        start = place_of(after) if after else (0, -1)
        first: int | None = start[0] + (start[1] >= _PAST_ALL)
        count, give_up = 2, time.monotonic() + SEARCH_SECONDS  # most pages need no more parcels
        source, where = (self.connection, self.batch), (*self.wanted.indexed, *also)
        while first is not None:
            async with self.turn():
                numbers, first = await facets.parcels_with(*source, where, first, count)
                async for parcel in read_parcels(*source, numbers):
                    for slot, (row, record) in enumerate(parcel.rows):
                        shown = record or row.earlier
                        is_due = (parcel.number, slot) > start and self.wanted.matches(row, shown)
                        if is_due and take(Found(parcel, slot, row, shown)):
                            return None
            if first is not None and time.monotonic() > give_up:
                return f"{first - 1}-{_PAST_ALL}"
            count = min(count * 2, PARCELS_PER_READ)
        return None

    async def page(self, after: str | None, limit: int, form: Form) -> tuple[list[Any], str | None]:
        page: list[Any] = []
        last, has_more = after, False

        def take(found: Found) -> bool:
            nonlocal last, has_more
            if not (has_more := len(page) == limit):
                page.append(form(last := found.id, found.row, found.result))
            return has_more

        following = await self.scan(after, take)
        return page, last if has_more else following
