"""Reading an uploaded file, as `submit` would.

A template or a file can be made to loop or to fill the memory, so a child process reads them.
"""

import asyncio
import re
import resource
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from multiprocessing.connection import Connection as Link
from pathlib import PurePath
from pickle import dumps
from typing import Any

import msgspec

from batchmill.inputs import Interface, Reader, file_from
from batchmill.processes import ChildProcess
from batchmill.protocol import BatchmillError, InvalidInput, ReadOptions
from batchmill.store import Connection, files
from batchmill.submit import chunks_of
from batchmill_router.intake.background import Turns

MAX_CHILD_BYTES, PLAIN_CHILD_BYTES = 2 << 30, 1 << 30
CHUNK_SECONDS = 120  # for the child to give its next few rows, not counting its wait for bytes
FEW_ROWS = 100  # someone waits for so few, so they do not queue behind whole files

_MORE = b""  # the child asks with this for the file's next bytes


async def rows_of(
    connection: Connection,
    turns: Turns,
    owner: str,
    file: str,
    name: str | None,
    options: ReadOptions,
    max_bytes: int,
) -> AsyncGenerator[list[object], None]:
    """Chunks of rows. A bad file, or one that grows past `max_bytes`, is `InvalidInput`."""
    async with aclosing(files.content(connection, file)) as content:
        start = await anext(content, b"")
        # Requests in JSON lines take little memory, and no more bytes than their file has.
        is_plain = start.startswith(b"{") and options.prompt is None and options.embed is None
        name = "upload.jsonl" if is_plain else name  # whatever it is called
        is_brief = bool(options.limit and options.limit <= FEW_ROWS)
        async with nullcontext() if is_plain else turns.with_child(owner, is_brief):
            with tempfile.TemporaryDirectory(prefix="batchmill-") as folder:
                child = _start(
                    folder, PLAIN_CHILD_BYTES if is_plain else MAX_CHILD_BYTES, max_bytes
                )
                try:
                    asked = ReadOptions.among(msgspec.structs.asdict(options))
                    reply = await _ask(
                        child, (_plain(name), asked, None if is_plain else max_bytes)
                    )
                    while reply is not None:
                        if reply == _MORE:
                            piece, start = start or await anext(content, b""), b""
                            reply = await _ask(child, piece)
                        else:
                            yield reply
                            reply = await _ask(child)
                finally:
                    await child.aclose()


def _start(folder: str, memory: int, max_bytes: int) -> ChildProcess:
    limits = {resource.RLIMIT_DATA: memory, resource.RLIMIT_FSIZE: max_bytes}
    environment = {"TMPDIR": folder, "OMP_NUM_THREADS": "1"}
    return ChildProcess(
        serve, environment=environment, cwd=folder, limits=limits | {resource.RLIMIT_CORE: 0}
    )


async def _ask(child: ChildProcess, *messages: object) -> Any:
    try:
        async with asyncio.timeout(CHUNK_SECONDS):
            for message in messages:
                await child.send(message)
            reply = await child.receive()
    except (TimeoutError, EOFError, OSError):
        reply = "reading the file or filling its templates takes too long, or too much memory"
    if isinstance(reply, str):
        raise InvalidInput(reply)
    return reply


def _plain(name: str | None) -> str:
    """It tells the format, and is shown in messages."""
    return re.sub(r"[^\w.]", "_", PurePath(name or "").name)[-100:].lstrip(".") or "upload"


def serve(link: Link) -> None:
    """The child's main. It sends chunks of rows, and then None or why it cannot go on."""
    name, options, max_bytes = link.recv()

    def more() -> bytes:
        link.send(_MORE)
        return bytes(link.recv())

    try:
        size, reader = 0, Reader(options, tell=lambda note: None, interface=Interface.HTTP)
        for chunk in chunks_of(reader.read([file_from(name, more)])):
            link.send_bytes(packed := dumps(chunk))
            if max_bytes and (size := size + len(packed)) > max_bytes:
                raise InvalidInput(f"the file's rows come to over {max_bytes:,} bytes; split it")
        link.send(None)
    except BatchmillError as error:
        link.send(str(error))
