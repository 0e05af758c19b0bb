"""Packing the parcels of a staged batch. It needs no connection, so any process can do it."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import Row, StoredResult
from batchmill.store import counters
from batchmill.store.entries import KnownParcel, entries_from, with_answers
from batchmill.store.packed import pack
from batchmill.store.queue import damage, facets
from batchmill.store.queue.seats import mean_seats

COUNTED = ("listed", "single")  # the kinds of batch that count among their owner's stored bytes

_decode_known = msgspec.msgpack.Decoder(list[KnownParcel]).decode


class PackedStep(Struct, frozen=True):
    """Objects for the storage, by name, and the script that then tells Redis of them."""

    script: str
    objects: dict[str, bytes]
    about: dict[str, Any]

    @property
    def size(self) -> int:
        return sum(map(len, self.objects.values()))


def parcel_step(
    kind: str, number: int, name: str | None, rows: list[Row], records: list[StoredResult]
) -> PackedStep:
    if kind == "streamed":
        rows = [replace(row, streamed=True) for row in rows]
    packed = {f"rows-{number}": pack(rows)}
    about: dict[str, Any] = {"parcel": number, "rows": len(rows)}
    if name is not None:
        about["name"] = name
    if kind in COUNTED:
        about["bytes"] = sum([*map(counters.bytes_in, rows), *map(counters.bytes_of, records)])
    if kind == "listed":
        about["facets"] = facets.at_first(len(rows), records)
    if records:
        packed[f"results-{number}"] = pack(records)
        about["counts"] = counters.count(records)
    elif (seats := mean_seats(rows)) is not None:
        about["seats"] = seats
    return PackedStep("stage", packed, about)


def known_steps(kind: str, first: int, parcels: bytes, block: bytes) -> list[PackedStep]:
    """The `parcels` come as MessagePack, which passes between processes faster than objects do."""
    entries = entries_from(block)
    return [
        parcel_step(kind, number, name, *with_answers(rows, name, hits, entries))
        for number, (name, rows, hits) in enumerate(_decode_known(parcels), start=first)
    ]


def ids_step(group: int, ids: list[list[Row]]) -> PackedStep:
    packed = pack(ids)
    about = {"group": group, "first": group * damage.PARCELS_PER_IDS, "bytes": len(packed)}
    return PackedStep("stage_ids", {f"ids-{group}": packed}, about)
