"""Writing a batch's results to a file: the part of `write` that its two forms share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike

from msgspec import Struct

from batchmill.follow import Rendered, Reparse
from batchmill.outputs import ResultWriter
from batchmill.processes import ProcessPool
from batchmill.protocol import Options

Wait = bool | Callable[[], object]
Facets = str | Sequence[str] | None


class Exported(Struct):
    rows: int = 0
    damaged: int = 0  # rows whose result is an error, because what was stored is damaged


class Export(Options, frozen=True, kw_only=True):
    """The arguments of `Batch.write`."""

    path: str | PathLike[str]
    wait: Wait = True
    where: Facets = None
    text: str | None = None
    confidence_below: float | None = None
    columns: str | Sequence[str] | None = None
    raw: bool = False
    live: bool = False
    on_rows: Callable[[int], object] | None = None
    writer: str | None = None
    reparse: Reparse | None = None

    def write(
        self, to: ResultWriter, pool: ProcessPool, pages: Iterable[list[Rendered]]
    ) -> Exported:
        """An empty page says that there is no more for now."""
        done = Exported()

        def lines() -> Iterator[list[bytes]]:
            for page in pages:
                if not page and callable(self.wait):
                    self.wait()
                if kept := [result.data for result in page if result.data]:
                    yield kept
                done.rows += len(kept)
                done.damaged += sum([result.lost for result in page])
                if self.on_rows:
                    self.on_rows(len(kept))

        to.write(lines(), pool, self.live, self.writer)
        return done
