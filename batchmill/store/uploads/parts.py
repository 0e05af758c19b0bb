"""Files that are uploaded in parts, which come in any order and are put in one at the end."""

import secrets
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from batchmill.store.connection import Connection
from batchmill.store.queue import batches
from batchmill.store.uploads import files
from batchmill.store.uploads.files import Declared


class StoredPart(Struct, frozen=True, array_like=True):
    chunks: int
    bytes: int


class PartedFile(Struct, frozen=True):
    """Times are milliseconds on Redis's clock."""

    file: str
    declared: Declared
    parts: dict[str, StoredPart]
    received: int  # bytes, in whole parts or not
    is_complete: bool
    opened: int
    now: int

    def chunks_of(self, parts: Sequence[str]) -> list[str]:
        return [f"{part}-{n}" for part in parts for n in range(self.parts[part].chunks)]


class PartUpload(files.ChunkWriter):
    """The chunks of one that is not finished go with the file."""

    def __init__(self, connection: Connection, file: str, owner: str) -> None:
        self.part = f"part_{secrets.token_hex(12)}"
        super().__init__(connection, file, owner, prefix=f"{self.part}-")

    async def finish(self) -> None:
        about = msgspec.json.encode(StoredPart(await self.store_rest(), self.size)).decode()
        await self.put(part=self.part, about=about)


async def start(connection: Connection, owner: str, declared: Declared) -> PartedFile:
    writer = files.ChunkWriter(connection, batches.new_id("file-"), owner)
    about = msgspec.json.encode(declared).decode()
    await writer.put(start=True, declared=about, expected=declared.bytes)
    if not (started := await describe(connection, owner, writer.id)):
        raise files.upload_lost()
    return started


async def describe(connection: Connection, owner: str, file: str) -> PartedFile | None:
    if not (reply := await connection.run("file_parts", file=file, owner=owner)):
        return None
    declared, state, opened, received, now, flat = reply
    parts = {
        part.decode(): msgspec.json.decode(about, type=StoredPart)
        for part, about in zip(flat[::2], flat[1::2], strict=True)
    }
    declared = msgspec.json.decode(declared, type=Declared)
    return PartedFile(file, declared, parts, int(received), state == b"ready", int(opened), now)
