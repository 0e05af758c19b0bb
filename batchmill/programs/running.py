"""Running a program on each row, as fast as the batch has room."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from batchmill.programs.failures import error_of, failure
from batchmill.programs.llm import LLM, Shared
from batchmill.programs.public import BatchCalls
from batchmill.programs.row_keys import RowKeys, values_digest
from batchmill.programs.row_work import RowWork
from batchmill.programs.rows import ProgramRow, RowOutcome
from batchmill.programs.threads import is_async
from batchmill.programs.time_slices import TimeSlices
from batchmill.protocol import InvalidInput, RowError, excerpt

Program = Callable[[dict[str, Any], LLM], Awaitable[Any]]

PAGE_ROWS = 1024  # while so many outcomes wait for the caller, no row begins
PAGE_SECONDS = 0.05  # how long an outcome waits for others to share its page
CLEANUP_SECONDS = 2  # for the `finally` of cancelled programs


def check_program(program: object) -> None:
    """Raise `InvalidInput` unless it is an async callable that takes a row and an `llm`."""
    name = f"`{getattr(program, '__name__', type(program).__name__)}`"
    form = "a program is a function such as `async def solve(row, llm)`"
    if inspect.iscoroutine(program):
        raise InvalidInput(f"{form}; give {name} itself, without calling it")
    if not callable(program):
        raise InvalidInput(f"{form}, and not a {type(program).__name__}")
    if inspect.isasyncgenfunction(program):
        raise InvalidInput(f"{form}, but {name} yields; return a list of dicts for several rows")
    if not (is_async(program) or is_async(inspect.unwrap(program))):
        raise InvalidInput(f"{form}, but {name} is not async")
    try:
        inspect.signature(program, follow_wrapped=False).bind("row", "llm")
    except TypeError as error:
        raise InvalidInput(f"{form}, but {name} cannot be called so: {error}") from None


async def run_program(
    batch: BatchCalls, program: Program, rows: AsyncIterator[list[ProgramRow]]
) -> AsyncGenerator[list[RowOutcome], None]:
    """Give one outcome for each row, in pages, as they finish. Closing this cancels the rest."""
    run = _ProgramRun(batch, program)
    feeding = asyncio.create_task(run.feed(rows))
    feeding.add_done_callback(lambda _: run.is_due.set())
    try:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PAGE_SECONDS):
                    await run.is_due.wait()
            if page := run.take_page():
                yield page
            if feeding.done():
                feeding.result()
                if run.is_drained:
                    return
    finally:
        feeding.cancel()
        await run.close(feeding)


class _ProgramRun:
    def __init__(self, batch: BatchCalls, program: Program) -> None:
        self.is_due = asyncio.Event()
        self._batch = batch
        self._program = program
        self._shared = Shared(program)
        self._slices = TimeSlices()
        self._open: dict[int, RowWork] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._outcomes: list[RowOutcome] = []
        self._is_taken = asyncio.Event()

    @property
    def is_drained(self) -> bool:
        return not self._open and not self._outcomes

    async def feed(self, pages: AsyncIterator[list[ProgramRow]]) -> None:
        row_keys = RowKeys() if self._batch.cache else None
        index = 0
        try:
            async for page in pages:
                keys = row_keys.of(page) if row_keys else None
                room = 0
                for at, row in enumerate(page):
                    room = (room or await self._room()) - 1
                    self._begin(index, row, keys[at] if keys else index.to_bytes(8))
                    index += 1
        finally:
            if row_keys:
                row_keys.close()

    def take_page(self) -> list[RowOutcome]:
        if stopped := self._batch.stopped:  # a row that waits on a tool would never hear of it
            self._cancel_rows(stopped)
        page, self._outcomes = self._outcomes, []
        self.is_due.clear()
        self._is_taken.set()
        return page

    async def close(self, feeding: "asyncio.Task[None]") -> None:
        self._cancel_rows(RowError("batch_cancelled", "the program was interrupted"))
        self._shared.threads.close()
        await asyncio.wait([feeding, *self._tasks.values()], timeout=CLEANUP_SECONDS)

    async def _room(self) -> int:
        await asyncio.sleep(0)  # the rows that have just begun make their first calls
        while len(self._outcomes) >= PAGE_ROWS:
            self._is_taken.clear()
            await self._is_taken.wait()
        return await self._batch.room()

    def _begin(self, index: int, row: ProgramRow, key: bytes) -> None:
        if stopped := self._batch.stopped:
            self._add(RowOutcome(index, [], row.error or stopped))
            return
        values = values_digest(row.values) if row.id is not None and self._batch.cache else b""
        conversation = self._batch.conversation(key, line=row.line, file=row.file)
        work = RowWork(conversation, values, self._slices)
        self._open[index] = work
        if row.error:
            self._end(index, [], row.error)
        else:
            self._tasks[index] = asyncio.create_task(self._run(index, row, work))

    async def _run(self, index: int, row: ProgramRow, work: RowWork) -> None:
        try:
            await self._slices.wait()
            returned = await self._program(dict(row.values), LLM(work, self._shared))
            self._end(index, *_lines_in(row, returned))
        except BaseException as raised:
            if index in self._open:
                self._end(index, [], error_of(row, raised))
            is_main = threading.current_thread() is threading.main_thread()
            if isinstance(raised, KeyboardInterrupt) and is_main:  # only there is it a person's
                raise
        finally:
            del self._tasks[index]

    def _cancel_rows(self, error: RowError) -> None:
        for index in list(self._open):
            if task := self._tasks.get(index):
                task.cancel()
            self._end(index, [], error)

    def _end(self, index: int, lines: list[dict[str, Any]], error: RowError | None) -> None:
        if not (work := self._open.pop(index, None)):  # it has outlived its cancellation
            return
        if stopped := self._batch.stopped:
            lines, error = [], stopped
        work.end(failed=error is not None)
        flags = tuple(sorted(work.flags))
        self._add(RowOutcome(index, lines, error, work.calls, work.usage, flags))

    def _add(self, outcome: RowOutcome) -> None:
        self._outcomes.append(outcome)
        if len(self._outcomes) >= PAGE_ROWS or not self._open:
            self.is_due.set()


def _lines_in(row: ProgramRow, returned: object) -> tuple[list[dict[str, Any]], RowError | None]:
    if returned is None:
        return [], None
    lines: Sequence[Any] = returned if isinstance(returned, list | tuple) else [returned]
    for line in lines:
        if not isinstance(line, Mapping):
            what = f"a {type(returned).__name__} with " * (lines is returned)
            advice = "; is an `await` missing?" * inspect.isawaitable(line)
            return [], failure(
                row,
                f"the program returned {what}a value of the type {type(line).__name__}; it must "
                f"return a dict of new columns, a list of such dicts, or None{advice}",
            )
        for name in line:
            if not isinstance(name, str):
                cause = f"the program returned the key {excerpt(repr(name))}"
                return [], failure(row, f"{cause}, and a column's name must be a text")
    return [dict(line) for line in lines], None
