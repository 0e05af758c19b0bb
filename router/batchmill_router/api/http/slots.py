"""How many requests of each kind an owner may have open, on one API replica."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from batchmill_router.api.http.errors import too_many

Kind = Literal["requests", "uploads", "downloads", "parts", "reads", "jobs"]

AT_ONCE: dict[Kind, tuple[int, str]] = {
    "requests": (256, "requests other than direct answers"),
    "uploads": (16, "uploads"),
    "downloads": (16, "downloads"),
    "parts": (4, "parts of batches from the client"),
    "reads": (4, "requests that read rows, or list or create batches"),
    "jobs": (4, "retries, checks and other requests that read a whole batch or file"),
}
MAX_WAITING = 256
PATIENCE_SECONDS = 3.0  # one waits only for as long as others keep ending


class Slots:
    """One owner's, of one kind."""

    def __init__(self, kind: Kind) -> None:
        count, what = AT_ONCE[kind]
        self._free = asyncio.Semaphore(count)
        self._limit = f"an owner can have {count} {what} open at once; try again when one has ended"
        self._waiting = self._ended = 0

    @asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        await (self._wait() if self._free.locked() else self._free.acquire())
        try:
            yield
        finally:
            self._ended += 1
            self._free.release()

    async def _wait(self) -> None:
        if self._waiting >= MAX_WAITING:
            raise too_many(self._limit)
        self._waiting += 1
        taking, ended = asyncio.ensure_future(self._free.acquire()), self._ended
        try:
            while not (await asyncio.wait([taking], timeout=PATIENCE_SECONDS))[0]:
                if ended == (ended := self._ended):
                    raise too_many(self._limit)
        except BaseException:
            if not taking.cancel():
                self._free.release()
            raise
        finally:
            self._waiting -= 1
