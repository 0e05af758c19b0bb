"""Lets rows into the engine in the order in which they came, however long each takes to plan.

Rows that share a prefix come side by side. They share the engine's cache only if they stay so.

Many rows are planned before any of them goes on, so they reach the engine together. One at a time,
a fast engine would take a step for each, and reading those steps costs as much as planning.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

MAX_HOLD_UP_SECONDS = 1.0  # how long the first row may hold up the others
_PASS_SECONDS = 0.05  # how much planning one pass of the event loop takes on
_THREADS = 4  # of its own, so that long prompts cannot crowd out finishing and storage

_Work = Callable[[], Any] | asyncio.Future[Any]  # still to do, or under way in a thread


class PlanningQueue:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "planning")
        self._waiting: deque[tuple[asyncio.Future[Any], _Work]] = deque()
        self._draining: asyncio.Task[None] | None = None

    async def run(self, work: Callable[[], T], *, in_thread: bool) -> T:
        """Do the work, and return after the earlier calls have."""
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[T] = loop.create_future()
        threaded = loop.run_in_executor(self._threads, work) if in_thread else None
        self._waiting.append((turn, threaded or work))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        if threaded is None:
            return await turn
        try:
            result = await threaded
            await turn
            return result
        finally:
            turn.cancel()  # a row that failed gives up its place

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _drain(self) -> None:
        spent = 0.0
        while self._waiting:
            turn, work = self._waiting.popleft()
            if turn.cancelled():
                continue
            if isinstance(work, asyncio.Future):
                turn.set_result(None)
                if not work.done():
                    await asyncio.wait([work], timeout=MAX_HOLD_UP_SECONDS)
                continue
            started = time.perf_counter()
            try:
                turn.set_result(work())
            except BaseException as error:  # a panic in the tokenizer is no `Exception`
                plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                turn.set_exception(error if plain else RuntimeError(repr(error)))
            if (spent := spent + time.perf_counter() - started) >= _PASS_SECONDS:
                spent = 0.0
                await asyncio.sleep(0)
