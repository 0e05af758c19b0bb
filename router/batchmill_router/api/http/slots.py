"""How many requests of each kind an owner may have open, on all API replicas together."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Literal

from batchmill.protocol import QueueUnavailable
from batchmill.store import Connection, owners
from batchmill_router.api.http.errors import too_many

Kind = Literal["requests", "uploads", "downloads", "parts", "reads", "jobs", "escalations"]

AT_ONCE: dict[Kind, tuple[int, str]] = {
    "requests": (256, "requests other than direct answers"),
    "uploads": (16, "uploads"),
    "downloads": (16, "downloads"),
    "parts": (4, "parts of batches from the client"),
    "reads": (4, "requests that read rows, or list or create batches"),
    "jobs": (4, "retries, checks and other requests that read a whole batch or file"),
    "escalations": (4, "escalations whose sample has not ended"),
}
MAX_WAITING = 256
PATIENCE_SECONDS = 3.0  # one waits only for as long as others keep ending
ASK_SECONDS = 0.05  # how often one that waits asks whether another replica has made room
SETTLE_SECONDS = 0.25  # how often a replica renews its part, and gives up what it does not use
REPLY_SECONDS = 2

# Takes how many this replica holds and wants, and gives how many it may have.
Ask = Callable[[int, int], Awaitable[int]]


class Slots:
    """One owner's, of one kind. Without `ask`, this replica has them all."""

    def __init__(self, limit: int, ask: Ask | None = None) -> None:
        self._limit, self._ask = limit, ask
        self._granted = 0 if ask else limit
        self._held = self._waiting = 0
        self._is_cut_off = False
        self._turn, self._asking = asyncio.Lock(), asyncio.Lock()
        self._ended, self._ended_at = asyncio.Event(), 0.0

    async def take(self, count: int = 1, patience: float = 0) -> bool:
        """In the order of arrival. It gives up once none has ended for `patience` seconds."""
        if patience and self._waiting >= MAX_WAITING and self._held >= max(self._granted, 1):
            return False
        if self._ask and self._held + self._waiting + count <= self._limit:
            patience = max(patience, 3 * SETTLE_SECONDS)  # another may keep what it no longer uses
        came = time.monotonic()
        self._waiting += count
        try:
            async with self._turn:
                while not await self._has_room(count):
                    if time.monotonic() >= max(came, self._ended_at) + patience:
                        return False
                    with suppress(TimeoutError):
                        async with asyncio.timeout(ASK_SECONDS):
                            await self._ended.wait()
                self._held += count
                return True
        finally:
            self._waiting -= count

    def release(self, count: int = 1) -> None:
        self._held -= count
        self._ended_at = time.monotonic()
        self._ended.set()

    @property
    def is_in_use(self) -> bool:
        return bool(self._granted or self._held)

    async def settle(self) -> None:
        if not self._ask:
            return
        async with self._asking:
            if not self._is_cut_off:
                self._granted = 0  # as the answer may be less
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    self._granted = await self._ask(self._held, self._held + self._waiting)
                self._is_cut_off = False
            except (QueueUnavailable, TimeoutError):  # the routes tell of an outage
                self._granted, self._is_cut_off = self._limit, True

    async def _has_room(self, count: int) -> bool:
        self._ended.clear()
        if self._held + count > self._granted and not self._is_cut_off:
            await self.settle()
        return self._held + count <= self._granted


class AllSlots:
    """Every owner's. With a connection, they are shared with the other replicas that have one."""

    def __init__(self, connection: Connection | None) -> None:
        self._share = connection and partial(owners.share_of, connection, secrets.token_hex(8))
        self._slots: dict[tuple[str, str], Slots] = {}

    def of(self, owner: str, kind: str, limit: int) -> Slots:
        if (owner, kind) not in self._slots:
            ask = partial(self._share, owner, kind, limit) if self._share else None
            self._slots[owner, kind] = Slots(limit, ask)
        return self._slots[owner, kind]

    @asynccontextmanager
    async def one(self, owner: str, kind: Kind) -> AsyncIterator[None]:
        limit, what = AT_ONCE[kind]
        slots = self.of(owner, kind, limit)
        if not await slots.take(patience=PATIENCE_SECONDS):
            raise too_many(
                f"an owner can have {limit} {what} open at once; try again when one has ended"
            )
        try:
            yield
        finally:
            slots.release()

    async def keep(self) -> None:
        """Until cancelled."""
        while self._share:
            await asyncio.sleep(SETTLE_SECONDS)
            await asyncio.gather(*(s.settle() for s in self._slots.values() if s.is_in_use))
