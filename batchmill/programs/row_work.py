"""One row's calls and steps: what they have cost, and that none outlasts the row."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from batchmill.programs.public import RowCalls
from batchmill.programs.time_slices import TimeSlices
from batchmill.protocol import AnswerType, Result, RowFailed, Usage

_ENDED = "this `llm` belongs to a row that has ended"
_NO_USAGE = Usage()


class RowWork:
    def __init__(self, conversation: RowCalls, values_digest: bytes, slices: TimeSlices) -> None:
        self.values_digest = values_digest  # empty unless the row is recorded under its id
        self.calls = 0
        self.usage = _NO_USAGE
        self.flags: set[str] = set()
        self._conversation = conversation
        self._slices = slices
        self._waiting: list[asyncio.Task[Any] | None] = []
        self._has_ended = False

    async def call(self, request: Mapping[str, Any], judge: AnswerType | None = None) -> Result:
        task = self._enter()
        try:
            result = await self._conversation.call(request, schema=judge)
            await self._slices.wait()
        except RowFailed:
            self.calls += 1
            raise
        finally:
            self._waiting.remove(task)
        self.calls += 1
        self.usage = result.usage if self.usage is _NO_USAGE else self.usage + result.usage
        self.flags.update(result.flags)
        return result

    async def step(
        self, name: str, arguments: bytes, compute: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        task = self._enter()
        try:
            value = await self._conversation.step(name, arguments, compute)
            await self._slices.wait()
            return value
        finally:
            self._waiting.remove(task)

    def end(self, *, failed: bool) -> None:
        """Cancel the tasks that the program has left waiting, such as those of a failed gather."""
        self._has_ended = True
        for task in filter(None, self._waiting):
            task.cancel(_ENDED)
        self._conversation.end(failed=failed)

    def _enter(self) -> "asyncio.Task[Any] | None":
        if self._has_ended:  # not an `Exception`, which a loop of retries would swallow
            raise asyncio.CancelledError(_ENDED)
        self._waiting.append(task := asyncio.current_task())
        return task
