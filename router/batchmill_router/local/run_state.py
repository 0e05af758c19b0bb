"""The state folder of `run`: its queue, with the cache of answers, and a note on each output.

Runs that follow each other use one queue. One that finds it in use takes another, and each run
first copies the answers that the other queues have and its own lacks.
"""

import asyncio
import fcntl
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.client import RunName
from batchmill.config import SOCKET_NAME, HttpConfig, ModelConfig, ServiceConfig, socket_url
from batchmill.protocol import (
    DEFAULT_OWNER,
    InvalidInput,
    ModelIdentity,
    QueueUnavailable,
    ServiceError,
)
from batchmill.store import (
    CacheWriter,
    Connection,
    StoredCache,
    batches,
    create_cache,
    entries_from,
    writing,
)
from batchmill_router.local import format_1_runs
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.service import local_service
from batchmill_router.local.starting import announcing_start
from batchmill_router.local.state_dir import acquire, locked, prepared

RUN_CACHE = "run"
ENDING_SECONDS = 60
WAIT_SECONDS = 0.5
_MIGRATED, _SPENT = "migrated", "it has nothing else"  # a file in a queue of format 1, and its text
_COPIED = "copied.json"  # in a queue's folder: a segment of another -> the blocks that it has of it


class LastRun(Struct, frozen=True):
    """The note on an output."""

    job: str  # stands for its input and its model
    queue: str  # the name of a subfolder
    output: str  # the label of its batches; empty in format 1, where each job has its own queue

    @property
    def name(self) -> RunName:
        return RunName(self.output, self.job if self.output else "")


class RunQueue(Struct, frozen=True):
    url: str
    ray: LocalRay
    folder: Path
    config: ServiceConfig

    def announced(self) -> AbstractContextManager[None]:
        """Meanwhile the queue knows the names of the models, as if their service were starting."""
        return announcing_start(self.url, self.config)


