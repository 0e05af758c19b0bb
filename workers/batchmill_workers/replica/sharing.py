"""Gives identical rows one answer, where theirs could not differ.

Submitting has put such rows side by side, so they are in one parcel, or in parcels that follow
each other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from hashlib import blake2b
from typing import Any

import msgspec

from batchmill.protocol import Completion, Refusal, Row, shared_copy
from batchmill.store import Lease, Request, fixed_request

REMEMBERED = 256  # answers, for later parcels
REMEMBERED_BYTES = 256 << 10  # of each

Outcome = Completion | Refusal | None
Place = tuple[int, int]  # a parcel, and a slot in it
Twins = dict[int, Row]  # by slot; the first is the one that runs


async def twins_in(
    rows: dict[int, Row], defaults_for: Callable[[Row], Awaitable[Mapping[str, Any]]]
) -> list[tuple[Request | None, Twins]]:
    """Each row is in one group. Only a group that has a request may share its answer."""
    groups: dict[Request | int, Twins] = {}
    defaults: dict[tuple[bytes, bytes], Mapping[str, Any]] = {}
    for slot, row in rows.items():
        if (request := fixed_request(row)) is None and row.repeated:
            if (key := (row.body, row.changes)) not in defaults:
                defaults[key] = await defaults_for(row)
            request = fixed_request(row, defaults[key])
        groups.setdefault(request or slot, {})[slot] = row
    return [(None if isinstance(key, int) else key, twins) for key, twins in groups.items()]


def copy_of(outcome: Completion | Refusal) -> Completion | Refusal:
    return outcome if isinstance(outcome, Refusal) else shared_copy(outcome)


class RecentAnswers:
    """What a replica has lately computed or is computing, for twins in another parcel."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[Place, asyncio.Future[Completion | None]]] = {}

    async def answer(
        self, lease: Lease, slot: int, request: Request, compute: Callable[[], Awaitable[Outcome]]
    ) -> Outcome:
        key = lease.batch, blake2b(msgspec.msgpack.encode(request)).digest()
        while known := self._answers.get(key):
            place, earlier = known
            if completion := await asyncio.shield(earlier):
                # If the row that computed it is back, its result was never stored.
                return completion if place == (lease.parcel, slot) else copy_of(completion)
        future = asyncio.get_running_loop().create_future()
        self._answers[key] = (lease.parcel, slot), future
        if len(self._answers) > REMEMBERED:
            del self._answers[next(iter(self._answers))]
        outcome = None
        try:
            return (outcome := await compute())
        finally:
            completion = outcome if isinstance(outcome, Completion) else None
            future.set_result(completion)
            if completion is None or completion.size > REMEMBERED_BYTES:
                self._answers.pop(key, None)
