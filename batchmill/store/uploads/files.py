"""Uploaded files, kept as compressed chunks in the storage or else in Redis."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from itertools import count
from typing import Self

import msgspec
from msgspec import Struct

from batchmill.protocol import BatchmillError, InvalidInput, QueueUnavailable
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.packed import Damaged, compress, decompress
from batchmill.store.storage import ObjectStore

CHUNK_BYTES = 4 << 20
# An upload that gets no chunk for this long is taken to have lost its process.
IDLE_SECONDS = 3600


class NoSuchFile(BatchmillError, LookupError, status=404, code="not_found"):
    def __init__(self, file: str) -> None:
        super().__init__(f"there is no file {file!r}; it may have expired or been deleted")


class DamagedFile(BatchmillError, status=500, code="file_damaged"):
    pass


class Declared(Struct, frozen=True):
    """What the file is to be. This is stored, so a new field needs a default."""

    filename: str
    bytes: int
    keep_seconds: int | None = None


class StoredFile(Struct, frozen=True):
    """Times are milliseconds on Redis's clock."""

    filename: str
    bytes: int
    created: int
    expires: int | None = None


class ChunkWriter:
    """One chunk is stored while the next arrives."""

    def __init__(self, connection: Connection, id: str, owner: str, prefix: str = "") -> None:
        self.id = id
        self.size = 0
        self._connection = connection
        self._owner = owner
        self._prefix = prefix
        self._buffer = bytearray()
        self._chunks = 0

    async def __aenter__(self) -> Self:
        self.storage = await self.put(start=not self._prefix)
        self._writing = asyncio.create_task(asyncio.sleep(0))
        return self

    async def __aexit__(self, *exception: object) -> None:
        with suppress(BatchmillError):  # or its object could appear after the others have gone
            await asyncio.shield(self._writing)

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        self._buffer += data
        while len(self._buffer) >= CHUNK_BYTES:
            await self._flush()

    async def store_rest(self) -> int:
        """Return how many chunks there are."""
        if self._buffer:
            await self._flush()
        await asyncio.shield(self._writing)
        return self._chunks

    async def put(self, *chunk: bytes, **about: object) -> str:
        idle_ms = milliseconds(IDLE_SECONDS)
        storage = await self._connection.run(
            "file_put", *chunk, file=self.id, owner=self._owner, idle_ms=idle_ms, **about
        )
        if storage is None:
            raise upload_lost()
        return str(storage.decode())

    async def _flush(self) -> None:
        await asyncio.shield(self._writing)
        name = f"{self._prefix}{self._chunks}"
        self._writing = asyncio.create_task(self._store(name, self._buffer[:CHUNK_BYTES]))
        del self._buffer[:CHUNK_BYTES]
        self._chunks += 1

    async def _store(self, name: str, chunk: bytearray) -> None:
        packed = await asyncio.to_thread(compress, chunk, 1)
        held = await ObjectStore(self.storage, self.id, is_new=True).put(f"chunk-{name}", packed)
        await self.put(held, name=name, bytes=len(chunk))


class Upload(ChunkWriter):
    """Nobody sees it until `finish`. As a context manager, it removes one that was not finished."""

    _finished = False

    async def finish(self, filename: str, keep_seconds: int | None) -> StoredFile:
        order = list(map(str, range(await self.store_rest())))
        declared = Declared(filename, self.size, keep_seconds)
        if not (stored := await finish(self._connection, self.id, declared, order)):
            raise upload_lost()
        self._finished = True
        return stored

    async def __aexit__(self, *exception: object) -> None:
        await super().__aexit__(*exception)
        if not self._finished:
            with suppress(QueueUnavailable):  # then the upload expires by itself
                await asyncio.shield(delete(self._connection, self.id))


async def finish(
    connection: Connection, file: str, declared: Declared, order: list[str]
) -> StoredFile | None:
    """`order` has its chunks' names. None if the upload has expired, or lost one of them."""
    about = {"filename": declared.filename, "bytes": str(declared.bytes), "order": order}
    keep_ms = milliseconds(declared.keep_seconds)
    reply = await connection.run("file_finish", file=file, keep_ms=keep_ms, **about)
    if reply == b"other":
        raise InvalidInput(
            f"this upload has become {file} already, from other parts or another order"
        )
    return msgspec.json.decode(reply or b"null", type=StoredFile | None, strict=False)


def usual_limit(storage: str | None) -> int:
    """The most bytes of one file."""
    return 100 << 30 if storage else 2 << 30


def upload_lost() -> QueueUnavailable:
    return QueueUnavailable(
        "Redis no longer has the start of this upload, because it restarted or the upload "
        f"stalled for {IDLE_SECONDS // 60} minutes; upload the file again"
    )


async def describe(
    connection: Connection, owner: str, files: Sequence[str]
) -> dict[str, StoredFile]:
    """Those of the files that exist and are the owner's."""
    reply = await connection.run("file_describe", owner=owner, files=files)
    return msgspec.json.decode(reply, type=dict[str, StoredFile], strict=False)


async def content(connection: Connection, file: str) -> AsyncGenerator[bytes, None]:
    for number in count():
        if not (data := await chunk(connection, file, number)):
            return
        yield data


async def chunk(connection: Connection, file: str, name: int | str) -> bytes:
    """The one after a file's last is empty."""
    if not (reply := await connection.run("file_read", file=file, name=name)):
        raise NoSuchFile(file)
    chunks, storage, held = reply
    if name == chunks:
        return b""
    try:
        packed = await ObjectStore(storage.decode(), file).get(held)
        return await asyncio.to_thread(decompress, packed)
    except Damaged as error:
        raise DamagedFile(f"part of {file} {error} in the storage; upload it again") from None


async def delete(connection: Connection, file: str) -> None:
    if storage := await connection.run("file_delete", file=file):
        await ObjectStore(storage.decode(), file).purge()
        await connection.run("file_delete", file=file, purged=True)
