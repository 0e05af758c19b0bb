"""Cutting the calls that a program has made into parcels."""

import asyncio
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from batchmill.protocol import Row, StoredResult
from batchmill.store import MAX_SEATS, CallParcel, seats_of
from batchmill.submit.known import Hit
from batchmill.submit.packing import PARCEL_BYTES, PARCEL_ROWS, parcel_rows

# Of one message. Its size before compression fits a proxy's usual limit of 1 MB after it.
MESSAGE_PARCELS, MESSAGE_BYTES = 128, 2 << 20
ANSWER_BYTES = 16 << 20  # that the cache fills in for one message


class PendingCall(Struct, eq=False):
    """A request or a step, from when a program makes it until it has its result."""

    name: str | None  # its model's; a step has none
    row: Row
    result: asyncio.Future[StoredResult]
    hit: Hit | None = None
    value: str | None = None  # of a step that is to be recorded
    replica: str | None = None  # as for a `CallParcel`

    @property
    def size(self) -> int:
        return len(self.row.body) + len(self.value or "")

    @property
    def runs(self) -> bool:
        return self.name is not None and not self.hit


def next_parcels(
    calls: list[PendingCall], index: int, unbegun: int, room: int, most_rows: int, dedupe: bool
) -> tuple[list[tuple[CallParcel, list[PendingCall]]], list[PendingCall]]:
    """One message's parcels, whose rows are numbered from `index`, and the calls that are left.

    At most `room` of them are to run, and a parcel has at most `most_rows` of those.
    """
    calls = sorted(calls, key=_place)
    new_rows = min(parcel_rows(unbegun + len(calls)), most_rows)
    parcels: list[tuple[CallParcel, list[PendingCall]]] = []
    taken = size = answers = 0
    for some in _cut(calls, new_rows, most_rows):
        first = some[0]
        if (room := room - len(some) * first.runs) < 0:
            break
        rows = [call.row for call in some]
        for at, row in enumerate(rows):
            force_setattr(row, "index", index + taken + at)
            if dedupe and at and first.runs and row.body == rows[at - 1].body:
                for twin in (row, rows[at - 1]):
                    force_setattr(twin, "repeated", True)
        slots = [call.hit.slot for call in some if call.hit]
        hits = replace(first.hit.block, slots=slots) if first.hit else None
        values = [call.value for call in some if call.value is not None]
        parcels.append((CallParcel(first.name, rows, hits, values, first.replica), some))
        taken, size = taken + len(some), size + sum([call.size for call in some])
        answers += first.hit.size * len(some) if first.hit else 0
        if len(parcels) == MESSAGE_PARCELS or size >= MESSAGE_BYTES or answers >= ANSWER_BYTES:
            break
    return parcels, calls[taken:]


def _kind(call: PendingCall) -> tuple[int, str, int, str]:
    """What a parcel's calls have in common. Those that need no replica go first."""
    if call.hit:
        return 1, call.hit.block.segment, call.hit.block.block, call.name or ""
    if call.name is None:
        return 0, "", 0, ""
    return 3 if call.replica is None else 2, call.replica or "", 0, call.name


def _place(call: PendingCall) -> tuple[object, ...]:
    """Among rows that start together, those whose prompts start alike are put side by side."""
    return _kind(call), call.row.conversation // (16 * PARCEL_ROWS), call.row.body


def _cut(calls: list[PendingCall], new_rows: int, most_rows: int) -> Iterator[list[PendingCall]]:
    for _, alike in groupby(calls, _kind):
        parcel: list[PendingCall] = []
        size = seats = 0
        for call in alike:
            most = PARCEL_ROWS if not call.runs else new_rows if call.replica is None else most_rows
            its_seats = seats_of(call.row) if call.name else 1
            if parcel and (
                len(parcel) >= most or seats + its_seats > MAX_SEATS or size >= PARCEL_BYTES
            ):
                yield parcel
                parcel, size, seats = [], 0, 0
            parcel.append(call)
            seats += its_seats
            size += call.size + (call.hit.size if call.hit else 0)
        yield parcel
