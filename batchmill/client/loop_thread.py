"""An event loop on a thread of its own, so that blocking calls also work inside a notebook's."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import TypeVar

from batchmill.protocol import BatchmillError

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="batchmill", daemon=True)
        self._pid = os.getpid()
        self.closed = False
        self._thread.start()

    def run(self, work: Awaitable[T]) -> T:
        """Wait for `work` on the loop. An interrupt cancels it."""
        if self.closed or os.getpid() != self._pid:
            if asyncio.iscoroutine(work):
                work.close()
            raise BatchmillError(
                "the client is closed" if self.closed else "make a new client after a fork"
            )
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def start(self, work: Awaitable[T]) -> Future[T]:
        async def awaited() -> T:
            return await work

        return asyncio.run_coroutine_threadsafe(awaited(), self._loop)

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        with suppress(StopAsyncIteration):
            while True:
                yield self.run(anext(items))

    def iterate_and_close(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """Leaving the loop closes `items` at once, where the garbage collector might be late."""
        try:
            yield from self.iterate(items)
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

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
