"""Rendering and counting rows as a replica would, with no GPU.

That takes vLLM, which is slow to import and large, so a child process does it while it is wanted.
"""

import asyncio
import os
import pickle
import sys
from contextlib import suppress
from functools import partial

from msgspec import Struct

from batchmill.config import ModelConfig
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
        self._child: asyncio.subprocess.Process | None = None
        self._loaded: set[str] = set()
        self._lock = asyncio.Lock()
        self._idling: asyncio.TimerHandle | None = None

    async def render(self, model: str, config: ModelConfig, rows: list[Row]) -> RenderedRows:
        """Raises `ServiceError` if the model's files cannot be used here."""
        async with self._lock:
            if self._idling:
                self._idling.cancel()
            try:
                async with asyncio.timeout(
                    CHECK_SECONDS if model in self._loaded else LOAD_SECONDS
                ):
                    reply = await self._ask(pickle.dumps((model, config, rows)))
            except BaseException as error:
                self._kill()
                if isinstance(error, TimeoutError | asyncio.IncompleteReadError | ConnectionError):
                    raise ServiceError("the check took too long, or too much memory") from None
                raise
            self._idling = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._kill)
            if isinstance(reply, str):
                raise ServiceError(reply)
            self._loaded.add(model)
            return reply

    async def close(self) -> None:
        child = self._child
        self._kill()
        if child:
            await child.wait()

    async def _ask(self, question: bytes) -> RenderedRows | str:
        if self._child is None or self._child.returncode is not None:
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            )
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(question)
        await self._child.stdin.drain()
        size = int.from_bytes(await self._child.stdout.readexactly(8))
        reply: RenderedRows | str = pickle.loads(await self._child.stdout.readexactly(size))
        return reply

    def _kill(self) -> None:
        if self._child:
            with suppress(ProcessLookupError):
                self._child.kill()
        self._child = None
        self._loaded.clear()


def serve() -> None:
    """The child's main. It ends with its standard input."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from batchmill_workers.offline import Preflight

    def rendered(preflight: Preflight, row: Row) -> RenderedRow:
        try:
            prompt, tokens = preflight.prompt_of(preflight.plan(row))
        except Refusal as refusal:
            return RenderedRow(error=error_of(refusal))
        return RenderedRow(prompt[:PROMPT_CHARACTERS], tokens)

    models: dict[str, Preflight] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        model, config, rows = pickle.load(sys.stdin.buffer)
        try:
            preflight = models[model] = models.get(model) or Preflight(config)
            warnings = list(preflight.model.describe()["warnings"])
            each = list(map(partial(rendered, preflight), rows))
            packed = pickle.dumps(RenderedRows(preflight.info.max_model_len, warnings, each))
        except BatchmillError as error:
            packed = pickle.dumps(str(error))
        replies.write(len(packed).to_bytes(8) + packed)
        replies.flush()


def error_of(refusal: Refusal) -> RowError:
    return RowError(refusal.code, str(refusal), refusal.param, refusal.status)