class RunState:
    def __init__(self, root: Path) -> None:
        self._root = root

    def last_run(self, job: str | None = None) -> LastRun:
        """Of this job, or of any."""
        runs = {
            mark: LastRun(mark.parent.name.rpartition("-")[0], mark.parent.name, "")
            for mark in self._root.glob(f"run-*/{format_1_runs.LAST_USED}")
        }
        runs |= {note: run for note in self._root.glob("outputs/*.json") if (run := _read(note))}
        if not (marks := [mark for mark, run in runs.items() if job in (None, run.job)]):
            which = " of this input and model to retry" if job else ""
            raise InvalidInput(f"{self._root} has no run{which}")
        return runs[max(marks, key=lambda mark: mark.stat().st_mtime_ns)]

    @contextmanager
    def reopened(
        self,
        run: LastRun,
        models: dict[str, ModelConfig],
        http: HttpConfig | None = None,
        on_wait: Callable[[], object] = lambda: None,
    ) -> Iterator[RunQueue]:
        """Its batch is in one queue only, so this waits for any run that is using that."""
        folder = self._root / run.queue
        with ExitStack() as stack:
            for tries in count():
                with self._starting():
                    if _is_free(folder):
                        queue = stack.enter_context(_opened(folder, models, http))
                        break
                if not tries:
                    on_wait()
                time.sleep(WAIT_SECONDS)
            (folder / _MIGRATED).unlink(missing_ok=True)  # since a retry adds to it
            yield queue

    @contextmanager
    def started(
        self,
        job: str,
        output: str | None,
        identity: ModelIdentity,
        models: dict[str, ModelConfig],
        http: HttpConfig | None = None,
    ) -> Iterator[RunQueue]:
        """A queue whose cache has all of the folder's answers. No other run can take `output`."""
        with ExitStack() as stack:
            with self._starting():
                if output:
                    acquire(
                        stack.enter_context(self._note(output).open("a")), self._root, seconds=0
                    )
                    stack.callback(self._remove_migrated, job, output)  # once Redis has stopped
                folder = self._free_queue(_read(self._note(output)) if output else None)
                queue = stack.enter_context(_opened(folder, models, http))
                asyncio.run(self._gather(queue, job, identity))
            yield queue

    def take_queues_of(self, other: "RunState") -> None:
        """Move them here, but for any that is in use. The next start copies their answers."""
        if not any(other._root.glob("queue-*")):
            return
        names = (self._root / f"queue-{number}" for number in count(1))
        # Two may take each other's, so the locks come in one order.
        first, second = sorted([self, other], key=lambda state: state._root)
        with first._starting(), second._starting():
            for folder in filter(_is_free, sorted(other._root.glob("queue-*"))):
                folder.rename(next(name for name in names if not name.exists()))

    def note(self, run: LastRun) -> None:
        """For when its batch has been published."""
        self._note(run.output).write_bytes(msgspec.json.encode(run))

    def _note(self, output: str) -> Path:
        return self._root / "outputs" / f"{output}.json"

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """One run at a time chooses a queue, and looks into the others."""
        with (prepared(self._root / "outputs") / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _free_queue(self, last: LastRun | None) -> Path:
        if last and _is_free(self._root / last.queue):
            return self._root / last.queue
        return next(filter(_is_free, (self._root / f"queue-{number}" for number in count(1))))

    async def _gather(self, queue: RunQueue, job: str, identity: ModelIdentity) -> None:
        others = [each for each in self._root.glob("queue-*") if each.name != queue.folder.name]
        old = [f for f in format_1_runs.folders_of(self._root, job) if not (f / _MIGRATED).exists()]
        if not (others or old):
            return
        connection = Connection(queue.url)
        try:
            cache = await create_cache(connection, DEFAULT_OWNER, RUN_CACHE)
            async with writing(connection, cache, waits=True) as writer:
                for folder in old:
                    with _opened(folder, {}) as source:
                        is_spent = await format_1_runs.migrate(source.url, job, identity, writer)
                    (folder / _MIGRATED).write_text(_SPENT * is_spent)
                with _copied_blocks(queue.folder / _COPIED) as copied:
                    for folder in others:
                        await _copy_from(folder, copied, writer)
        finally:
            await connection.close()

    def _remove_migrated(self, job: str, output: str) -> None:
        """Until a new batch has taken its place, the last one there can still be retried."""
        if (last := _read(self._note(output))) and last.job == job:
            for folder in format_1_runs.folders_of(self._root, job):
                if (mark := folder / _MIGRATED).exists() and mark.read_text() == _SPENT:
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _opened(
    folder: Path, models: dict[str, ModelConfig], http: HttpConfig | None = None
) -> Iterator[RunQueue]:
    config = ServiceConfig(models, storage=str(folder.resolve() / "storage"), http=http)
    with local_service(config, folder, storage_id="state folder") as (url, ray):
        yield RunQueue(url, ray, folder, config)


def _read(note: Path) -> LastRun | None:
    """A run that was stopped early has left it empty."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(note.read_bytes(), type=LastRun)
    return None


def _is_free(folder: Path) -> bool:
    prepared(folder)
    with suppress(ServiceError), locked(folder):
        return True
    return False


@contextmanager
def _copied_blocks(note: Path) -> Iterator[dict[str, int]]:
    copied = msgspec.json.decode(note.read_bytes()) if note.exists() else {}
    try:
        yield copied
    finally:
        (new := note.with_suffix(".new")).write_bytes(msgspec.json.encode(copied))
        new.replace(note)


async def _copy_from(folder: Path, copied: dict[str, int], writer: CacheWriter) -> None:
    give_up = time.monotonic() + ENDING_SECONDS
    while not _is_free(folder):
        try:
            return await _copy(socket_url((folder / SOCKET_NAME).resolve()), False, copied, writer)
        except QueueUnavailable:  # as when its run is just ending
            if time.monotonic() > give_up:
                raise
        await asyncio.sleep(WAIT_SECONDS)
    with _opened(folder, {}) as source:
        await _copy(source.url, True, copied, writer)


async def _copy(url: str, is_idle: bool, copied: dict[str, int], writer: CacheWriter) -> None:
    connection = Connection(url, reconnect_seconds=0)
    try:
        async for batch in batches.listed(connection):
            if is_idle and batch.cache == RUN_CACHE:  # only an ended batch gives all that it has
                await batches.cancel(connection, batch.id)
        cache = StoredCache(connection, DEFAULT_OWNER, RUN_CACHE)
        for segment in reversed(
            [each for each in await cache.segments() if not each.origin.copied]
        ):
            origin, writer.request = replace(segment.origin, copied=True), segment.request
            for block in range(copied.get(segment.id, 0), segment.blocks):
                for entry in entries_from(await cache.read(segment.id, str(block))):
                    writer.add(origin, entry)
                if writer.is_full or block == segment.blocks - 1:
                    await writer.flush()
            copied[segment.id] = segment.blocks
    finally:
        await connection.close()
