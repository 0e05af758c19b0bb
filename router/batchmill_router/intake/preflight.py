"""Rendering and counting rows as a replica would, with no GPU.

That takes vLLM, which is slow to import and large, so a child process does it while it is wanted.
"""

import asyncio
import os
from collections.abc import Awaitable
from multiprocessing.connection import Connection

from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.processes import ChildProcess
from batchmill.protocol import BatchmillError, Refusal, Row, RowError, ServiceError

LOAD_SECONDS = 120  # for a model's first rows, as its tokenizer may have to be fetched
CHECK_SECONDS = 20
IDLE_SECONDS = 600
PROMPT_CHARACTERS = 20_000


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
        self._loaded: set[str] = set()
        self._lock = asyncio.Lock()
        self._idling: asyncio.TimerHandle | None = None

    async def render(self, model: str, config: ModelConfig, rows: list[Row]) -> RenderedRows:
        """Raises `ServiceError` if the model's files cannot be used here."""
        async with self._lock:
            if self._idling:
                self._idling.cancel()
            if self._child is None or self._child.has_ended():
                self._kill()
                self._child = ChildProcess(serve, environment=os.environ | {"OMP_NUM_THREADS": "1"})
            child, seconds = self._child, CHECK_SECONDS if model in self._loaded else LOAD_SECONDS
            try:
                async with asyncio.timeout(seconds):
                    await child.send((model, config, rows))
                    reply: RenderedRows | str = await child.receive()
            except BaseException as error:
                self._kill()
                if isinstance(error, TimeoutError | EOFError | OSError):
                    raise ServiceError("the check took too long, or too much memory") from None
                raise
            self._idling = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._kill)
            if isinstance(reply, str):
                raise ServiceError(reply)
            self._loaded.add(model)
            return reply

    async def close(self) -> None:
        if ending := self._kill():
            await ending

    def _kill(self) -> Awaitable[None] | None:
        child, self._child = self._child, None
        self._loaded.clear()
        return child.aclose() if child else None


def serve(link: Connection) -> None:
    """The child's main."""
    os.dup2(2, 1)  # what vLLM prints belongs in the log
    from batchmill_workers.offline import Preflight

    def rendered(preflight: Preflight, row: Row) -> RenderedRow:
        try:
            prompt, tokens = preflight.prompt_of(preflight.plan(row))
        except Refusal as refusal:
            return RenderedRow(error=error_of(refusal))
        return RenderedRow(prompt[:PROMPT_CHARACTERS], tokens)

    models: dict[str, Preflight] = {}
    while True:
        model, config, rows = link.recv()
        try:
            preflight = models[model] = models.get(model) or Preflight(config)
            warnings = list(preflight.model.describe()["warnings"])
            each = [rendered(preflight, row) for row in rows]
            link.send(RenderedRows(preflight.info.max_model_len, warnings, each))
        except BatchmillError as error:
            link.send(str(error))


def error_of(refusal: Refusal) -> RowError:
    return RowError(refusal.code, str(refusal), refusal.param, refusal.status)
