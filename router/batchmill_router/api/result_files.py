"""An ended batch's output and error files. They are made from its results on each reading."""

import asyncio
import io
import re
import tempfile
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from batchmill.follow import Pages, as_committed, in_input_order, status_of
from batchmill.inputs import columns_in
from batchmill.outputs import ResultWriter
from batchmill.process_pool import ProcessPool
from batchmill.protocol import Record, output_line
from batchmill.store import Connection, Fleet, NoSuchFile, StoredBatch, StoredFile, batches, tickets
from batchmill_router.api.background import Background

Kind = Literal["output", "error", "all"]  # OpenAI has the first two
Format = Literal["csv", "tsv", "parquet"]

PIECE_BYTES = 1 << 20
_ID = re.compile(r"file-[0-9a-f]{13}-([0-9a-f]+)-(output|error)")
_NO_FLEET = Fleet([], [], {}, [])


class ResultFile(Struct, frozen=True):
    batch: StoredBatch
    kind: Kind

    @property
    def owner(self) -> str:
        return self.batch.fields["owner"]

    @property
    def finished(self) -> str:
        return self.batch.fields["finished"]

    @property
    def id(self) -> str:
        """It starts with the time, as an upload's does. A retry thus makes files with new ids."""
        batch = self.batch.id.removeprefix("batch_")
        return f"file-{int(self.finished) * 1000:013x}-{batch}-{self.kind}"

    @property
    def deleted(self) -> bool:
        return self.batch.fields.get(f"deleted:{self.kind}") == self.finished


def files_of(batch: StoredBatch) -> list[ResultFile]:
    status = status_of(batch, _NO_FLEET)
    lines: dict[Kind, int] = {"output": status.succeeded, "error": status.failed + status.cancelled}
    return [ResultFile(batch, kind) for kind in lines if status.done and lines[kind]]


def _kinds(batch: StoredBatch) -> Callable[[Record], Kind]:
    """Which file has a record. A batch that had no errors has nowhere else for those of damage."""
    errors: Kind = files_of(batch)[-1].kind
    return lambda record: "output" if record.completion else errors


async def find(connection: Connection, owner: str | None, id: str) -> ResultFile | None:
    if parts := _ID.fullmatch(id):
        for file in await _of_batches(connection, owner, [f"batch_{parts[1]}"]):
            if file.id == id:
                return file
    return None


async def owned(connection: Connection, owner: str) -> list[ResultFile]:
    found = []
    async for ids in batches.all_owned(connection, owner, "batches"):
        found += await _of_batches(connection, owner, ids)
    return found


async def _of_batches(
    connection: Connection, owner: str | None, ids: list[str]
) -> list[ResultFile]:
    found = await tickets.describe(connection, owner, ids)
    return [f for each in found if each.batch for f in files_of(each.batch) if not f.deleted]


async def content(background: Background, file: ResultFile) -> AsyncGenerator[bytes, None]:
    async with aclosing(_rendered(background, file, output_line)) as pages:
        async for page in pages:
            yield b"".join(page)


async def as_table(
    background: Background, file: ResultFile, format: Format
) -> AsyncGenerator[bytes, None]:
    """Its columns are known only after the last row, so it is written to scratch disk first."""
    loop = asyncio.get_running_loop()
    columns = columns_in(msgspec.json.decode(file.batch.fields["labels"]))
    with tempfile.TemporaryDirectory(prefix="batchmill-") as folder:
        writer = ResultWriter(path := Path(folder, f"results.{format}"), columns)
        pages, left = _rendered(background, file, writer.render), threading.Event()

        async def next_page() -> list[bytes] | None:
            return await anext(pages, None)

        def drawn() -> list[bytes] | None:
            if left.is_set():
                raise NoSuchFile(file.id)
            return asyncio.run_coroutine_threadsafe(next_page(), loop).result()

        thread = ThreadPoolExecutor(1)  # validation needs the loop's few
        try:
            await loop.run_in_executor(thread, writer.write, iter(drawn, None), ProcessPool(0))
        finally:
            thread.shutdown(wait=False)
            left.set()
        with await asyncio.to_thread(io.FileIO, path) as table:
            while piece := await asyncio.to_thread(table.read, PIECE_BYTES):
                yield piece


async def _rendered(
    background: Background, file: ResultFile, render: Callable[[Record], bytes]
) -> AsyncGenerator[list[bytes], None]:
    kind_of = _kinds(file.batch)

    async def its_records() -> Pages:
        async with aclosing(_records(background, file)) as pages:
            async for page in pages:
                yield [record for record in page if file.kind in ("all", kind_of(record))]

    async with aclosing(in_input_order(its_records())) as pages:
        async for page in pages:
            async with background.turns.of(file.owner):
                lines = list(map(render, page))
            yield lines


async def _records(background: Background, file: ResultFile) -> Pages:
    """Fails at the end if a retry has changed the results meanwhile."""
    async with aclosing(as_committed(background.queue.parcels(file.batch.id), None)) as pages:
        while True:
            async with background.turns.of(file.owner):
                page = await anext(pages, None)
            if page is None:
                break
            yield page
    now = await batches.describe(background.connection, [file.batch.id])
    if not now or now[0].fields.get("finished") != file.finished or now[0].is_active:
        raise NoSuchFile(file.id)


async def delete(connection: Connection, file: ResultFile) -> None:
    kinds = [each.kind for each in files_of(file.batch)]
    await batches.note_result_files(connection, file.batch, deleted=file.kind, kinds=kinds)


class ResultFileSizes:
    """Measures a batch's files when they are first asked about, and stores the answer."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._measuring: dict[tuple[str, str], asyncio.Task[dict[Kind, int]]] = {}

    async def describe(self, file: ResultFile) -> StoredFile:
        fields, finished = file.batch.fields, int(file.finished)
        size = self._known(file)
        if size is None:
            key = (file.batch.id, file.finished)
            if key not in self._measuring:
                self._measuring[key] = asyncio.create_task(
                    self._background.run(self._measure(file))
                )
                self._measuring[key].add_done_callback(lambda _: self._measuring.pop(key))
            # A client that gives up on a huge batch finds the work done when it asks again.
            size = (await asyncio.shield(self._measuring[key]))[file.kind]
        expires = finished + int(fields["keep_ms"]) if "keep_ms" in fields else None
        return StoredFile(f"{file.batch.id}_{file.kind}.jsonl", size, finished, expires)

    def _known(self, file: ResultFile) -> int | None:
        fields = file.batch.fields
        if fields.get("sizes_of") != file.finished:
            return None
        return int(msgspec.json.decode(fields["sizes"])[file.kind])

    async def _measure(self, file: ResultFile) -> dict[Kind, int]:
        sizes: dict[Kind, int] = {"output": 0, "error": 0}
        kind_of = _kinds(file.batch)
        async for page in _records(self._background, file):
            for record in page:
                sizes[kind_of(record)] += len(output_line(record))
        encoded = msgspec.json.encode(sizes).decode()
        await batches.note_result_files(self._background.connection, file.batch, sizes=encoded)
        return sizes
