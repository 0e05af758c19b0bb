"""Where the API does its heavy work: checking uploaded rows, and reading and writing out results.

That runs on a thread with an event loop of its own, so the API's loop only ever answers requests.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from batchmill.client import LoopThread
from batchmill.store import Connection
from batchmill.transport import RedisTransport

T = TypeVar("T")

CHILDREN, BRIEF_CHILDREN = 3, 2  # that read tables at once; each may take 2 GiB
REMEMBERED = 64  # pieces of shared work, for each owner


class Turns:
    """An owner has one step of work under way at a time, however many files it has open."""

    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._preflight_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._child_locks: defaultdict[tuple[str, bool], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._children = {
            False: asyncio.Semaphore(CHILDREN),
            True: asyncio.Semaphore(BRIEF_CHILDREN),
        }

    @asynccontextmanager
    async def with_child(self, owner: str, is_brief: bool = False) -> AsyncIterator[None]:
        """A brief look at a file, for which someone waits, does not queue behind whole files."""
        async with self._child_locks[owner, is_brief], self._children[is_brief]:
            yield

    def for_preflight(self, owner: str) -> asyncio.Lock:
        return self._preflight_locks[owner]

    @asynccontextmanager
    async def of(self, owner: str) -> AsyncIterator[None]:
        async with self._locks[owner]:
            await asyncio.sleep(0)  # behind the steps of other owners
            yield


class Background:
    """Its `connection`, `queue` and `turns` belong to its own loop."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.queue = RedisTransport(connection)
        self.turns = Turns()
        self._thread = LoopThread()
        self._shared: defaultdict[str, dict[Hashable, asyncio.Task[Any]]] = defaultdict(dict)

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
        if key not in (tasks := self._shared[owner]):
            if len(tasks) == REMEMBERED:
                tasks.pop(next(iter(tasks))).cancel()
            tasks[key] = asyncio.create_task(self.run(work()))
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
        others = asyncio.all_tasks() - {asyncio.current_task()}
        if others:
            await asyncio.wait(others, timeout=5)
        await self.queue.close()


async def _close(pieces: AsyncGenerator[T, None]) -> None:
    while getattr(pieces, "ag_running", False):  # noqa: ASYNC110  # its last step is being cancelled
        await asyncio.sleep(0.01)
    await pieces.aclose()
