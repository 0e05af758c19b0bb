"""Calling a user's function, which may be async or may block."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

# Blocking tools mostly wait, on a server or a child process, so the number of cores says nothing.
# Fewer would leave a GPU idle behind tools that take a second. Many more would pass the usual
# limit of 1,024 open files, at several pipes each, and starve the event loop of the GIL.
MAX_THREADS = 64

_Outcome = tuple[Any, BaseException | None]  # a future cannot hold `StopIteration` as its error


class UserThreads:
    """Daemon threads. Python would wait for an executor's at exit, however long a tool took."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[_Outcome], Callable[[], Any]] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._started = 0

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            if is_async(function):
                return await function(*args, **kwargs)
            value, error = await self._in_thread(partial(function, *args, **kwargs))
            if error is not None:
                raise error
            return await value if inspect.isawaitable(value) else value
        except SystemExit as error:  # in a task, it would stop the event loop
            raise RuntimeError(f"the function called exit({error.code!r})") from error

    def close(self) -> None:
        """Each thread ends once its function has returned."""
        for _ in range(self._started):
            self._jobs.put(None)

    def _in_thread(self, work: Callable[[], Any]) -> "asyncio.Future[_Outcome]":
        if not self._idle.acquire(blocking=False) and self._started < MAX_THREADS:
            threading.Thread(target=self._work, name="batchmill-tool", daemon=True).start()
            self._started += 1
        future: Future[_Outcome] = Future()
        self._jobs.put((future, partial(contextvars.copy_context().run, work)))
        return asyncio.wrap_future(future)

    def _work(self) -> None:
        while job := self._jobs.get():
            future, work = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result((work(), None))
                except BaseException as error:
                    future.set_result((None, error))
            self._idle.release()


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
