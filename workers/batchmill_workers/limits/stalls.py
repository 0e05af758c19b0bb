"""Tells work that hangs from work that is slow, by what its processes do meanwhile.

Time in which they sleep counts in full, and time in which they wait for a CPU hardly counts. Time
in which they compute counts for a part, because a hung CUDA or NCCL call keeps a CPU busy too.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

# How many times its limit a stall may last. Less cuts short a long step on a CPU, or a kernel's
# compile; more idles the GPUs of an engine that spins.
WHILE_WORKING = 4
AT_MOST = 100  # however busy the machine is
# Timers, heartbeats and logs stay below these.
_WORKING_CPUS = 0.1
_WORKING_BYTES_PER_SECOND = 1 << 20


class Effort(Struct, frozen=True):
    """What a process and its descendants did for a while."""

    cpus: float = 0  # how many they kept busy
    waiting: float = 0  # the largest share of the time that one of their threads waited for one
    bytes_per_second: float = 0  # read, written or newly held in memory


def stalled_share(effort: Effort) -> float:
    """How much of that while counts towards a stall."""
    unhindered = 1 - effort.waiting
    working = (
        effort.cpus > _WORKING_CPUS * unhindered
        or effort.bytes_per_second > _WORKING_BYTES_PER_SECOND
    )
    return max(unhindered / (WHILE_WORKING if working else 1), 1 / AT_MOST)


class _Thread(Struct, frozen=True):
    ran: float = 0  # seconds
    waited: float = 0  # for a CPU. A wait is added only once it has ended.
    runnable: bool = False


class Stall:
    """A stretch without progress, in this process and its descendants. Progress needs a new one."""

    def __init__(self) -> None:
        self.seconds = 0.0  # that count towards a limit
        self.bytes = 0  # that have been read, written or newly held in memory
        self._began = time.monotonic()
        self._looked: float | None = None
        self._threads: dict[int, _Thread] = {}
        self._most: dict[tuple[int, str], int] = {}

    def __str__(self) -> str:
        return f"no progress for {time.monotonic() - self._began:.0f} s"

    def extend(self, seconds: float) -> None:
        """Blocks. The caller says how long it slept, so time in which all was frozen is spared."""
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        threads, now = dict(_threads_of(processes)), time.monotonic()
        moved = 0
        for key, count in _byte_counts_of(processes):
            moved += max(count - self._most.get(key, 0), 0)
            self._most[key] = max(count, self._most.get(key, 0))
        if self._looked is not None:
            self.seconds += seconds * stalled_share(self._since(now - self._looked, threads, moved))
            self.bytes += moved
        self._threads, self._looked = threads, now

    def _since(self, elapsed: float, threads: dict[int, _Thread], moved: int) -> Effort:
        ran = waited = 0.0
        for id in threads.keys() - {threading.get_native_id()}:
            before, now = self._threads.get(id, _Thread()), threads[id]
            ran += now.ran - before.ran
            starved = now.runnable and now == before
            waited = max(waited, elapsed if starved else now.waited - before.waited)
        return Effort(ran / elapsed, min(waited / elapsed, 1), moved / elapsed)


def _threads_of(processes: list[psutil.Process]) -> Iterator[tuple[int, _Thread]]:
    """psutil tells neither a thread's state nor its waits."""
    for process in processes:
        with suppress(OSError):  # it has ended
            for folder in Path(f"/proc/{process.pid}/task").iterdir():
                with suppress(OSError, ValueError, IndexError):
                    yield int(folder.name), _thread_in(folder)


def _thread_in(folder: Path) -> _Thread:
    state, *fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    waited = 0.0
    with suppress(FileNotFoundError):  # some sandboxes keep no such count
        waited = int((folder / "schedstat").read_bytes().split()[1]) / 1e9
    ticks = int(fields[10]) + int(fields[11])  # utime and stime
    return _Thread(ticks / os.sysconf("SC_CLK_TCK"), waited, state == b"R")


def _byte_counts_of(processes: list[psutil.Process]) -> Iterator[tuple[tuple[int, str], int]]:
    """Memory shows what no disk does: a download's buffers, and files mapped over a network."""
    for process in processes:
        with suppress(psutil.Error, OSError, AttributeError):
            yield (process.pid, "memory"), process.memory_info().rss
            io = process.io_counters()
            yield (process.pid, "disk"), io.read_bytes + io.write_bytes
            if process.pid != os.getpid():  # ours would count these very looks
                yield (process.pid, "reads"), io.read_chars
