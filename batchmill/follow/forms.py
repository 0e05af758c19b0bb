"""The form in which a stream gives results: as records, or already rendered for a file."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from batchmill.process_pool import ProcessPool
from batchmill.protocol import Record
from batchmill.store import FetchedParcel, damage


class Rendered(Struct, frozen=True, array_like=True, gc=False):
    index: int
    data: bytes
    lost: bool  # whether it is an error for damage


class Rendering(Struct, frozen=True):
    render: Callable[[Record], bytes]
    pool: ProcessPool


def formed(records: Iterable[Record], render: Callable[[Record], bytes] | None) -> list[Any]:
    if render is None:
        return list(records)
    return [Rendered(r.index, render(r), bool(r.error and damage.is_lost(r))) for r in records]


def unpacked(
    fetched: list[FetchedParcel], render: Callable[[Record], bytes] | None
) -> tuple[list[Any], list[int]]:
    """The results of these parcels, and the numbers of those that are damaged."""
    results, damaged = [], []
    for each in fetched:
        if parcel := each.unpacked():
            results += formed(parcel.records, render)
        else:
            damaged.append(each.held.number)
    return results, damaged
