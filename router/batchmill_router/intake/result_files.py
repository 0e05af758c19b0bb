"""An ended batch's output and error files. They are made from its results on each reading."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.follow import NO_FLEET, status_of
from batchmill.protocol import RowFilter, output_line
from batchmill.store import BatchState, Connection, NoSuchFile, StoredFile, all_parcels, batches
from batchmill_router.intake.background import Background
from batchmill_router.intake.exporting import ExportOrder, Format, export, pieces_in

Kind = Literal["output", "error", "all"]  # OpenAI has the first two

_ID = re.compile(r"file-[0-9a-f]{13}-([0-9a-f]+)-(output|error)")


class ResultFile(Struct, frozen=True):
    batch: BatchState
    kind: Kind

    @property
    def id(self) -> str:
        """It starts with the time, as an upload's does. A retry thus makes files with new ids."""
        batch = self.batch.id.removeprefix("batch_")
        return f"file-{(self.batch.finished or 0) * 1000:013x}-{batch}-{self.kind}"


def files_of(batch: BatchState) -> list[ResultFile]:
    status = status_of(batch, NO_FLEET)
    lines: dict[Kind, int] = {"output": status.succeeded, "error": status.failed + status.cancelled}
    return [ResultFile(batch, kind) for kind in lines if status.done and lines[kind]]


def _kind_of_errors(batch: BatchState) -> Kind:
    """A batch that had no errors has nowhere else for those of damage than its output."""
    return "error" if any(file.kind == "error" for file in files_of(batch)) else "output"


async def find(connection: Connection, owner: str | None, id: str) -> ResultFile | None:
    parts = _ID.fullmatch(id)
    for batch in await batches.describe(connection, [f"batch_{parts[1]}"] if parts else []):
        if owner in (None, batch.owner):
            return next((file for file in _kept_by(batch) if file.id == id), None)
    return None


async def owned(connection: Connection, owner: str) -> list[ResultFile]:
    listed = (replace(batch, from_file=None) async for batch in batches.listed(connection, owner))
    return [file async for batch in listed for file in _kept_by(batch)]


def _kept_by(batch: BatchState) -> list[ResultFile]:
    return [f for f in files_of(batch) if batch.has_rows and f.kind not in batch.deleted_files]


async def content(
    background: Background,
    file: ResultFile,
    format: Format,
    wanted: RowFilter | None = None,
    raw: bool = False,
) -> AsyncGenerator[bytes, None]:
    batch, connection = file.batch, background.connection
    has_errors = file.kind in ("all", _kind_of_errors(batch))
    order = ExportOrder(batch.id, format, file.kind != "error", has_errors, wanted, raw)
    with background.children.scratch_folder(batch.owner) as folder:
        exporting = export(connection, background.children, batch.owner, order, folder)
        path = await background.run(exporting)
        await background.run(_check_unchanged(connection, file))
        async with aclosing(pieces_in(path)) as pieces:
            async for piece in pieces:
                yield piece


async def _check_unchanged(connection: Connection, file: ResultFile) -> None:
    """A retry may have changed the results while they were read."""
    now = await batches.describe(connection, [file.batch.id])
    if not now or now[0].finished != file.batch.finished or now[0].is_active or not now[0].has_rows:
        raise NoSuchFile(file.id)


async def delete(connection: Connection, file: ResultFile) -> None:
    kinds = [each.kind for each in files_of(file.batch)]
    await batches.note_result_files(connection, file.batch, deleted=file.kind, kinds=kinds)


async def describe(background: Background, file: ResultFile) -> StoredFile:
    """A batch's files are measured when they are first asked about."""
    batch, finished, sizes = file.batch, file.batch.finished or 0, file.batch.file_sizes
    measure = partial(_measure, background, file)
    while not sizes:
        sizes = await background.shared(batch.owner, ("sizes", batch.id, finished), measure) or {}
    expires = None if batch.keep_ms is None else finished + batch.keep_ms
    return StoredFile(f"{batch.id}_{file.kind}.jsonl", sizes[file.kind], finished, expires)


async def _measure(background: Background, file: ResultFile) -> dict[str, int]:
    batch, sizes = file.batch, {"output": 0, "error": 0}
    errors = _kind_of_errors(batch)
    async for parcel in all_parcels(background.connection, batch.id):
        async with background.turns.of(batch.owner):
            for result in filter(None, parcel.final_records(batch.id, batch.state)):
                sizes["output" if result.completion else errors] += len(output_line(result))
    await _check_unchanged(background.connection, file)
    encoded = msgspec.json.encode(sizes).decode()
    await batches.note_result_files(background.connection, file.batch, sizes=encoded)
    return sizes
