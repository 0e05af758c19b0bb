"""A program on the client's loop, whose caller reads and writes files on a thread of its own.

Rows go both ways by scratch disk, so the model waits neither for a part to be written nor for a
shard to be opened, and the rows that are to come can be counted early.
"""

import asyncio
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from batchmill.client.loop_thread import CLEANUP_SECONDS, LoopThread
from batchmill.client.open_batch import OpenBatch
from batchmill.client.program_rows import ProgramLines
from batchmill.processes import scratch_database
from batchmill.protocol import InputRow
from batchmill.submit import chunks_of

POLL_SECONDS = 0.05

OpenFor = Callable[[], AbstractAsyncContextManager[OpenBatch]]


class _Spool:
    """Pages that one thread puts, and another takes in the same order."""

    def __init__(self) -> None:
        self.rows = self.size = 0  # of those that it holds
        self._pages = scratch_database("CREATE TABLE pages (page)")
        self._lock = threading.Lock()

    def put(self, page: list[Any]) -> None:
        data = pickle.dumps(page, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            self._pages.execute("INSERT INTO pages VALUES (?)", (data,))
            self.rows, self.size = self.rows + len(page), self.size + len(data)

    def take(self) -> list[Any]:
        """Empty if there is none for now."""
        with self._lock:
            if not self.rows:
                return []
            first = self._pages.execute("SELECT rowid, page FROM pages ORDER BY rowid LIMIT 1")
            id, data = first.fetchone()
            self._pages.execute("DELETE FROM pages WHERE rowid = ?", (id,))
            page: list[Any] = pickle.loads(data)
            self.rows, self.size = self.rows - len(page), self.size - len(data)
        return page

    def close(self) -> None:
        with self._lock:
            self.rows = 0
            self._pages.close()


class SpooledProgram:
    def __init__(self, lines: ProgramLines, rows: Iterable[InputRow]) -> None:
        """The value of each row is a `Record`. Only `read` draws them."""
        self.lines = lines
        self.batch: OpenBatch | None = None  # once it is open
        self.rows_read = 0
        self.is_read = False
        self._chunks = chunks_of(rows)
        self._input, self._output = _Spool(), _Spool()
        self._work: Future[None] | None = None
        self._begun, self._ended = threading.Event(), threading.Event()

    def read(self, most_rows: float = float("inf"), most_bytes: float = float("inf")) -> int:
        """Read one more page, unless so much waits to begin already. Says how many rows it had."""
        if self.is_read or self._input.rows >= most_rows or self._input.size >= most_bytes:
            return 0
        if not (page := next(self._chunks, None)):
            self.is_read = True
            return 0
        self.rows_read += len(page)
        self._input.put(page)
        return len(page)

    def start(self, thread: LoopThread, open_batch: OpenFor) -> None:
        """Returns once the batch is open, or raises why it cannot be."""
        self._work = thread.start(self._run(open_batch))
        while not (self.batch or self.wait(POLL_SECONDS)):
            pass

    def wait(self, seconds: float) -> bool:
        """Whether every row has its lines. Raises whatever has ended the batch."""
        assert self._work
        if is_done := bool(wait([self._work], seconds).done):
            self._work.result()
        return is_done

    def results(self) -> Iterator[list[bytes]]:
        """The pages that are ready now, in the input's order."""
        left = self._output.rows
        while left > 0:
            left -= len(page := self._output.take())
            yield page

    def cancel(self) -> None:
        if self._work and self._work.cancel() and self._begun.is_set():
            self._ended.wait(CLEANUP_SECONDS)

    def close(self) -> None:
        self._input.close()
        self._output.close()

    async def _run(self, open_batch: OpenFor) -> None:
        self._begun.set()
        try:
            async with open_batch() as batch:
                self.batch = batch
                counting = asyncio.create_task(self._count(batch))
                try:
                    async with aclosing(self.lines.of(batch, self._pages(batch))) as ordered:
                        async for page in ordered:
                            self._output.put([each.data for each in page])
                finally:
                    counting.cancel()
        finally:
            self._ended.set()

    async def _count(self, batch: OpenBatch) -> None:
        while True:
            batch.expect(self.rows_read)
            await asyncio.sleep(POLL_SECONDS)

    async def _pages(self, batch: OpenBatch) -> AsyncIterator[list[InputRow]]:
        while True:
            is_last = self.is_read or batch.stopped
            if page := self._input.take():
                batch.expect(self.rows_read)
                yield page
            elif is_last:
                return
            else:
                await asyncio.sleep(POLL_SECONDS)
