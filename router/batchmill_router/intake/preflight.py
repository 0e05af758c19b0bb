"""Rendering and counting rows as a replica would, with no GPU.

That takes vLLM, which is slow to import and large, so a child process loads it while it is wanted.
The child runs nobody's rows. It forks for each owner, so rows that end a fork cost no one else a
wait, and nobody a new load.
"""

import asyncio
import os
import pickle
import resource
import select
import signal
import socket
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import psutil
from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.processes import ChildProcess, set_limits
from batchmill.protocol import BatchmillError, InvalidInput, Refusal, Row, RowError, ServiceError
from batchmill_router.intake.children import CHILD_BYTES, allow_cpu

if TYPE_CHECKING:
    from batchmill_workers.prompt import Planner

T = TypeVar("T")

LOAD_SECONDS = 600  # for a model's first rows, as its tokenizer may have to be fetched
JOB_SECONDS, JOB_CPU_SECONDS = 120, 20.0
IDLE_SECONDS = 600
FORKS = 4
PROMPT_CHARACTERS = 20_000
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # threads do not fork

Fork = tuple[asyncio.StreamReader, asyncio.StreamWriter]  # closing the writer ends it


class RenderedRow(Struct, frozen=True):
    prompt: str | None = None  # as the model sees it, or its start
    prompt_tokens: int | None = None
    error: RowError | None = None


class RenderedRows(Struct, frozen=True):
    context: int
    warnings: list[str]
    rows: list[RenderedRow]


class PreflightProcess:
    def __init__(self) -> None:
        self._child: ChildProcess | None = None
        self._forking = asyncio.Lock()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._working = asyncio.Semaphore(FORKS)
        self._busy = 0
        self._idle: dict[tuple[str, str], Fork] = {}  # by owner and model, the oldest first
        self._idling: asyncio.TimerHandle | None = None

    async def render(
        self, owner: str, model: str, config: ModelConfig, rows: list[Row]
    ) -> RenderedRows:
        return await self.run(owner, model, config, partial(_rendered_rows, rows))

    async def run(
        self, owner: str, model: str, config: ModelConfig, job: Callable[["Planner"], T]
    ) -> T:
        """`job` is pickled. Raises `ServiceError` if the model's files cannot be used here."""
        async with self._turns[owner], self._working:
            if self._idling:
                self._idling.cancel()
            self._busy += 1
            try:
                fork = self._idle.pop((owner, model), None)
                while self._busy + len(self._idle) > FORKS:
                    self._idle.pop(next(iter(self._idle)))[1].close()
                if not fork or fork[0].at_eof():  # a caller who leaves must not cut a load short
                    fork = await asyncio.shield(self._fork(model, config))
                reply: T | ServiceError = await _ask(fork, job)
                self._idle[owner, model] = fork
            finally:
                self._busy -= 1
                if not self._busy:
                    self._idling = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._end)
        if isinstance(reply, ServiceError):
            raise reply
        return reply

    async def close(self) -> None:
        self._end()

    def _end(self) -> None:
        while self._idle:
            self._idle.popitem()[1][1].close()
        if self._child:
            self._child.aclose()
        self._child = None

    async def _fork(self, model: str, config: ModelConfig) -> Fork:
        async with self._forking:
            if self._child is None or self._child.has_ended():
                self._child = ChildProcess(serve, environment=os.environ | _ENVIRONMENT)
            child = self._child
            try:
                async with asyncio.timeout(LOAD_SECONDS):
                    await child.send((model, config))
                    if failure := await child.receive():
                        raise ServiceError(failure)
                ours, theirs = socket.socketpair()
                with theirs:
                    send_handle(child.link, theirs.fileno(), child.pid)
            except (TimeoutError, EOFError, OSError):
                child.aclose()
                self._child = None
                raise ServiceError("its files did not load; the service's log has more") from None
        return await asyncio.open_unix_connection(sock=ours)


async def _ask(fork: Fork, job: object) -> Any:
    reader, writer = fork
    try:
        async with asyncio.timeout(JOB_SECONDS):
            writer.write(pickle.dumps((job, JOB_CPU_SECONDS)))
            size = int.from_bytes(await reader.readexactly(8))
            return pickle.loads(await reader.readexactly(size))
    except BaseException as error:
        writer.transport.abort()
        if isinstance(error, TimeoutError | EOFError | OSError):
            raise InvalidInput(
                f"this takes over {JOB_CPU_SECONDS:g} s of CPU time, {JOB_SECONDS} s in all, or "
                f"{CHILD_BYTES >> 30} GiB of memory; send less"
            ) from None
        raise


def serve(link: Connection) -> None:
    """The child's main."""
    os.dup2(2, 1)  # what vLLM prints belongs in the log
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks that have ended are cleared away
    from batchmill_workers.offline import Preflight

    models: dict[str, Preflight] = {}
    while True:
        model, config = link.recv()
        try:
            planner = models[model] = models.get(model) or Preflight(config)
        except BatchmillError as error:
            link.send(str(error))
            continue
        link.send(None)
        with socket.socket(fileno=recv_handle(link)) as theirs:
            if os.fork() == 0:
                link.close()
                _take_jobs(theirs, planner)


def _take_jobs(link: socket.socket, planner: "Planner") -> NoReturn:
    def end_with_link() -> None:
        (hangups := select.poll()).register(link, select.POLLHUP)
        hangups.poll()
        os._exit(0)

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        threading.Thread(target=end_with_link, daemon=True).start()
        most = psutil.Process().memory_info().vms + CHILD_BYTES
        set_limits({resource.RLIMIT_AS: most, resource.RLIMIT_CORE: 0})
        jobs = link.makefile("rb")
        while jobs.peek():
            job, seconds = pickle.load(jobs)
            allow_cpu(seconds)
            try:
                reply = pickle.dumps(job(planner))
            except BatchmillError as error:
                reply = pickle.dumps(ServiceError(str(error)))
            allow_cpu(0)
            link.sendall(len(reply).to_bytes(8) + reply)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _rendered_rows(rows: list[Row], planner: "Planner") -> RenderedRows:
    def rendered(row: Row) -> RenderedRow:
        try:
            prompt, tokens = planner.prompt_of(planner.plan(row))
        except Refusal as refusal:
            return RenderedRow(error=error_of(refusal))
        return RenderedRow(prompt[:PROMPT_CHARACTERS], tokens)

    warnings = list(planner.model.describe()["warnings"])
    return RenderedRows(planner.info.max_model_len, warnings, list(map(rendered, rows)))


def error_of(refusal: Refusal) -> RowError:
    return RowError(refusal.code, str(refusal), refusal.param, refusal.status)
