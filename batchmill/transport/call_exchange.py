"""Sending a program's calls to its open batch, and giving each its result.

Nothing is assumed to have arrived until a reply says so, and a call is kept until it has its
result. Whatever a restart loses is therefore sent again.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from batchmill.protocol import Progress, Refusal, Row, RowError, ServiceError
from batchmill.store import NEVER_RAN, CallParcel, Calls, FetchedParcel, Heard, ParcelSource
from batchmill.submit import PARCEL_ROWS, PendingCall, next_parcels
from batchmill.transport.wire import MAX_AWAITED, MAX_ENDED

# Between two messages, so that calls travel in groups: each parcel is two objects in the storage.
# It is a small part of how long a row's later calls take, within these bounds.
GATHER_SHARE, MIN_GATHER_SECONDS, MAX_GATHER_SECONDS = 1 / 64, 0.015, 0.5
MAX_POLL_SECONDS = 0.25  # it asks less often the longer that nothing has come
REFUSED_SECONDS = 1.0  # before it offers calls again for which its owner had no room
# The rows that have not begun count for a model's replicas while its calls have lately had to wait.
# Otherwise something else holds the program up, and more replicas would stand idle.
BUSY_SECONDS = 10.0

Send = Callable[[Calls], Awaitable[Heard]]


class _AwaitedParcel(Struct):
    name: str | None
    calls: dict[int, PendingCall]  # by index, those without a result
    are_first: bool  # whether they are their rows' first
    sent_at: float
    seen: int = 0


class CallExchange:
    def __init__(
        self,
        send: Send,
        source: ParcelSource,
        max_rows: int | None,
        dedupe: bool,
        check: Callable[[Row], object],
    ) -> None:
        """`check` is shown the calls that must run though the cache was thought to know them."""
        self._send, self._source, self._check = send, source, check
        self._max_rows, self._dedupe = max_rows or 1 << 40, dedupe
        self._unsent: list[PendingCall] = []
        self._awaited: dict[int, _AwaitedParcel] = {}
        self._parcels = self._total = 0
        self._ended: defaultdict[str, list[int]] = defaultdict(list)
        self._queued = Counter[str]()
        self._busy_at: dict[str, float] = {}
        self._held_until = self._answered_at = self._gather_seconds = 0.0
        self._has_calls = asyncio.Event()
        self.stopped: RowError | None = None
        self.first_waiting = 0  # first calls of rows, that no replica has taken yet
        self.bytes = 0  # of the calls that have no result

    @property
    def is_idle(self) -> bool:
        return not (self._unsent or self._awaited)

    def add(self, call: PendingCall) -> None:
        if self.stopped:
            call.result.set_result(call.row.result("", error=self.stopped))
            return
        self._unsent.append(call)
        self.bytes += call.size
        self.first_waiting += _is_first(call)
        self._has_calls.set()

    def end(self, replica: str, conversation: int) -> None:
        self._ended[replica].append(conversation)

    async def pause(self) -> None:
        """Until the next message is due."""
        await asyncio.sleep(max(self._gather_seconds, MIN_GATHER_SECONDS))
        if not (self._unsent or self._ended):
            self._has_calls.clear()
            quiet = time.monotonic() - self._answered_at
            with suppress(TimeoutError):
                async with asyncio.timeout(min(quiet / 16, MAX_POLL_SECONDS)):
                    await self._has_calls.wait()

    async def step(self, progress: Progress, close: bool = False) -> None:
        """Send one message, and take its reply."""
        awaited = {n: its.seen for n, its in islice(self._awaited.items(), MAX_AWAITED)}
        first, unbegun = self._parcels, progress.rows - progress.begun
        parcels = self._take_unsent(unbegun)
        ended = self._take_ended()
        calls = Calls(progress, first, parcels, awaited, ended, self._to_come(progress), close)
        heard = await self._send(calls)
        if heard.parcels < first + len(parcels):
            self._held_until = time.monotonic() + REFUSED_SECONDS
            for number in [n for n in self._awaited if n >= heard.parcels]:
                self._unsent += self._awaited.pop(number).calls.values()
        self._parcels, self._total = heard.parcels, heard.total
        self._note_waiting(heard)
        for fetched in heard.fetched:
            await self._deliver(fetched)
        if heard.paused == "restarts":
            raise ServiceError(
                f"{self._source.batch} is paused, because engines died or hung too often with its "
                "calls in them; see the service's log"
            )
        if error := NEVER_RAN.get(heard.state):
            self._stop(error)

    def _take_ended(self) -> dict[str, list[int]]:
        taken = {name: its[:MAX_ENDED] for name, its in islice(self._ended.items(), MAX_ENDED)}
        for replica in taken:
            if rest := self._ended.pop(replica)[MAX_ENDED:]:
                self._ended[replica] = rest
        return taken

    def _room(self) -> int:
        if time.monotonic() < self._held_until:
            return 0
        return self._max_rows - sum([len(its.calls) for its in self._awaited.values() if its.name])

    def _take_unsent(self, unbegun: int) -> list[CallParcel]:
        wanted = [call for call in self._unsent if not call.result.done()]
        if len(wanted) < len(self._unsent):
            self.bytes -= sum([call.size for call in self._unsent if call.result.done()])
        most_rows = max(1, min(self._max_rows // 4, PARCEL_ROWS))
        cut, self._unsent = next_parcels(
            wanted, self._total, unbegun, self._room(), most_rows, self._dedupe
        )
        for number, (parcel, calls) in enumerate(cut, start=self._parcels):
            by_index = {call.row.index: call for call in calls}
            are_first, now = _is_first(calls[0]), time.monotonic()
            self._awaited[number] = _AwaitedParcel(parcel.name, by_index, are_first, now)
        return [parcel for parcel, _ in cut]

    def _to_come(self, progress: Progress) -> dict[str, int]:
        unbegun, lately = progress.rows - progress.begun, time.monotonic() - BUSY_SECONDS
        return {
            name: min(unbegun * self._queued[name] // max(progress.begun, 1), 1 << 39)
            for name, at in self._busy_at.items()
            if at > lately and unbegun > 0
        }

    def _note_waiting(self, heard: Heard) -> None:
        waiting = [self._awaited[n] for n in heard.waiting if n in self._awaited]
        queued = [self._awaited[n] for n in heard.queued]
        self._busy_at |= {its.name: time.monotonic() for its in waiting if its.name}
        for its in queued:
            self._queued[its.name or ""] += len(its.calls)
            for row in [call.row for call in its.calls.values() if call.hit]:
                with suppress(Refusal):  # a replica will say the same
                    self._check(row)
        self.first_waiting = sum([len(its.calls) for its in (*waiting, *queued) if its.are_first])
        self.first_waiting += sum(map(_is_first, self._unsent))

    async def _deliver(self, fetched: FetchedParcel) -> None:
        number, done = fetched.held.number, fetched.held.done
        if not (awaited := self._awaited.get(number)):
            return
        parcel = fetched.unpacked() or await self._source.salvage(number)
        for record in parcel.records:
            call = awaited.calls.get(record.index)
            if call and call.row.custom_id == record.custom_id:
                self.bytes -= awaited.calls.pop(record.index).size
                if not call.result.done():
                    call.result.set_result(record)
        awaited.seen, self._answered_at = done.count(b"1"), time.monotonic()
        if awaited.name and not awaited.are_first:
            fitting = min((self._answered_at - awaited.sent_at) * GATHER_SHARE, MAX_GATHER_SECONDS)
            self._gather_seconds += (fitting - self._gather_seconds) / 8
        if done == b"sealed" or not awaited.calls:
            self._unsent += self._awaited.pop(number).calls.values()

    def _stop(self, error: RowError) -> None:
        self.stopped = error
        for call in (*self._unsent, *(c for p in self._awaited.values() for c in p.calls.values())):
            if not call.result.done():
                call.result.set_result(call.row.result("", error=error))
        self._unsent, self._awaited, self.first_waiting, self.bytes = [], {}, 0, 0


def _is_first(call: PendingCall) -> bool:
    return call.name is not None and call.replica is None
