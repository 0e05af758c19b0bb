"""An ended batch's output and error files. They are made from its results on each reading."""

import asyncio
import io
import re
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from batchmill.client import in_own_thread
from batchmill.follow import NO_FLEET, Pages, as_committed, in_input_order, status_of
from batchmill.inputs import columns_in
from batchmill.outputs import ResultWriter
from batchmill.processes import ProcessPool
from batchmill.protocol import StoredResult, output_line
from batchmill.store import BatchState, Connection, NoSuchFile, StoredFile, batches
from batchmill_router.intake.background import Background

Kind = Literal["output", "error", "all"]  # OpenAI has the first two
Format = Literal["jsonl", "csv", "tsv", "parquet"]

PIECE_BYTES = 1 << 20
_ID = re.compile(r"file-[0-9a-f]{13}-([0-9a-f]+)-(output|error)")


class ResultFile(Struct, frozen=True):
    batch: BatchState
    kind: Kind

    @property
    def finished(self) -> int:
        assert self.batch.finished
        return self.batch.finished

    @property
    def id(self) -> str:
        """It starts with the time, as an upload's does. A retry thus makes files with new ids."""
        batch = self.batch.id.removeprefix("batch_")
        return f"file-{self.finished * 1000:013x}-{batch}-{self.kind}"


def files_of(batch: BatchState) -> list[ResultFile]:
    status = status_of(batch, NO_FLEET)
    lines: dict[Kind, int] = {"output": status.succeeded, "error": status.failed + status.cancelled}
    return [ResultFile(batch, kind) for kind in lines if status.done and lines[kind]]


def _kinds(batch: BatchState) -> Callable[[StoredResult], Kind]:
    """Which file has a record. A batch that had no errors has nowhere else for those of damage."""
    errors: Kind = files_of(batch)[-1].kind
    return lambda record: "output" if record.completion else errors


async def find(connection: Connection, owner: str | None, id: str) -> ResultFile | None:
    parts = _ID.fullmatch(id)
    for batch in await batches.describe(connection, [f"batch_{parts[1]}"] if parts else []):
        if owner in (None, batch.owner):
            return next((file for file in _kept_by(batch) if file.id == id), None)
    return None


async def owned(connection: Connection, owner: str) -> list[ResultFile]:
    return [file async for batch in batches.listed(connection, owner) for file in _kept_by(batch)]


def _kept_by(batch: BatchState) -> list[ResultFile]:
    return [f for f in files_of(batch) if batch.has_rows and f.kind not in batch.deleted_files]


def content(background: Background, file: ResultFile, format: Format) -> AsyncIterator[bytes]:
    pieces = _lines(background, file) if format == "jsonl" else _table(background, file, format)
    return background.iterate(pieces)


async def _lines(background: Background, file: ResultFile) -> AsyncGenerator[bytes, None]:
    async with aclosing(_rendered(background, file, output_line)) as pages:
        async for page in pages:
            yield b"".join(page)


async def _table(
    background: Background, file: ResultFile, format: Format
) -> AsyncGenerator[bytes, None]:
    """Its columns are known only after the last row, so it is written to scratch disk first."""
    with tempfile.TemporaryDirectory(prefix="batchmill-") as folder:
        writer = ResultWriter(
            path := Path(folder, f"results.{format}"), columns_in(file.batch.labels)
        )
        write = partial(writer.write, pool=ProcessPool(0))
        await in_own_thread(write, _rendered(background, file, writer.render))
        with await asyncio.to_thread(io.FileIO, path) as table:
            while piece := await asyncio.to_thread(table.read, PIECE_BYTES):
                yield piece


async def _rendered(
    background: Background, file: ResultFile, render: Callable[[StoredResult], bytes]
) -> AsyncGenerator[list[bytes], None]:
    kind_of = _kinds(file.batch)

    async def its_records() -> Pages:
        async with aclosing(_records(background, file)) as pages:
            async for page in pages:
                yield [record for record in page if file.kind in ("all", kind_of(record))]

    async with aclosing(in_input_order(its_records())) as pages:
        async for page in pages:
            async with background.turns.of(file.batch.owner):
                lines = list(map(render, page))
            yield lines


async def _records(background: Background, file: ResultFile) -> Pages:
    """Fails at the end if a retry has changed the results meanwhile."""
    async with aclosing(as_committed(background.queue.parcels(file.batch.id), None)) as pages:
        while True:
            async with background.turns.of(file.batch.owner):
                page = await anext(pages, None)
            if page is None:
                break
            yield page
    now = await batches.describe(background.connection, [file.batch.id])
    if not now or now[0].finished != file.finished or now[0].is_active or not now[0].has_rows:
        raise NoSuchFile(file.id)


async def delete(connection: Connection, file: ResultFile) -> None:
    kinds = [each.kind for each in files_of(file.batch)]
    await batches.note_result_files(connection, file.batch, deleted=file.kind, kinds=kinds)


async def describe(background: Background, file: ResultFile) -> StoredFile:
    """A batch's files are measured when they are first asked about."""
    batch, finished, sizes = file.batch, file.finished, file.batch.file_sizes
    measure = partial(_measure, background, file)
    while not sizes:
        sizes = await background.shared(batch.owner, ("sizes", batch.id, finished), measure) or {}
    expires = None if batch.keep_ms is None else finished + batch.keep_ms
    return StoredFile(f"{batch.id}_{file.kind}.jsonl", sizes[file.kind], finished, expires)


async def _measure(background: Background, file: ResultFile) -> dict[str, int]:
    sizes, kind_of = {"output": 0, "error": 0}, _kinds(file.batch)
    async for page in _records(background, file):
        for record in page:
            sizes[kind_of(record)] += len(output_line(record))
    encoded = msgspec.json.encode(sizes).decode()
    await batches.note_result_files(background.connection, file.batch, sizes=encoded)
    return sizes
