"""An event loop on a thread of its own, so that blocking calls also work inside a notebook's."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from batchmill.protocol import BatchmillError

CLEANUP_SECONDS = 5

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="batchmill", daemon=True)
        self._pid = os.getpid()
        self.closed = False
        self._thread.start()

    def run(self, work: Awaitable[T]) -> T:
        """Wait for `work` on the loop. An interrupt cancels it."""
        if obstacle := self._obstacle():
            if asyncio.iscoroutine(work):
                work.close()
            raise BatchmillError(obstacle)
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def run_to_end(self, work: Awaitable[T]) -> T:
        """As `run`, but an interrupt also waits a little for `work` to clean up."""
        begun, ended = threading.Event(), threading.Event()

        async def watched() -> T:
            begun.set()
            try:
                return await work
            finally:
                ended.set()

        try:
            return self.run(watched())
        finally:
            if begun.is_set():
                ended.wait(CLEANUP_SECONDS)
            elif asyncio.iscoroutine(work):
                work.close()

    def start(self, work: Awaitable[T]) -> Future[T]:
        async def awaited() -> T:
            return await work

        return asyncio.run_coroutine_threadsafe(awaited(), self._loop)

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """Leaving the loop closes `items` at once, where the garbage collector might be late."""
        try:
            while True:
                yield self.run(anext(items))
        except StopAsyncIteration:
            pass
        except GeneratorExit:  # after an interrupt, the cancellation has closed them
            is_alive = not (self.closed or sys.is_finalizing())
            if is_alive and threading.current_thread() is not self._thread:
                self.run(items.aclose())
            raise

    @contextmanager
    def enter(self, context: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Hold a context that only cleans up, and so needs no word of an exception."""
        entered = self.run(context.__aenter__())
        try:
            yield entered
        finally:
            self.run(context.__aexit__(None, None, None))

    def close(self) -> None:
        self.closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _obstacle(self) -> str | None:
        if self.closed or os.getpid() != self._pid:
            return "the client is closed" if self.closed else "make a new client after a fork"
        if threading.current_thread() is self._thread:
            return (
                "a program cannot call the client that runs it, which would wait for itself; use "
                "its `llm`, or make the call in a function that `llm.step` runs"
            )
        return None

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()


async def in_own_thread(work: Callable[[Iterator[T]], R], items: AsyncGenerator[T, None]) -> R:
    """Run blocking `work` on items that this loop makes. A cancel ends it, and waits for that."""
    loop, left = asyncio.get_running_loop(), asyncio.Event()

    async def following() -> T | None:
        coming, leaving = asyncio.ensure_future(anext(items, None)), loop.create_task(left.wait())
        await asyncio.wait([coming, leaving], return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if left.is_set():
            coming.cancel()
            raise asyncio.CancelledError
        return coming.result()

    drawn = iter(lambda: asyncio.run_coroutine_threadsafe(following(), loop).result(), None)
    thread = ThreadPoolExecutor(1)  # the loop's own are few, and this takes long
    working = loop.run_in_executor(thread, work, drawn)
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(working)
    finally:
        left.set()
        await asyncio.gather(working, return_exceptions=True)


class Blocking:
    """An object of the async client, run on a thread for a program without an event loop."""

    def __init__(self, thread: LoopThread, inner: Any) -> None:
        self._thread = thread
        self._inner = inner


def blocking(
    method: Callable[Concatenate[Any, P], Awaitable[R]],
) -> Callable[Concatenate[Blocking, P], R]:
    """The blocking twin of a method, with its signature and its docstring."""

    @wraps(method)
    def call(self: Blocking, /, *arguments: P.args, **named: P.kwargs) -> R:
        return self._thread.run(method(self._inner, *arguments, **named))

    return call


def twin_of(
    method: Callable[Concatenate[Any, P], Awaitable[R]],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """The same, for a twin with a body of its own."""
    return wraps(method)


def iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[R, None]],
) -> Callable[Concatenate[Blocking, P], Iterator[R]]:
    """The same, for a method that yields."""

    @wraps(method)
    def call(self: Blocking, /, *arguments: P.args, **named: P.kwargs) -> Iterator[R]:
        return self._thread.iterate(method(self._inner, *arguments, **named))

    return call
