"""Reading an uploaded file, as `submit` would.

A template or a file can be made to loop or to fill the memory, so a child process does all the work
on its rows. The API feeds it the file, and gets back a small sample, or parcels that are packed.
"""

import asyncio
import errno
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from multiprocessing.connection import Connection as Link
from pathlib import PurePath
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from batchmill.inputs import Interface, Reader, file_from
from batchmill.protocol import (
    BatchmillError,
    BatchSpec,
    InvalidInput,
    ModelIdentity,
    ParsedRow,
    QueueOptions,
    Row,
    RowOptions,
)
from batchmill.store import (
    BatchRequest,
    Connection,
    InputFileError,
    Opening,
    PackedStaging,
    PackedStep,
    Segment,
    StoredCache,
    bytes_in,
    files,
)
from batchmill.submit import RowBuilder, Submission, chunks_of, overrides_of
from batchmill_router.intake.children import Children, allow_cpu

CHUNK_SECONDS = 120.0  # of CPU time, for the next few rows
SAMPLE_ROWS = 100
SAMPLE_BYTES, LARGEST_SAMPLE_BYTES = 4 << 20, 16 << 20  # it ends with the row that passes the first
SCRATCH_FACTOR = 4  # times the most bytes of a file, for any one scratch file of its child
MAX_PROBLEMS = 100

_MORE = b""  # the child asks with this for the file's next bytes

Sample = list[tuple[Row, ParsedRow]]


class Reading(Struct, frozen=True):
    """What the child is to do. With no `opening`, it takes a sample."""

    name: str | None
    rows: RowOptions
    max_bytes: int  # that the rows may come to, if templates or overrides make them grow
    queue: QueueOptions = QueueOptions()
    opening: Opening | None = None
    chunk_seconds: float = 0


class LastStep(Struct, frozen=True):
    """The arguments of `publish_parcels`."""

    count: int
    digest: str
    labels: dict[str, str]


class _CacheCall(Struct, frozen=True):
    """The child has no Redis, and asks with this for a method of the batch's `CacheReader`."""

    method: Literal["segments", "read", "identity"]
    arguments: tuple[str, ...]


async def read(
    connection: Connection, children: Children, owner: str, file: str, reading: Reading
) -> AsyncGenerator[Any, None]:
    """The child's messages: a `Sample`; or each `PackedStep` and a `LastStep`; or the problems."""
    async with (
        children.turn(owner, "validate" if reading.opening else "look"),
        aclosing(files.content(connection, file)) as content,
    ):
        with children.scratch_folder(owner) as folder:
            most = SCRATCH_FACTOR * max(reading.max_bytes, LARGEST_SAMPLE_BYTES)
            async with children.started(owner, serve, folder, most) as child:
                reply = await child.ask(replace(reading, chunk_seconds=CHUNK_SECONDS))
                while reply is not None:
                    if reply == _MORE:
                        reply = await child.ask(await anext(content, b""))
                    elif isinstance(reply, _CacheCall):
                        cache = StoredCache(connection, owner, reading.queue.cache or "")
                        reply = await child.ask(
                            await getattr(cache, reply.method)(*reply.arguments)
                        )
                    else:
                        yield reply
                        reply = await child.ask()


def serve(link: Link) -> None:
    """The child's main. Its last message is None, or why it cannot go on."""
    reading: Reading = link.recv()
    try:
        if reading.opening:
            asyncio.run(_pack(link, reading))
        else:
            link.send(_sample(link, reading))
        link.send(None)
    except BatchmillError as error:
        link.send(error)
    except OSError as error:
        if error.errno not in (errno.EFBIG, errno.ENOSPC):
            raise
        link.send(InvalidInput("the file's rows need more scratch disk than there is; split it"))


def _chunks(link: Link, reading: Reading) -> tuple[Iterator[list[object]], bool]:
    """Also whether the rows are requests in JSON lines, and so no larger than their file."""

    def more() -> bytes:
        link.send(_MORE)
        return bytes(link.recv())

    def timed(chunks: Iterator[list[object]]) -> Iterator[list[object]]:
        for chunk in chunks:
            yield chunk
            allow_cpu(reading.chunk_seconds)
        allow_cpu(0)  # sorting takes as long as the rows are many

    allow_cpu(reading.chunk_seconds)
    start, rows = [more()], reading.rows
    is_plain = start[0].startswith(b"{") and rows.prompt is None and rows.embed is None
    name = "upload.jsonl" if is_plain else _plain(reading.name)  # whatever it is called
    reader = Reader(rows, tell=lambda note: None, interface=Interface.HTTP)
    file = file_from(name, lambda: start.pop() if start else more())
    return timed(chunks_of(reader.read([file]))), is_plain


