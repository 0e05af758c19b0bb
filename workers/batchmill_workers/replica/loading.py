"""A replica's load: `status` tells of it, and it fails if it makes no progress."""

import asyncio
import faulthandler
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
from huggingface_hub import constants
from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.protocol import BatchmillError, QueueUnavailable, ServiceError
from batchmill.store import Connection, fleet
from batchmill_workers.limits import WHILE_WORKING, Stall
from batchmill_workers.replica.worker import HEARTBEAT_SECONDS

T = TypeVar("T")

# Less could fail a load that waits for a hub, or for a kernel that another replica compiles.
MIN_STALL_SECONDS = 600
PROGRESS_BYTES = 64 << 20  # a replica that does nothing writes a few kB a second
_STDERR = 2


@asynccontextmanager
async def reporting_load(
    connection: Connection, info: fleet.ReplicaInfo
) -> AsyncIterator[Callable[[str], None]]:
    """Let `status` say that the model is loading, and then why it failed to, if it does.

    It gives a function that says what the load waits for.
    """
    ended = asyncio.Event()

    def tell_of_wait(cause: str) -> None:
        nonlocal info
        info = replace(info, failure=cause)

    async def repeat() -> None:
        while not ended.is_set():
            with suppress(QueueUnavailable):
                await fleet.heartbeat(connection, info, fleet.LOADING_SHOWN_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), HEARTBEAT_SECONDS)

    await fleet.register(connection, info, fleet.LOADING_SHOWN_SECONDS)
    repeating = asyncio.create_task(repeat())
    try:
        try:
            yield tell_of_wait
        finally:
            ended.set()
            await repeating
    except Exception as error:
        known = isinstance(error, BatchmillError)
        failure = str(error) if known else f"the model {info.model} did not load: {error!r}"
        failed = replace(info, state="failed", failure=failure)
        await fleet.heartbeat(connection, failed, fleet.FAILURE_SHOWN_SECONDS)
        raise
    with suppress(QueueUnavailable):  # or the model would count as failing once it has gone idle
        for other in (await fleet.read(connection)).replicas:
            if (other.state, other.model, other.service) == ("failed", info.model, info.service):
                await fleet.heartbeat(connection, other, seconds=0)


async def unless_stalled(load: Coroutine[Any, Any, T], config: ModelConfig) -> T:
    """Run a load for as long as it gets on. If it fails, so do the processes that it started."""
    limit = max(config.stall_seconds, MIN_STALL_SECONDS)
    others = set(psutil.Process().children(recursive=True))
    loading = asyncio.create_task(load)
    try:
        if stall := await _first_stall(loading, config, limit):
            raise ServiceError(
                f"the model {config.source} cannot load: it made {stall}; check the network, "
                f"the disk and the GPUs, or set `stall_seconds` above {limit:g}"
            )
        return loading.result()
    except BaseException:
        loading.cancel()
        # A thread cannot be stopped, but it is these that hold the GPUs' memory.
        for process in set(psutil.Process().children(recursive=True)) - others:
            with suppress(psutil.Error):
                process.kill()
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


async def _first_stall(
    loading: asyncio.Task[Any], config: ModelConfig, limit: float
) -> Stall | None:
    """None once the load has ended."""
    stall, downloads = Stall(), None
    while stall.seconds < limit:
        # Native code that hangs can hold the interpreter, and this watch with it. This timer needs
        # no interpreter to log each thread's stack and end the process.
        faulthandler.dump_traceback_later(limit * WHILE_WORKING, exit=True, file=_STDERR)
        if (await asyncio.wait([loading], timeout=HEARTBEAT_SECONDS))[0]:
            return None
        before, downloads = downloads, await asyncio.to_thread(_downloads, config)
        if downloads != before or stall.bytes >= PROGRESS_BYTES:
            stall = Stall()
        await asyncio.to_thread(stall.extend, HEARTBEAT_SECONDS)
    return None if loading.done() else stall


def _downloads(config: ModelConfig) -> set[tuple[Path, int, int]]:
    """Of replicas that share a cache, one downloads the weights while the others sleep."""
    found = set()
    for cache in {constants.HF_HUB_CACHE, config.engine.get("download_dir")} - {None}:
        with suppress(OSError):  # one has ended, which is progress too
            for file in Path(str(cache)).glob("models--*/blobs/*.incomplete"):
                about = file.stat()
                found.add((file, about.st_size, about.st_mtime_ns))
    return found
