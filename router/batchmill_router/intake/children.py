"""Child processes for the work whose cost an owner's file or template chooses."""

import asyncio
import resource
import shutil
import signal
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from multiprocessing.connection import Connection as Link
from pathlib import Path
from typing import Any, Literal

import psutil

from batchmill.processes import ChildProcess
from batchmill.protocol import BatchmillError, InvalidInput

Job = Literal["validate", "look", "export"]

# That run at once. A look at a file, for which someone waits, does not queue behind whole files.
FOR_ONE_OWNER: dict[Job, int] = {"validate": 2, "look": 1, "export": 2}
FOR_ALL = 8  # of each job
CHILD_BYTES, OWNER_BYTES = 2 << 30, 3 << 30  # of memory, for one child and for all of an owner's
WATCH_SECONDS = 0.2
FROZEN_SECONDS = 3600  # of silence, for a child that uses no CPU time either


class CappedChild:
    def __init__(self, process: ChildProcess) -> None:
        self.process = process

    async def _tell(self, message: object) -> None:
        with suppress(OSError):  # it has ended, which the next `ask` finds
            await self.process.send(message)

    async def ask(self, *messages: object) -> Any:
        """Its next message. One that is an error is raised."""
        try:
            async with asyncio.timeout(FROZEN_SECONDS):
                for message in messages:
                    await self._tell(message)
                reply = await self.process.receive()
        except (TimeoutError, EOFError, OSError):
            raise InvalidInput(
                "this takes too long for its rows, or more than the service gives an owner: "
                f"{CHILD_BYTES >> 30} GiB of memory a job, and half of the free disk; split it"
            ) from None
        if isinstance(reply, BatchmillError):
            raise reply
        return reply

    @property
    def memory(self) -> int:
        with suppress(psutil.Error):
            return int(psutil.Process(self.process.pid).memory_info().rss)
        return 0


class Children:
    def __init__(self) -> None:
        self._for_all = {job: asyncio.Semaphore(FOR_ALL) for job in FOR_ONE_OWNER}
        self._for_owner: dict[tuple[str, Job], asyncio.Semaphore] = {}
        self._running: defaultdict[str, set[CappedChild]] = defaultdict(set)
        self._folders: defaultdict[str, set[str]] = defaultdict(set)

    @contextmanager
    def scratch_folder(self, owner: str) -> Iterator[str]:
        """For a child. What it leaves there counts against the owner until the block ends."""
        with tempfile.TemporaryDirectory(prefix="batchmill-", ignore_cleanup_errors=True) as folder:
            self._folders[owner].add(folder)
            try:
                yield folder
            finally:
                self._folders[owner].remove(folder)

    @asynccontextmanager
    async def turn(self, owner: str, job: Job) -> AsyncIterator[None]:
        own = self._for_owner.setdefault((owner, job), asyncio.Semaphore(FOR_ONE_OWNER[job]))
        async with own, self._for_all[job]:
            yield

    @asynccontextmanager
    async def started(
        self, owner: str, main: Callable[[Link], None], folder: str, file_bytes: int = 1 << 62
    ) -> AsyncIterator[CappedChild]:
        """It has none of the service's secrets, and is killed when the block ends."""
        limits = {
            resource.RLIMIT_DATA: CHILD_BYTES,
            resource.RLIMIT_FSIZE: min(file_bytes, shutil.disk_usage(folder).free // 2),
            resource.RLIMIT_CORE: 0,
        }
        environment = {"TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        process = ChildProcess(main, environment=environment, cwd=folder, limits=limits)
        self._running[owner].add(child := CappedChild(process))
        watching = asyncio.create_task(self._watch(owner, child, folder))
        try:
            yield child
        finally:
            watching.cancel()
            self._running[owner].remove(child)
            await process.aclose()

    async def _watch(self, owner: str, child: CappedChild, folder: str) -> None:
        """When an owner's children take too much memory together, the largest goes."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            sizes = {each: each.memory for each in self._running[owner]}
            is_over = sum(sizes.values()) > OWNER_BYTES and sizes[child] == max(sizes.values())
            written = sum(map(_bytes_in, tuple(self._folders[owner])))
            if is_over or written > shutil.disk_usage(folder).free:
                child.process.kill()


def _bytes_in(folder: str) -> int:
    with suppress(OSError):  # a file went while it was listed
        return sum(each.stat().st_size for each in Path(folder).rglob("*"))
    return 0


def allow_cpu(seconds: float) -> None:
    """In a child: end it after so much more CPU time, which a busy machine does not use up."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
