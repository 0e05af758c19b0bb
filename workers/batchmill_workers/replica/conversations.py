"""Makes a program's calls wait for room in the KV cache, and tells the queue how much there is."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable

import structlog

from batchmill.protocol import QueueUnavailable, Row
from batchmill.store import Connection, Lease, Parcel, QueueRefused, report_room
from batchmill_workers.engines import EngineInfo
from batchmill_workers.replica.contexts import Contexts, Turn

REPORT_SECONDS = 0.1

log = structlog.get_logger()


class Conversations:
    def __init__(self, connection: Connection, replica: str, engine: EngineInfo) -> None:
        self._connection, self._replica = connection, replica
        self.contexts = Contexts(engine.cache_tokens, engine.max_model_len)
        self.waiting = Counter[Lease]()  # rows
        self._admissions: dict[Turn, asyncio.Future[None]] = {}
        self._in_use = asyncio.Event()
        self._is_admitting = False

    def call(self, parcel: Parcel, row: Row, on_wait: Callable[[bool], None]) -> "CallInRoom":
        """`on_wait` is told when the row starts to wait, and when it stops."""
        self._in_use.set()
        return CallInRoom(self, parcel, row, on_wait)

    async def admitted(self, turn: Turn, lease: Lease) -> None:
        loop = asyncio.get_running_loop()
        admission = self._admissions[turn] = loop.create_future()
        if not self._is_admitting:  # once for all the rows that were planned together
            self._is_admitting = True
            loop.call_soon(self._admit)
        self.waiting[lease] += 1
        try:
            await admission
        finally:
            del self._admissions[turn]
            self.waiting -= Counter([lease])

    async def keep_reporting(self) -> None:
        while await self._in_use.wait():
            ended = []
            try:
                ended = await report_room(self._connection, self._replica, self.contexts.room())
            except QueueRefused:
                raise
            except QueueUnavailable as error:
                log.warning("room_not_reported", cause=str(error))
            self.contexts.end(ended, time.monotonic())
            self._admit()
            if not self.contexts:
                self._in_use.clear()
            await asyncio.sleep(REPORT_SECONDS)

    def _admit(self) -> None:
        self._is_admitting = False
        for turn in self.contexts.admit():
            if (admission := self._admissions.get(turn)) and not admission.done():
                admission.set_result(None)


class CallInRoom:
    """One row's way through the contexts. Its prompt is known only once it has been planned."""

    def __init__(
        self, among: Conversations, parcel: Parcel, row: Row, on_wait: Callable[[bool], None]
    ) -> None:
        self._among, self._lease, self._row, self._on_wait = among, parcel.lease, row, on_wait
        whose = (parcel.owner, parcel.weight, parcel.level)
        self._tenant = among.contexts.tenant(*whose, time.monotonic())
        self._tenant.planning += 1
        self._turn: Turn | None = None

    async def enter(self, prompt: list[int], salt: Hashable) -> None:
        key, begun = (self._lease.batch, self._row.conversation), self._row.begun
        self._turn, may_run = self._among.contexts.arrive(self._tenant, key, begun, prompt, salt)
        self._tenant.planning -= 1
        if not may_run:
            self._on_wait(True)
            await self._among.admitted(self._turn, self._lease)
            self._on_wait(False)

    def leave(self, written: int) -> None:
        if self._turn:
            self._among.contexts.leave(self._turn, written, time.monotonic())
        else:
            self._tenant.planning -= 1
