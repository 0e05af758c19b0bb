"""A batch's rows by their confidence, the lowest first.

The index knows a confidence to a tenth, so one tenth is searched at a time for its lowest rows.
That can take several calls, between which the caller holds what was found, as `after`.
"""

import base64
from bisect import insort
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from batchmill.follow.browsing import MAX_PAGE_ROWS, Form, Found, Search, one_row, place_of
from batchmill.protocol import InvalidInput, StoredResult

UNMEASURED = 2.0  # so rows with no confidence come last, as an eleventh tenth
_LAST_TENTH = 10
_HELD = "~"  # starts an `after` that is no row's id

Number = Annotated[int, Meta(ge=0, lt=1 << 40)]
Rank = tuple[float, Number, Number]  # a row's confidence, parcel and slot


class _Reached(Struct, array_like=True):
    floor: Rank = (-1.0, 0, 0)  # the last row that was given
    tenth: Annotated[int, Meta(ge=0, le=_LAST_TENTH)] = 0
    scanned: str | None = None
    limit: Annotated[int, Meta(ge=1)] = MAX_PAGE_ROWS  # of `lowest`, so it cannot grow midway
    lowest: Annotated[list[Rank], Meta(max_length=MAX_PAGE_ROWS)] = []

    def __str__(self) -> str:
        return _HELD + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")


def confidence_of(record: StoredResult | None) -> float:
    measured = record.completion.confidence if record and record.completion else None
    return UNMEASURED if measured is None else measured


async def least_sure(
    search: Search, after: str | None, limit: int, form: Form
) -> tuple[list[Any], str | None]:
    """A page, which may be short or empty, and the next one's `after` unless it is the last."""
    at = await _progress(search, after)
    limit = at.limit = min(limit, at.limit)

    def take(found: Found) -> None:
        rank = (confidence_of(found.result), found.parcel.number, found.slot)
        if rank > at.floor and _tenth_of(rank[0]) == at.tenth:
            insort(at.lowest, rank)
            del at.lowest[limit:]

    facet = [f"confidence:0.{at.tenth}"] if at.tenth < _LAST_TENTH else []
    at.scanned = await search.scan(at.scanned, take, facet)
    if at.scanned:
        return [], str(at)
    page = await _formed(search, at.lowest[:limit], form)
    if len(at.lowest) >= limit:
        return page, str(_Reached(at.lowest[limit - 1], at.tenth))
    return page, str(_Reached(at.floor, at.tenth + 1)) if facet else None


def _tenth_of(confidence: float) -> int:
    return _LAST_TENTH if confidence == UNMEASURED else min(int(confidence * 10), 9)


async def _progress(search: Search, after: str | None) -> _Reached:
    if not after:
        return _Reached()
    if after.startswith(_HELD):
        try:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(f"{after[1:]}=="), type=_Reached)
        except (ValueError, msgspec.DecodeError):
            raise InvalidInput("`after` must be a row's id, or the last page's `after`") from None
    async with search.turn():
        source = (search.connection, search.batch, after)
        confidence = await one_row(*source, lambda id, row, record: confidence_of(record))
    if confidence is None:
        raise InvalidInput(f"{search.batch} has no row {after!r}")
    return _Reached((confidence, *place_of(after)), _tenth_of(confidence))


async def _formed(search: Search, ranks: list[Rank], form: Form) -> list[Any]:
    page = []
    for _, parcel, slot in ranks:
        async with search.turn():
            page.append(await one_row(search.connection, search.batch, f"{parcel}-{slot}", form))
    return [row for row in page if row]
