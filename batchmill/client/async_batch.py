"""A handle on a batch. `Batch` runs this same code for programs without an event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from os import PathLike, fspath
from typing import Any

from msgspec import msgpack

from batchmill.client.export import Export, Exported, Facets, Wait
from batchmill.client.loop_thread import in_own_thread
from batchmill.client.mapping import REFRESH_SECONDS, RowBar, TableJob
from batchmill.follow import (
    CHOOSING,
    BatchWaiter,
    Pages,
    Rendered,
    Rendering,
    Reparse,
    Status,
    as_committed,
    check_measured,
    in_input_order,
)
from batchmill.inputs import AnswerColumns, columns_in
from batchmill.outputs import (
    ResultWriter,
    TableForm,
    check_writable,
    is_table,
    output_path,
    packed_lines,
)
from batchmill.processes import ProcessPool
from batchmill.protocol import (
    AnswerType,
    BatchNotFound,
    Result,
    RowFilter,
    StoredResult,
    WrongState,
    check_priority,
    result_of,
)
from batchmill.quality import DEFAULT_AGREE, check_escalation, is_escalated, next_step
from batchmill.store import RetryOrder, Verification
from batchmill.submit import checked_overrides
from batchmill.transport import Transport

POLL_SECONDS = 0.2

_decode = msgpack.Decoder(StoredResult).decode


class AsyncBatch:
    """A handle on a batch. It holds no state, so any process can make one from the id."""

    def __init__(
        self, transport: Transport, waiter: BatchWaiter, id: str, judge: AnswerType | None = None
    ) -> None:
        self._transport = transport
        self._waiter = waiter
        self._judge = judge
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncBatch({self.id!r})"

    async def status(self) -> Status:
        return await self._transport.status(self.id)

    async def wait(self, timeout: float | None = None) -> Status:
        """Wait until the batch has ended. A TimeoutError leaves it running."""
        give_up = None if timeout is None else time.monotonic() + timeout
        while True:  # a retry can start it again between its end and the next look
            with self._waiter.expect(self.id) as ended:
                status = await self.status()
                if status.done:
                    return status
                left = None if give_up is None else give_up - time.monotonic()
                if left is not None and left <= 0:
                    why = f": {status.waiting}" if status.waiting else ""
                    raise TimeoutError(f"{self.id} did not finish in {timeout} s{why}")
                await asyncio.wait([ended], timeout=left)
            if ended.done() and (error := ended.result()):
                raise error

    def results(
        self,
        *,
        wait: bool = True,
        where: Facets = None,
        text: str | None = None,
        confidence_below: float | None = None,
    ) -> AsyncIterator[Result]:
        """As `Batch.results`."""
        wanted = RowFilter.of(where, text, confidence_below)
        return _results(self._ordered(wait, wanted), self._judge)

    async def write(
        self,
        path: str | PathLike[str],
        *,
        wait: Wait = True,
        where: Facets = None,
        text: str | None = None,
        confidence_below: float | None = None,
        columns: str | Sequence[str] | None = None,
        raw: bool = False,
        live: bool = False,
        on_rows: Callable[[int], object] | None = None,
        writer: str | None = None,
        reparse: Reparse | None = None,
    ) -> Exported:
        """Write what `results` gives to a .jsonl, .csv, .tsv or .parquet file, whole or not at all.

        A table has only the `columns`, in their order, if any are named.
        `raw` adds each choice's raw text. With `live`, JSON lines are written as they finish.
        `on_rows` is told how many more have been written. A function as `wait` does the waiting,
        a moment at each call. A `writer` that gives its name takes over the unfinished file that
        it left when it was killed. `reparse` is given each stored result, and may replace it.
        `AsyncBatch` calls `wait` and `on_rows` on a thread.
        """
        export = Export.among(locals())
        with ProcessPool() as pool:
            file, pages = await self._to_write(export, pool)
            return await in_own_thread(partial(export.write, file, pool), pages)

    async def summary(self) -> dict[str, int]:
        """How many rows have each facet, such as `flag:truncated` or `label:answer=spam`."""
        if not (await self._validated(wait=False)).has_rows:
            return {}
        return (await self._transport.summary(self.id)).facets

    async def verify(self) -> Verification:
        """Read all that is stored of the batch, and find what is damaged."""
        return await self._transport.verify(self.id)

    def as_completed(self) -> AsyncIterator[Result]:
        """A result for every row, as they finish."""
        return _results(self._pages(wait=True), self._judge)

    async def cancel(self) -> Status:
        """Stop the batch. Finished rows keep their results; the rest get `batch_cancelled`."""
        await self._transport.cancel(self.id)
        return await self.status()

    async def pause(self) -> Status:
        """Start no more rows until `resume`. Those that have begun finish."""
        await self._transport.pause(self.id, True)
        return await self.status()

    async def resume(self) -> Status:
        await self._transport.pause(self.id, False)
        return await self.status()

    async def set_priority(self, priority: int) -> Status:
        check_priority(priority)
        await self._transport.prioritize(self.id, priority)
        return await self.status()

    async def retry(
        self,
        *,
        where: Facets = None,
        text: str | None = None,
        flags: Sequence[str] = (),
        overrides: Mapping[str, Any] | None = None,
        confidence_below: float | None = None,
        model: str | None = None,
    ) -> Status:
        """Rerun the failed rows, or else those that `results` would give for the same options.

        With `flags` or `confidence_below`, only the choices that have one of the flags or a lower
        confidence run. Rows that never finished run too, so this also resumes a paused, cancelled
        or expired batch. `overrides` and `model` stay with the rows that run, and with no others.
        """
        wanted = RowFilter.of(where, text, confidence_below, flags)
        return await self._retry(RetryOrder(wanted, checked_overrides(overrides, model)))

    async def escalate(
        self, model: str, *, agree: float = DEFAULT_AGREE, wait: bool = True
    ) -> Status:
        """Have a larger `model` answer a sample, and then the rows that are too doubtful.

        The share `agree` of all labels is then that model's, with a probability of 95%. A batch
        that was stopped resumes. With `wait=False` only the next step begins, so call it again
        at each end until `status.escalation.done`.
        """
        check_escalation(model, agree)
        status = await self._taken_up(with_retries=True)
        while not is_escalated(status := await self.wait() if wait else status, model, agree):
            if status.state == "completed":
                results = _results(self._pages(wait=False), None)
                step = await next_step(status, results, model, agree)
                status = await self._retry(RetryOrder.escalating(step))
            elif status.done:
                raise WrongState(f"{self.id} is {status.state}; escalating it again resumes")
            if not wait:
                break
        return status

    async def delete(self) -> None:
        """Stop the batch and remove it with its results. Its tokens stay in the ledger."""
        await self.status()
        await self._transport.delete(self.id)

    async def _retry(self, order: RetryOrder) -> Status:
        await self._transport.retry(self.id, order)
        while (status := await self.status()).waiting == CHOOSING:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        return status

    async def _columns(self) -> AnswerColumns:
        escalated = (await self.status()).escalated > 0
        return columns_in(await self._transport.labels(self.id), escalated)

    async def _beside(self, job: TableJob) -> Any:
        status, columns = await self.status(), await self._columns()
        form = TableForm(columns, typed=True, with_input=False, judge=self._judge)
        with ProcessPool() as pool:
            pages = self._pages(True, Rendering(partial(packed_lines, form)), pool)
            return await job.joined(status, form, pages, pool)

    async def _watched(self) -> Status:
        """Its status at its end, with a progress bar until then."""
        with closing(RowBar(await self.status())) as bar:
            while not (status := bar.show(await self.status())).done:
                with suppress(TimeoutError):
                    await self.wait(REFRESH_SECONDS)
        return status

    async def _taken_up(self, with_retries: bool = False) -> Status:
        """A batch that is found again may have been stopped. Rows that a stopped retry did not get
        to have their earlier answers, and run only `with_retries`."""
        status = await self.status()
        is_stopped = status.state in ("paused", *["cancelled", "expired"] * with_retries)
        return await self.retry() if status.cancelled or is_stopped else status

    async def _to_write(self, export: Export, pool: ProcessPool) -> tuple[ResultWriter, Pages]:
        wanted = RowFilter.of(export.where, export.text, export.confidence_below)
        chosen = [export.columns] if isinstance(export.columns, str) else [*(export.columns or ())]
        check_writable(path := output_path(fspath(export.path)), chosen)
        check_measured(await self._validated(wait := bool(export.wait)), wanted)
        file = ResultWriter(path, await self._columns(), export.raw, self._judge, chosen=chosen)
        rendering = Rendering(file.render, wanted, export.reparse)
        if export.live and not is_table(path):
            return file, self._pages(wait, rendering, pool)
        pages = self._pages(wait, rendering, pool, when_sealed=callable(export.wait))
        return file, self._in_order(pages, wanted)

    async def _ordered(self, wait: bool, wanted: RowFilter | None) -> Pages:
        if wanted is None:
            pages = in_input_order(self._pages(wait))
        else:
            pages = self._in_order(self._pages(wait, Rendering(msgpack.encode, wanted)), wanted)
        async with aclosing(pages):
            async for page in pages:
                yield [_decode(each.data) for each in page if each.data] if wanted else page

    async def _in_order(self, pages: Pages, wanted: RowFilter | None) -> Pages:
        async with aclosing(in_input_order(pages, Rendered)) as ordered:
            async for page in ordered:
                yield page
        if wanted:
            check_measured(await self.status(), wanted)

    async def _pages(
        self,
        wait: bool,
        rendering: Rendering | None = None,
        pool: ProcessPool | None = None,
        when_sealed: bool = False,
    ) -> Pages:
        source, waiter = self._transport.parcels(self.id), self._waiter if wait else None
        # The user's class, and what its validators rely on, are only in this process.
        how = (rendering, None if self._judge else pool, when_sealed)
        for is_last_try in (False, True):
            try:
                async with aclosing(as_committed(source, waiter, *how)) as pages:
                    async for page in pages:
                        yield page
                return
            except BatchNotFound:
                if is_last_try:
                    raise
            if not (await self._validated(wait)).has_rows:
                return

    async def _validated(self, wait: bool) -> Status:
        """A batch that is made from an uploaded file has no rows or columns until then."""
        while (status := await self.status()).state == "validating" and wait:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        if status.total and not status.has_rows:
            raise WrongState(f"{self.id} has no rows: they were deleted")
        return status


async def _results(pages: Pages, judge: AnswerType | None) -> AsyncIterator[Result]:
    async with aclosing(pages):
        async for page in pages:
            for record in page:
                yield result_of(record, judge)
