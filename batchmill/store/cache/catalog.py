"""Listing caches, and deleting them and their segments."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime

from msgspec import Struct

from batchmill.protocol import CacheNotFound, excerpt
from batchmill.store.connection import Connection
from batchmill.store.storage import ObjectStore


class CacheInfo(Struct, frozen=True):
    name: str
    owner: str
    answers: int
    bytes: int  # that count among its owner's stored bytes
    created_at: datetime
    used_at: datetime


async def listed(connection: Connection, owner: str | None) -> AsyncIterator[CacheInfo]:
    """Every cache, or one owner's, newest first."""
    after = None
    while page := await connection.run("cache_list", owner=owner, after=after):
        after = page[-1][0].decode()
        for _, name, its_owner, answers, size, *moments in page:
            created, used = (datetime.fromtimestamp(at / 1000, UTC) for at in moments)
            yield CacheInfo(name.decode(), its_owner.decode(), answers, size, created, used)


async def find(connection: Connection, owner: str, name: str) -> tuple[str, list[str]] | None:
    """A cache's id, and the batches that may have answers which it lacks."""
    found = await connection.run("cache_find", owner=owner, name=name)
    return (found[0].decode(), [batch.decode() for batch in found[1]]) if found else None


async def delete(connection: Connection, owner: str, name: str) -> None:
    if not (found := await find(connection, owner, name)):
        raise CacheNotFound(
            f"{owner!r} has no cache {excerpt(name)!r}; `batchmill caches` shows those that exist"
        )
    await delete_by_id(connection, found[0])


async def delete_by_id(connection: Connection, cache: str, unused_since: int | None = None) -> None:
    while segments := await connection.run("cache_delete", cache=cache, unused_since=unused_since):
        for segment in segments:
            await delete_segment(connection, segment.decode())


async def delete_segment(connection: Connection, id: str, unused_since: int | None = None) -> None:
    """Objects go before the keys that name them, so an interrupted delete can be finished."""
    if storage := await connection.run("segment_delete", segment=id, unused_since=unused_since):
        await ObjectStore(storage.decode(), id).purge()
        await connection.run("segment_delete", segment=id, purged=True)
