"""Writing a batch's results to a file, for `results` and `run`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from batchmill.cli import progress
from batchmill.client import Batch
from batchmill.follow import Rendered, Rendering
from batchmill.outputs import ResultWriter, is_stream
from batchmill.process_pool import ProcessPool
from batchmill.protocol import Record, is_doubtful


def export(
    batch: Batch,
    path: Path,
    raw: bool,
    wait: bool | Callable[[], object],
    live: bool = False,
    writer: str | None = None,
    confidence_below: float | None = None,
) -> None:
    """A function as `wait` does the waiting, and shows the progress."""
    output = ResultWriter(path, batch._columns(), raw)
    render = output.render
    if confidence_below is not None:
        render = partial(_if_doubtful, render, confidence_below)
    with ProcessPool() as pool:
        rendering = Rendering(render, pool)
        pages = _telling_damage(batch._rendered(rendering, ordered=not live, wait=wait))
        if not (is_stream(path) or callable(wait)):
            pages = progress.counted(pages, "writing", len)
        output.write(pages, pool, live, writer)


def _if_doubtful(render: Callable[[Record], bytes], below: float, record: Record) -> bytes:
    return render(record) if is_doubtful(record, below) else b""


def _telling_damage(pages: Iterable[list[Rendered]]) -> Iterator[list[bytes]]:
    """A batch's counts cannot show a result that was damaged after it was counted."""
    lost = 0
    for page in pages:
        lost += sum([result.lost for result in page])
        yield [result.data for result in page if result.data]
    if lost:
        text = f"{lost:,} rows have an error because stored data is damaged; see `batchmill verify`"
        progress.tell(text, "rows_damaged", rows=lost)