def _plain(name: str | None) -> str:
    """It tells the format, and is shown in messages."""
    return re.sub(r"[^\w.]", "_", PurePath(name or "").name)[-100:].lstrip(".") or "upload"


def _sample(link: Link, reading: Reading) -> Sample:
    limit = min(reading.rows.limit or SAMPLE_ROWS, SAMPLE_ROWS)
    chunks, _ = _chunks(link, replace(reading, rows=replace(reading.rows, limit=limit)))
    sample, size = Sample(), 0
    with closing(RowBuilder(overrides_of(reading.rows))) as rows:
        for row, parsed in filter(None, (rows.take(item) for items in chunks for item in items)):
            if (size := size + bytes_in(row)) > LARGEST_SAMPLE_BYTES:
                if sample:
                    break
                raise InvalidInput(
                    f"line {row.line} has over {LARGEST_SAMPLE_BYTES:,} bytes, which is too large "
                    "to check beforehand; it can still be run"
                )
            sample.append((row, parsed))
            if size > SAMPLE_BYTES:
                break
    return sample


async def _pack(link: Link, reading: Reading) -> None:
    request, problems, size = reading.rows, list[InputFileError](), 0
    assert isinstance(request, BatchRequest)
    chunks, is_plain = _chunks(link, reading)
    grows = not is_plain or bool(overrides_of(request).keys() - {"model"})

    def watch(line: int, parsed: ParsedRow) -> None:
        nonlocal size
        size += len(parsed.body) + len(parsed.metadata)
        if grows and size > reading.max_bytes:
            raise InvalidInput(
                f"the file's rows come to over {reading.max_bytes:,} bytes; split it"
            )
        if problem := _problem_with(line, parsed, request):
            problems.append(problem)

    spec = BatchSpec(request, reading.queue)
    async with Submission(lambda _: _ToParent(link, reading), spec, watch=watch) as submission:
        for chunk in chunks:
            await submission.add(chunk)
            if len(problems) >= MAX_PROBLEMS:
                break
        if not submission.rows:
            problems.append(InputFileError("empty_file", "the file has no rows"))
        if problems:
            link.send(problems[:MAX_PROBLEMS])
        else:
            await submission.publish()


def _problem_with(line: int, parsed: ParsedRow, request: BatchRequest) -> InputFileError | None:
    """Those that say that the file is not what was meant. Any other bad row costs only that row."""
    refusal, endpoint = parsed.refusal, request.endpoint
    is_table = request.prompt is not None or request.embed is not None
    fatal = ("invalid_json_line",) if is_table else ("invalid_json_line", "duplicate_custom_id")
    if refusal and refusal.code in fatal:
        return InputFileError(refusal.code, str(refusal), refusal.param, line)
    # A bad body fits no endpoint, so it says nothing of which one the line was meant for.
    if parsed.url == endpoint or (refusal and refusal.param != "url"):
        return None
    message = f"the line is for {parsed.url}, but the batch's `endpoint` is {endpoint}"
    return InputFileError("url_mismatch", message if parsed.url else str(refusal), "url", line)


class _CacheOfParent:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def segments(self) -> list[Segment]:
        return list(self._ask(_CacheCall("segments", ())))

    async def read(self, segment: str, part: str) -> bytes:
        return bytes(self._ask(_CacheCall("read", (segment, part))))

    async def identity(self, name: str) -> ModelIdentity:
        found: ModelIdentity = self._ask(_CacheCall("identity", (name,)))
        return found

    def _ask(self, call: _CacheCall) -> Any:
        self._link.send(call)
        return self._link.recv()


class _ToParent(PackedStaging):
    id = ""

    def __init__(self, link: Link, reading: Reading) -> None:
        super().__init__(reading.queue)
        self._link = link
        self._opening = reading.opening
        self.cache = _CacheOfParent(link) if reading.queue.cache else None

    async def open(self) -> Opening:
        assert self._opening
        return self._opening

    async def put(self, step: PackedStep) -> None:
        self._link.send(step)

    async def publish_parcels(
        self, count: int, digest: str, labels: dict[str, str]
    ) -> tuple[str, str]:
        self._link.send(LastStep(count, digest, labels))
        return self.id, digest

    async def discard(self) -> None:
        """The parent does that."""
