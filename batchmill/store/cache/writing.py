"""Adding answers to a cache. One process does that at a time, under a lease."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec
from msgspec import Raw

from batchmill.protocol import QueueUnavailable
from batchmill.store.connection import Connection, milliseconds, renewing
from batchmill.store.entries import BLOCK_ENTRIES, INDEX, BlockIndex, Entry, Origin
from batchmill.store.packed import Damaged, pack, unpack
from batchmill.store.queue import batches
from batchmill.store.storage import ObjectStore, StorageUnavailable

LEASE_SECONDS = 10.0
WAIT_SECONDS = 0.1
BLOCK_BYTES = 2 << 20  # a block ends with the entry that takes it past this
# A segment with fewer of both takes more. Its index is then written again, and so must stay small;
# but a lookup reads every segment's, and so there must be few.
OPEN_ENTRIES, OPEN_BLOCKS = 16_384, 1024
# So many entries or bytes wait in memory before they are to be written.
WAITING_ENTRIES, WAITING_BYTES = 16_384, 32 << 20

_encode = msgspec.msgpack.Encoder().encode

Waiting = dict[bytes, tuple[bytes, bool, int]]  # by key: the entry, if it is fixed, and its size


class NotHeld(Exception):
    """The cache has been deleted, or another process is writing to it."""


class CacheWriter:
    def __init__(self, connection: Connection, cache: str, token: str) -> None:
        self._run = partial(connection.run, cache=cache, token=token)
        self._waiting: dict[Origin, Waiting] = {}
        self._entries = self._bytes = 0
        self.request: dict[str, str] = {}  # as a `Segment` has it

    @property
    def is_full(self) -> bool:
        return self._entries >= WAITING_ENTRIES or self._bytes >= WAITING_BYTES

    def add(self, origin: Origin, entry: Entry) -> None:
        packed, completion = _encode(entry), entry.completion
        waiting = self._waiting.setdefault(origin, {})
        waiting[entry.key] = packed, completion.fixed, completion.size
        self._entries += 1
        self._bytes += len(packed)

    async def flush(self) -> None:
        for origin, waiting in self._waiting.items():
            await self._append(origin, waiting)
        self._waiting.clear()
        self._entries = self._bytes = 0

    async def _append(self, origin: Origin, waiting: Waiting, is_new: bool = False) -> None:
        about = msgspec.json.encode(origin)
        opened = await self._run(
            "segment_open",
            about,
            segment=batches.new_id("segment_"),
            kind=hashlib.sha256(about).hexdigest()[:24],
            entries=0 if is_new else OPEN_ENTRIES,
            blocks=OPEN_BLOCKS,
        )
        if opened is None:
            raise NotHeld
        id, storage, first, held_index = opened
        objects = ObjectStore(storage.decode(), id.decode(), is_new=not first)
        try:
            index = unpack(await objects.get(held_index), list[BlockIndex]) if first else []
        except (Damaged, StorageUnavailable):
            return await self._append(origin, waiting, is_new=True)
        blocks = await asyncio.to_thread(_blocks_of, waiting, index)
        parts = {str(first + number): block for number, block in enumerate(blocks)}
        held = await objects.put_all(parts | {INDEX: await asyncio.to_thread(pack, index)})
        outcome = await self._run(
            "segment_add",
            msgspec.json.encode(self.request),
            *held,
            segment=id.decode(),
            first=first,
            entries=len(waiting),
            bytes=sum([size for _, _, size in waiting.values()]),
        )
        if outcome < 0:
            await objects.purge()  # it was deleted, perhaps before the objects were written
        if outcome <= 0:
            raise NotHeld
        await objects.remove(held_index)


def _blocks_of(waiting: Waiting, index: list[BlockIndex]) -> list[bytes]:
    """It adds each of them to `index`."""
    blocks: list[bytes] = []
    keys: list[bytes] = []
    size = 0
    for left, (key, (packed, _, _)) in enumerate(waiting.items(), start=1 - len(waiting)):
        keys.append(key)
        size += len(packed)
        if len(keys) == BLOCK_ENTRIES or size >= BLOCK_BYTES or not left:
            entries, fixed, _ = zip(*map(waiting.__getitem__, keys), strict=True)
            blocks.append(pack([*map(Raw, entries)]))
            index.append(BlockIndex(keys, bytes(fixed), max(map(len, entries))))
            keys, size = [], 0
    return blocks


@asynccontextmanager
async def writing(connection: Connection, cache: str, waits: bool) -> AsyncIterator[CacheWriter]:
    """Raises `NotHeld`. What has not been flushed by the end is dropped."""
    token = secrets.token_hex(12)
    hold = partial(connection.run, "cache_hold", cache=cache, token=token)
    renew = partial(hold, lease_ms=milliseconds(LEASE_SECONDS))
    while (outcome := await renew()) == b"busy" and waits:  # noqa: ASYNC110
        await asyncio.sleep(WAIT_SECONDS)
    if outcome != b"held":
        raise NotHeld
    try:
        with renewing(renew, LEASE_SECONDS):
            yield CacheWriter(connection, cache, token)
    finally:
        with suppress(QueueUnavailable, TimeoutError):  # then the lease runs out
            async with asyncio.timeout(2):
                await hold(lease_ms=0)


async def create_cache(connection: Connection, owner: str, name: str) -> str:
    """The id of this cache, which a batch would otherwise make as it is published."""
    new = batches.new_id("cache_")
    return str((await connection.run("cache_create", owner=owner, name=name, cache=new)).decode())
