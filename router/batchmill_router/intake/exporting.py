"""Writing a batch's results to a file, for a download.

Its rows choose how much memory that takes, so a child process does it, from parcels that are still
packed. What is then sent comes from scratch disk, and a slow reader holds only that.
"""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing
from multiprocessing.connection import Connection as Link
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from batchmill.follow import Rendered, Rendering, as_committed, in_input_order
from batchmill.inputs import columns_in
from batchmill.outputs import ResultWriter
from batchmill.processes import ProcessPool
from batchmill.protocol import BatchmillError, RowFilter, StoredResult
from batchmill.store import (
    MAX_SEATS,
    PARCELS_PER_READ,
    Advance,
    Connection,
    FetchedParcel,
    Place,
    StoredParcel,
    StoredParcels,
    batches,
    bytes_of,
)
from batchmill_router.intake.children import Children

Format = Literal["jsonl", "csv", "tsv", "parquet"]

MAX_COLUMNS = 10_000  # a table's cost is its rows times its columns
PIECE_BYTES = 256 << 10
STEP_BYTES = 32 << 20  # of the results that the child unpacks at once, as far as it can tell


class ExportOrder(Struct, frozen=True):
    batch: str
    format: Format
    with_successes: bool
    with_errors: bool
    wanted: RowFilter | None = None
    raw: bool = False


async def export(
    connection: Connection, children: Children, owner: str, order: ExportOrder, folder: str
) -> Path:
    source = StoredParcels(connection, order.batch)
    async with children.turn(owner, "export"), children.started(owner, serve, folder) as child:
        escalated = (await batches.describe_one(connection, order.batch)).escalated > 0
        asked = await child.ask(order, (await batches.labels(connection, order.batch), escalated))
        while asked is not None:
            match asked:
                case Place():
                    asked = await child.ask(await source.advance(asked))
                case int():
                    asked = await child.ask(await source.salvage(asked))
                case _:
                    async with aclosing(source.fetch(*asked)) as replies:
                        fetched = [each.to_send() for each in await anext(replies)]
                    asked = await child.ask(fetched)
    return Path(folder, _name(order))


async def pieces_in(path: Path) -> AsyncGenerator[bytes, None]:
    with await asyncio.to_thread(io.FileIO, path) as file:
        while piece := await asyncio.to_thread(file.read, PIECE_BYTES):
            yield piece


def _name(order: ExportOrder) -> str:
    return f"results.{order.format}"


def serve(link: Link) -> None:
    """The child's main. It asks for parcels, and ends with None or why it cannot go on."""
    order, about = link.recv(), link.recv()
    source = _FromParent(link, order.batch)
    try:
        path, columns = Path(_name(order)), columns_in(*about)
        writer = ResultWriter(path, columns, order.raw, max_columns=MAX_COLUMNS)

        def render(result: StoredResult) -> bytes:
            is_kept = order.with_successes if result.completion else order.with_errors
            source.largest = max(source.largest, len(result.metadata) + bytes_of(result))
            return writer.render(result) if is_kept else b""

        results = as_committed(source, None, Rendering(render, order.wanted))
        pages = _drawn(in_input_order(results, Rendered))
        lines = ([each.data for each in page if each.data] for page in pages)
        writer.write(lines, ProcessPool(0), live=True)
        link.send(None)
    except BatchmillError as error:
        link.send(error)


def _drawn(pages: AsyncIterator[list[Rendered]]) -> Iterator[list[Rendered]]:
    loop = asyncio.new_event_loop()
    return iter(lambda: loop.run_until_complete(anext(pages, None)), None)


class _FromParent:
    parcels_per_fetch = PARCELS_PER_READ

    def __init__(self, link: Link, batch: str) -> None:
        self._link = link
        self.batch = batch
        self.largest = 0  # of the results so far, in bytes

    async def advance(self, place: Place) -> Advance:
        parcels = min(
            STEP_BYTES // (MAX_SEATS * self.largest + 1), place.position + place.rest, place.count
        )
        found: Advance = self._ask(replace(place, count=max(parcels, 1)))
        return found

    async def fetch(
        self, numbers: Sequence[int], with_rows: bool, seen: Mapping[int, int]
    ) -> AsyncGenerator[list[FetchedParcel], None]:
        left = list(numbers)
        while left:
            fetched: list[FetchedParcel] = self._ask((left, with_rows, seen))
            del left[: len(fetched)]
            yield fetched

    async def salvage(self, number: int) -> StoredParcel:
        found: StoredParcel = self._ask(number)
        return found

    def _ask(self, question: object) -> Any:
        self._link.send(question)
        return self._link.recv()
