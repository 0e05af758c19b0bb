"""Runs native code on a row's text in another process, under limits on CPU time and memory.

A regular expression or a grammar can loop, fill the memory or crash, and no thread can stop it.
"""

import errno
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from batchmill.processes import ChildProcess, set_limits
from batchmill.protocol import ServiceError, excerpt
from batchmill_workers.limits.budget import OUT_OF_TIME, Budget, in_a_hurry, thread_seconds
from batchmill_workers.limits.stalls import Stall

MAX_CHILD_BYTES = 1 << 30  # beyond what its imports take
_FROZEN_SECONDS = 600  # for a child that neither uses CPU time nor waits for any
_LOOK_SECONDS = 2.0
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_ENDINGS = {  # by a fork's exit code
    errno.ENOMEM: f"needs more than {MAX_CHILD_BYTES >> 30} GiB of memory",
    -signal.SIGPROF: OUT_OF_TIME,
    **{-number: "crashes the code that reads it" for number in _CRASHES},
}


class ChildRaised(Exception):
    """The handler raised. The message has the exception's type and the start of its text."""


class Child:
    """Its processes start when they are first needed, and end with this object."""

    def __init__(
        self, handler_from: Callable[..., Any], arguments: Callable[[], tuple[Any, ...]] = tuple
    ) -> None:
        """`handler_from(*arguments())` runs once in each process, and returns what takes calls."""
        # One process is for calls in a hurry, which so never wait for a slow one.
        self._processes = [_Answerer(handler_from, arguments) for _ in range(2)]
        self._locks = threading.Lock(), threading.Lock()
        self._was_hurried = False

    def call(self, budget: Budget, *arguments: Any) -> Any:
        """Blocks. Raises what `Budget.exceeded` gives, `ChildRaised` or `ServiceError`."""
        started, hurried = thread_seconds(), in_a_hurry()
        self._was_hurried |= hurried
        with self._locks[hurried]:
            outcome, value, seconds = self._processes[hurried].ask(budget.allowance(), arguments)
        if outcome == "ended":
            raise budget.exceeded(value)
        if self._was_hurried and not hurried:
            # What it has cached makes similar calls quick, and a hurried one never gets so far.
            with self._locks[False], self._locks[True]:
                self._processes.reverse()
        budget.charge(seconds + thread_seconds() - started)
        if outcome == "raised":
            raise ChildRaised(value)
        return value

    def close(self) -> None:
        for process in self._processes:
            process.stop()


class _Answerer:
    """One process, which is replaced whenever it fails."""

    def __init__(
        self, handler_from: Callable[..., Any], arguments: Callable[[], tuple[Any, ...]]
    ) -> None:
        self._handler_from = handler_from
        self._arguments = arguments
        self._child: ChildProcess | None = None

    def ask(self, *call: Any) -> Any:
        for _ in range(2):  # something else may have killed it since the last call
            answered = False
            try:
                link = self._child.link if self._child else self._start()
                link.send(call)
                if _answers(link):
                    answer, answered = link.recv(), True
                    return answer
            except (EOFError, OSError):
                continue
            finally:
                if not answered:  # or the next call could get this one's answer
                    self.stop()
        raise ServiceError("the process that checks schemas and grammars fails; see the log")

    def stop(self) -> None:
        if self._child:
            self._child.kill()  # another thread may be using its link, which goes with the object
        self._child = None

    def _start(self) -> Connection:
        setup = self._handler_from, self._arguments()
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        self._child = child = ChildProcess(serve, environment=environment, own_group=True)
        child.link.send(setup)
        return child.link


def _answers(link: Connection) -> bool:
    stall = Stall()
    while stall.seconds < _FROZEN_SECONDS:
        if link.poll(_LOOK_SECONDS):
            return True
        stall.extend(_LOOK_SECONDS)
    return False


def serve(link: Connection) -> None:
    """The child's main. A fork takes the calls, so that one that ends it costs no new imports."""
    for number in (signal.SIGCHLD, signal.SIGPROF):  # the parent may ignore them
        signal.signal(number, signal.SIG_DFL)
    handler_from, arguments = link.recv()
    handler = handler_from(*arguments)
    while True:
        if (fork := os.fork()) == 0:
            _take_calls(link, handler)
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        if (how := _ENDINGS.get(status)) is None:
            return
        link.send(("ended", how, 0))


def _take_calls(link: Connection, handler: Callable[..., Any]) -> NoReturn:
    try:
        os.dup2(1, 2)  # native code would log its warnings with the row's whole text
        most = psutil.Process().memory_info().vms + MAX_CHILD_BYTES
        set_limits({resource.RLIMIT_AS: most, resource.RLIMIT_CORE: 0})
        while True:
            seconds, arguments = link.recv()
            started = time.thread_time()
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                answer = "returned", handler(*arguments)
            except MemoryError:
                os._exit(errno.ENOMEM)  # what it has taken would count against the next call
            except Exception as error:
                answer = "raised", f"{type(error).__name__}: {excerpt(str(error))}"
            signal.setitimer(signal.ITIMER_PROF, 0)
            link.send((*answer, time.thread_time() - started))
    finally:
        os._exit(0)
