"""Runs a function in a new Python process, with a link for messages between the two.

multiprocessing's own processes either fork, which is unsafe with threads, or run the user's script
again.
"""

import asyncio
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any


class ChildProcess:
    """Blocking code uses `link` and `close`; asyncio uses `send`, `receive` and `aclose`.

    Either way, a child that has ended shows as `EOFError` or `OSError`. It is killed with this
    object, and if this process is killed first, it ends when it next uses its link.
    """

    def __init__(
        self,
        main: Callable[[Connection], None],
        *,
        environment: Mapping[str, str] = os.environ,
        cwd: str | None = None,
        limits: Mapping[int, int] | None = None,
        own_group: bool = False,
        quiet: bool = False,
    ) -> None:
        """`main` is a module's own function, and `limits` hold once that module is imported.

        With `own_group`, Ctrl-C does not reach the child, and killing it kills its forks too.
        Its standard output is dropped, and if it is `quiet`, its standard error as well.
        """
        code = (
            f"from {main.__module__} import {main.__name__} as main; "
            f"from {__name__} import run; run(main, {dict(limits or {})})"
        )
        # A relative entry would let the child import the files in its `cwd`.
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self.link, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                cwd=cwd,
                env={**environment, "PYTHONPATH": path},
                process_group=0 if own_group else None,
            )
        self.pid = self._process.pid
        self._own_group = own_group
        self._end = weakref.finalize(self, _end, self._process, own_group)
        # A slow child must not hold one of the threads that the event loop shares out.
        self._thread = ThreadPoolExecutor(1, "batchmill-child")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        """Does not block, and frees any thread that waits on the link."""
        _kill(self._process, self._own_group)

    def close(self) -> None:
        """Kills the child and waits for it. No other thread may be using the link."""
        self._end()
        self.link.close()

    async def send(self, message: object) -> None:
        await asyncio.wrap_future(self._thread.submit(self.link.send, message))

    async def receive(self) -> Any:
        """If this is cancelled or timed out, its message is lost, so close the child."""
        return await asyncio.wrap_future(self._thread.submit(self.link.recv))

    def aclose(self) -> Awaitable[None]:
        """The child is killed and cleared away even if nobody awaits this."""
        self.kill()
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(self.close)))


def _kill(process: subprocess.Popen[bytes], own_group: bool) -> None:
    if own_group and process.returncode is None:  # or its number may be another's by now
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _end(process: subprocess.Popen[bytes], own_group: bool) -> None:
    _kill(process, own_group)
    process.wait()


def run(main: Callable[[Connection], None], limits: Mapping[int, int]) -> None:
    """The child's side."""
    link = Connection(os.dup(0))
    # A program that the child starts must not inherit the link, and hold it open.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    set_limits(limits)
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):  # the parent has gone
        main(link)


def set_limits(limits: Mapping[int, int]) -> None:
    """For this process. Each key is one of the `RLIMIT_` numbers in `resource`."""
    import resource  # Windows has none, and the client must import there

    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (limit, limit))
