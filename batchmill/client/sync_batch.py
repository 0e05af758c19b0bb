"""The blocking handle on a batch: `AsyncBatch`, run on its client's thread."""

from collections.abc import Iterator
from contextlib import closing, suppress
from os import PathLike
from typing import Any

from batchmill.client.async_batch import AsyncBatch
from batchmill.client.export import Export, Exported, Facets
from batchmill.client.loop_thread import Blocking, LoopThread, blocking, twin_of
from batchmill.client.mapping import REFRESH_SECONDS, RowBar
from batchmill.follow import Pages, Rendered, Rendering, Status
from batchmill.processes import ProcessPool
from batchmill.protocol import Result, RowFilter, result_of


class Batch(Blocking):
    """A handle on a batch. It holds no state, so any process can make one from the id."""

    _inner: AsyncBatch

    def __init__(self, thread: LoopThread, batch: AsyncBatch) -> None:
        super().__init__(thread, batch)
        self.id = batch.id

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    status = blocking(AsyncBatch.status)
    wait = blocking(AsyncBatch.wait)
    summary = blocking(AsyncBatch.summary)
    verify = blocking(AsyncBatch.verify)
    cancel = blocking(AsyncBatch.cancel)
    pause = blocking(AsyncBatch.pause)
    resume = blocking(AsyncBatch.resume)
    set_priority = blocking(AsyncBatch.set_priority)
    retry = blocking(AsyncBatch.retry)
    escalate = blocking(AsyncBatch.escalate)
    delete = blocking(AsyncBatch.delete)

    def results(
        self,
        *,
        wait: bool = True,
        where: Facets = None,
        text: str | None = None,
        confidence_below: float | None = None,
    ) -> Iterator[Result]:
        """A result for every row, in input order. With `wait=False`, only those so far.

        The other options narrow that to the rows that have every facet in `where`, that have the
        `text` in their request or result, and that have a field whose confidence is lower.
        """
        wanted = RowFilter.of(where, text, confidence_below)
        return self._results(self._inner._ordered(wait, wanted))

    @twin_of(AsyncBatch.write)
    def write(self, path: str | PathLike[str], **options: Any) -> Exported:
        export = Export(path=path, **options)
        with ProcessPool() as pool:
            file, pages = self._thread.run(self._inner._to_write(export, pool))
            return export.write(file, pool, self._thread.iterate(pages))

    def as_completed(self) -> Iterator[Result]:
        """A result for every row, as they finish."""
        return self._results(self._inner._pages(wait=True))

    def _watched(self) -> Status:
        """A notebook shows a bar only in the cell whose thread draws it."""
        with closing(RowBar(self.status())) as bar:
            while not (status := bar.show(self.status())).done:
                with suppress(TimeoutError):
                    self.wait(REFRESH_SECONDS)
        return status

    def _rendered(self, rendering: Rendering, pool: ProcessPool) -> Iterator[list[Rendered]]:
        pages = self._inner._pages(True, rendering, pool)
        return self._thread.iterate(self._inner._in_order(pages, None))

    def _results(self, pages: Pages) -> Iterator[Result]:
        for page in self._thread.iterate(pages):
            for record in page:
                yield result_of(record, self._inner._judge)
