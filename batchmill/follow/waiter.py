"""Waiting for batches to end. Any number of waiters share one subscription and one poll."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from batchmill.protocol import BatchmillError

POLLED_PER_SECOND = 2000  # the poll slows down as waiters pile up


class Ends(Protocol):
    """A published message can be lost, so a poll backs them up."""

    poll_seconds: float

    async def listen(self, ended: Callable[[str], None]) -> None: ...

    async def running(self, ids: Sequence[str]) -> set[str]:
        """Those of the batches that exist and have not ended."""


class BatchWaiter:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends
        self._waiters: dict[str, set[asyncio.Future[Exception | None]]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.check: Callable[[], None] = lambda: None  # raises if waiting has become pointless

    @contextmanager
    def expect(self, batch: str) -> Iterator[asyncio.Future[Exception | None]]:
        """A future for the batch's end or deletion, or for the error that prevents knowing."""
        if not self._tasks:
            listening = self._ends.listen(self._resolve)
            self._tasks = [asyncio.create_task(listening), asyncio.create_task(self._poll())]
        future = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(batch, set()).add(future)
        try:
            yield future
        finally:
            self._waiters[batch].remove(future)
            if not self._waiters[batch]:
                del self._waiters[batch]

    async def close(self) -> None:
        self._fail_all(BatchmillError("the client was closed"))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._tasks = []

    def _resolve(self, batch: str, error: Exception | None = None) -> None:
        for future in self._waiters.get(batch, ()):
            if not future.done():
                future.set_result(error)

    def _fail_all(self, error: Exception) -> None:
        for batch in self._waiters:
            self._resolve(batch, error)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(
                max(self._ends.poll_seconds, len(self._waiters) / POLLED_PER_SECOND)
            )
            awaited = list(self._waiters)
            try:
                self.check()
                running = await self._ends.running(awaited)
            except Exception as error:  # if this loop ended, its waiters would wait for ever
                self._fail_all(error)
                continue
            for batch in set(awaited) - running:
                self._resolve(batch)
