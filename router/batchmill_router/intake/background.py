"""Where the API does its heavy work: checking uploaded rows, and reading and writing out results.

That runs on a thread with an event loop of its own, so the API's loop only ever answers requests.
"""

import asyncio
from asyncio import FIRST_COMPLETED
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from batchmill.client import LoopThread
from batchmill.store import Connection
from batchmill.transport import RedisTransport
from batchmill_router.intake.children import Children

T = TypeVar("T")

REMEMBERED = 64  # pieces of shared work, for each owner
SHARED_AT_ONCE = 2  # of one owner; each holds a parcel between its turns


class Turns:
    """An owner has one step of work under way at a time, however many files it has open."""

    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def of(self, owner: str) -> AsyncIterator[None]:
        async with self._locks[owner]:
            await asyncio.sleep(0)  # behind the steps of other owners
            yield


class Background:
    """Its `connection`, `queue`, `turns` and `children` belong to its own loop."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.queue = RedisTransport(connection)
        self.turns = Turns()
        self.children = Children()
        self._thread = LoopThread()
        self._shared: defaultdict[str, dict[Hashable, asyncio.Task[Any]]] = defaultdict(dict)
        self._sharing = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(SHARED_AT_ONCE)
        )

    async def run(self, work: Awaitable[T]) -> T:
        """Cancelling this cancels the work."""
        return await asyncio.wrap_future(self._thread.start(work))

    async def in_turn(self, owner: str, work: Callable[[], Awaitable[T]]) -> T:
        async def step() -> T:
            async with self.turns.of(owner):
                return await work()

        return await self.run(step())

    async def shared(
        self, owner: str, key: Hashable, work: Callable[[], Awaitable[T]], patience: float = 1
    ) -> T | None:
        """None while the work is under way. It goes on, for the next who asks with its key."""

        async def in_line() -> T:
            async with self._sharing[owner]:
                return await self.run(work())

        if key not in (tasks := self._shared[owner]):
            if len(tasks) == REMEMBERED:
                if (oldest := next((each for each in tasks if tasks[each].done()), None)) is None:
                    await asyncio.wait(
                        tasks.values(), timeout=patience, return_when=FIRST_COMPLETED
                    )
                    return None
                del tasks[oldest]
            tasks[key] = asyncio.create_task(in_line())
        task: asyncio.Task[T] = tasks[key]
        if not (await asyncio.wait([task], timeout=patience))[0] or task.cancelled():
            return None
        if task.exception():
            tasks.pop(key, None)
        return task.result()

    async def iterate(self, pieces: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        try:
            while (piece := await self.run(anext(pieces, None))) is not None:
                yield piece
        finally:
            if not self._thread.closed:
                self._thread.start(_close(pieces))

    async def close(self) -> None:
        await self.run(self._wind_down())
        self._thread.close()

    async def _wind_down(self) -> None:
        """Cancelled work still has leases to hand back."""
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)
        await self.queue.close()


async def _close(pieces: AsyncGenerator[T, None]) -> None:
    while getattr(pieces, "ag_running", False):  # noqa: ASYNC110  # its last step is being cancelled
        await asyncio.sleep(0.01)
    await pieces.aclose()
