"""Limits the CPU time of the steps whose cost a row chooses.

CPU time is counted, and not the clock's, so that a busy machine refuses no more than an idle one.
"""

import ctypes
import functools
import gc
import os
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

QUICK_SECONDS = 0.2  # what a row's first try may take. With less, ordinary rows need a second.
OUT_OF_TIME = "takes too long"
_WATCH_SECONDS = 0.05
_AGAIN_SECONDS = 0.5  # an interrupt that lands in a finalizer is lost


class OverBudget(Exception):
    """A step met its limit. The message says how, as in "takes too long"."""


class NotQuick(Exception):
    """The work given to `quickly` needs more time. Run it again, where it delays nobody."""


class Budget:
    def __init__(self, seconds: float, usual: float = 0) -> None:
        """A row may spend the `usual` seconds here, and still count as quick."""
        self.left = seconds
        if quick := _quick.get():
            quick.left += usual

    def allowance(self) -> float:
        """The seconds that the next step may take. Raises if there are none."""
        left = min(self.left, (_quick.get() or self).left)
        if left <= 0:
            raise self.exceeded(OUT_OF_TIME)
        return left

    def charge(self, seconds: float) -> None:
        self.left -= seconds
        if quick := _quick.get():
            quick.left -= seconds

    def exceeded(self, how: str) -> Exception:
        self.left = 0
        return NotQuick() if in_a_hurry() else OverBudget(how)

    def run(self, work: Callable[[], T]) -> T:
        """Run Python code that can be stopped at any point, so it must import and lock nothing.

        Native code cannot be stopped, and belongs in a `Child`.
        """
        thread, started = threading.get_ident(), thread_seconds()
        deadline = started + self.allowance()
        _start_watching()
        try:
            try:
                _deadlines[thread] = deadline
                return work()
            finally:
                _unwatch(thread)
                self.charge(thread_seconds() - started)
        except _Interrupt:
            _unwatch(thread)  # the interrupt may have cut the first try short
        # Raising from the handler would keep the work's frames, and all that they hold.
        raise self.exceeded(OUT_OF_TIME)


_quick: ContextVar[Budget | None] = ContextVar("quick", default=None)


def quickly(work: Callable[[], T]) -> T:
    """Raises `NotQuick` once the work has spent `QUICK_SECONDS` of its budgets."""
    token = _quick.set(Budget(QUICK_SECONDS))
    try:
        return work()
    finally:
        _quick.reset(token)


def in_a_hurry() -> bool:
    return _quick.get() is not None


class _Collections:
    """The garbage collector works for the whole process, in whichever thread happens to run."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # by thread
        self.running = False
        self._started = 0.0

    def __call__(self, phase: str, _: object) -> None:
        if phase == "start":
            self._started, self.running = time.thread_time(), True
        elif self.running:
            thread = threading.get_ident()
            self.seconds[thread] = self.seconds.get(thread, 0) + time.thread_time() - self._started
            self.running = False


_collections = _Collections()


def thread_seconds(thread: int | None = None) -> float:
    """The CPU time of a thread, by default this one, without that of collecting garbage."""
    thread = thread or threading.get_ident()
    spent = time.clock_gettime(time.pthread_getcpuclockid(thread))
    return spent - _collections.seconds.get(thread, 0)


class _Interrupt(BaseException):
    """Not an `Exception`, which templates and parsers would catch."""


_deadlines: dict[int, float] = {}  # by thread, in its `thread_seconds`
_watching = threading.Lock()  # so that a thread is never interrupted once it has left its work


def _unwatch(thread: int) -> None:
    with _watching:
        _deadlines.pop(thread, None)


@functools.cache
def _start_watching() -> None:
    gc.callbacks.append(_collections)
    threading.Thread(target=_watch, name="budgets", daemon=True).start()


def _after_fork() -> None:
    """The watching thread stays behind."""
    _watching.release()
    _start_watching.cache_clear()


os.register_at_fork(
    before=_watching.acquire, after_in_parent=_watching.release, after_in_child=_after_fork
)


def _watch() -> None:
    """Signals reach only the main thread, and tracing would slow every row several times over."""
    while True:
        time.sleep(_WATCH_SECONDS)
        with _watching:
            for thread, deadline in _deadlines.copy().items():
                if not _collections.running and (now := thread_seconds(thread)) > deadline:
                    _deadlines[thread] = now + _AGAIN_SECONDS
                    interrupt = ctypes.c_ulong(thread), ctypes.py_object(_Interrupt)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(*interrupt)
