"""Reading an uploaded table, or any file that is not plain JSON lines, as `submit` would.

A template or a file can be made to loop or to fill the memory, so a child process reads them.
"""

import asyncio
import io
import os
import pickle
import re
import resource
import sys
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from batchmill.inputs import COMPRESSED, Interface, Reader
from batchmill.protocol import BatchmillError, InvalidInput
from batchmill.store import TableOptions
from batchmill.submit import chunks_of

MAX_CHILD_BYTES = 2 << 30
CHUNK_SECONDS = 120  # for the child to give its next few rows
FEW_ROWS, START_BYTES = 100, 64 << 20  # so many rows are looked for in the start of a text file
_PLAIN = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".xlsx")


def needs_reader(filename: str) -> bool:
    return filename.lower().endswith((".parquet", *COMPRESSED))


def is_table_name(filename: str) -> bool:
    return filename.lower().endswith(_TABLES)


def reader_for(options: TableOptions) -> Reader:
    texts = (options.prompt, options.system, options.id_column, options.encoding)
    return Reader(
        *texts,
        tell=lambda note: None,
        quoted=options.quoted,
        embed=options.embed,
        shorten=options.shorten,
        interface=Interface.HTTP,
    )


async def rows_of(
    content: AsyncIterator[bytes], options: TableOptions, max_bytes: int, limit: int | None = None
) -> AsyncGenerator[list[object], None]:
    """Chunks of the first `limit` rows. A bad file, or over `max_bytes`, is `InvalidInput`."""
    needs_only_start = limit and limit <= FEW_ROWS and options.filename.lower().endswith(_PLAIN)
    is_cut = False
    with tempfile.TemporaryDirectory(prefix="batchmill-") as folder:
        name = re.sub(r"[^\w.]", "_", Path(options.filename).name, flags=re.ASCII)[-100:].lstrip(
            "."
        )
        path = Path(folder, name or "upload")
        with io.BufferedWriter(await asyncio.to_thread(io.FileIO, path, "w")) as file:
            async for piece in content:
                await asyncio.to_thread(file.write, piece)
                if is_cut := bool(needs_only_start and file.tell() > START_BYTES):
                    break
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=folder,
            env={"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": folder, "OMP_NUM_THREADS": "1"},
        )
        try:
            assert child.stdin and child.stdout
            child.stdin.write(pickle.dumps((path.name, options, max_bytes, limit, is_cut)))
            child.stdin.close()
            while (chunk := await _next_from(child.stdout)) is not None:
                if isinstance(chunk, str):
                    raise InvalidInput(chunk)
                yield chunk
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate()


async def _next_from(output: asyncio.StreamReader) -> list[object] | str | None:
    try:
        async with asyncio.timeout(CHUNK_SECONDS):
            size = int.from_bytes(await output.readexactly(8))
            message: list[object] | str | None = pickle.loads(await output.readexactly(size))
            return message
    except (TimeoutError, asyncio.IncompleteReadError):
        return "reading the file or filling its templates takes too long, or too much memory"


def serve() -> None:
    """The child's main. It sends chunks of rows, and then None or why it cannot go on."""
    name, options, max_bytes, rows, is_cut = pickle.load(sys.stdin.buffer)
    limits = {resource.RLIMIT_DATA: MAX_CHILD_BYTES, resource.RLIMIT_FSIZE: max_bytes}
    for kind, limit in (*limits.items(), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (limit, limit))

    def send(message: object) -> int:
        packed = pickle.dumps(message)
        sys.stdout.buffer.write(len(packed).to_bytes(8) + packed)
        sys.stdout.buffer.flush()
        return len(packed)

    try:
        size, items = 0, iter(reader_for(options).items(name))
        for chunk in chunks_of(islice(items, rows)):
            if (size := size + send(chunk)) > max_bytes:
                raise InvalidInput(f"the file's rows come to over {max_bytes:,} bytes; split it")
        if is_cut and next(items, None) is None:  # so the last of those rows may not be whole
            raise InvalidInput(
                f"the first {rows} rows have over {START_BYTES >> 20} MiB; lower `limit`"
            )
        send(None)
    except BatchmillError as error:
        send(str(error))
