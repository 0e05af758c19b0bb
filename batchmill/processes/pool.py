"""Running pure functions on the other cores, once there has been enough work to pay for that."""

import gc
import io
import math
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from batchmill.processes import ChildProcess
from batchmill.protocol import InvalidInput

SIZE_VARIABLE = "BATCHMILL_PROCESSES"
MAX_PROCESSES = 8  # one process reads and writes for all of them, and cannot feed more
START_SECONDS = 0.3  # of CPU time spent on calls here, which is about what starting a child costs
CALL_BYTES = 4 << 20  # a larger call runs here, so that its memory is not needed many times over
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_IMPORTABLE = sys.stdlib_module_names | {"batchmill", "msgspec"}

T = TypeVar("T")


class ProcessPool:
    """A call runs here whenever no child can take it, so its outcome never depends on them."""

    def __init__(self, size: int | None = None) -> None:
        self._size = pool_size() if size is None else size
        self._seconds = 0.0
        self._threads: ThreadPoolExecutor | None = None
        self._children: list[ChildProcess] = []
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self.ahead = 0  # how many calls to have under way, for every child to be busy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        if self._threads and self.ahead and (call := _pickled((function, arguments))):
            return self._threads.submit(self._send, call)
        started, future = time.thread_time(), Future[T]()
        future.set_result(function(*arguments))
        self._seconds += time.thread_time() - started
        if self._size and self._seconds >= START_SECONDS and not (self._threads or self._closed):
            self._threads = ThreadPoolExecutor(self._size + 1, "batchmill-pool")
            self._threads.submit(self._start_children)
        return future

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        waiting: deque[Future[T]] = deque()
        for item in items:
            waiting.append(future := self.submit(function, item))
            while waiting and (len(waiting) > self.ahead or future.done()):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def close(self) -> None:
        with self._lock:
            self._closed, self.ahead = True, 0
        for child in self._children:
            child.kill()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.close()

    def _start_children(self) -> None:
        """One at a time, so that work that is nearly done loses little to them."""
        for _ in range(self._size):
            with self._lock:
                if self._closed:
                    return
                self._children.append(child := ChildProcess(serve, own_group=True, quiet=True))
            child.link.recv_bytes()
            self._idle.put(child.link)
            with self._lock:
                self.ahead += 0 if self._closed else 2

    def _send(self, call: bytes) -> Any:
        link = self._idle.get()
        try:
            with suppress(OSError, EOFError):
                link.send_bytes(call)
                return pickle.loads(link.recv_bytes())
        finally:
            self._idle.put(link)
        return _answer(call)  # its child has died, perhaps of an exception that is raised again


def pool_size() -> int:
    """One child for each core that this process may use, or none if that is a single core."""
    if given := os.environ.get(SIZE_VARIABLE):
        if not given.isdecimal():
            raise InvalidInput(f"{SIZE_VARIABLE} must be a whole number, not {given!r}")
        cores = int(given)
    else:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = min(len(affinity(0)) if affinity else os.cpu_count() or 1, MAX_PROCESSES)
        with suppress(OSError, ValueError):  # no container, or "max"
            quota, period = map(int, CPU_QUOTA.read_text().split())
            cores = min(cores, math.ceil(quota / period))
    # In a frozen or embedding program, the executable is that program.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return cores if cores > 1 and is_python and os.name == "posix" else 0


def serve(link: Connection) -> None:
    gc.freeze()
    gc.set_threshold(50_000)  # a call's objects all live until its end
    link.send_bytes(b"ready")
    while True:
        link.send_bytes(pickle.dumps(_answer(link.recv_bytes()), pickle.HIGHEST_PROTOCOL))


def _answer(call: bytes) -> Any:
    function, arguments = pickle.loads(call)
    return function(*arguments)


class _CallPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A child must not import the user's modules, as it would to rebuild their objects."""
        module = getattr(value, "__module__", None) or type(value).__module__
        if module.partition(".")[0] not in _IMPORTABLE:
            raise pickle.PicklingError
        return NotImplemented


def _pickled(call: object) -> bytes | None:
    try:
        _CallPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(call)
    except Exception:  # a user's row can hold anything
        return None
    return file.getvalue() if file.tell() <= CALL_BYTES else None
