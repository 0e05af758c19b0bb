"""The form in which a stream gives results: as they are stored, or chosen and rendered."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from batchmill.protocol import Row, RowFilter, StoredResult
from batchmill.store import FetchedParcel, StoredParcel, damage, model_of

Reparse = Callable[[str, Row, StoredResult], StoredResult]  # it takes the row's model's name first


class Rendered(Struct, frozen=True, array_like=True, gc=False):
    index: int
    data: bytes  # empty for a result that is not wanted
    lost: bool  # whether it is an error for damage


class Rendering(Struct, frozen=True):
    render: Callable[[StoredResult], bytes]
    wanted: RowFilter | None = None
    reparse: Reparse | None = None

    @property
    def needs_rows(self) -> bool:
        return bool(self.reparse or (self.wanted and self.wanted.text))


def formed(
    results: Iterable[StoredResult], how: Rendering | None, parcel: StoredParcel | None = None
) -> list[Any]:
    """`parcel` has their rows, if those are needed."""
    if how is None:
        return list(results)
    rows = {row.index: row for row, _ in parcel.rows} if parcel else {}
    found = []
    for result in results:
        row = rows.get(result.index)
        if how.reparse and parcel and parcel.name and row:
            result = how.reparse(model_of(row, parcel.name), row, result)
        data = b"" if how.wanted and not how.wanted.matches(row, result) else how.render(result)
        found.append(Rendered(result.index, data, bool(result.error and damage.is_lost(result))))
    return found


def unpacked(fetched: list[FetchedParcel], how: Rendering | None) -> tuple[list[Any], list[int]]:
    """The results of these parcels, and the numbers of those that are damaged."""
    results, damaged = [], []
    for each in fetched:
        if parcel := each.unpacked():
            results += formed(parcel.records, how)
        else:
            damaged.append(each.held.number)
    return results, damaged
