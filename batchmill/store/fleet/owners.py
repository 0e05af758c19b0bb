"""Owners' weights and quotas. They are kept in Redis, where the scripts apply them."""

import asyncio
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from batchmill.protocol import DEFAULT_OWNER, QueueUnavailable
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.storage import storage_in_use

KEEP_SECONDS = 2
ROOM_SECONDS = 5  # between measurements, each of which holds for long enough to bridge a restart
ROOM_KEPT_SECONDS = 3600
UNTOLD_MEMORY = 8 << 30  # of a Redis that will not say how much it has
SHARE_KEPT_SECONDS = 3  # so long, a dead API replica's requests still count
OBJECT_STORE_BYTES = 10 << 40  # for one owner

Owners = Mapping[str, object]


def in_force(owners: Owners) -> dict[str, dict[str, Any]]:
    """Each owner takes from `default` whatever it does not set. Being an admin is no limit."""
    given = {name: msgspec.to_builtins(its) for name, its in owners.items()}
    merged = {name: given.get(DEFAULT_OWNER, {}) | its for name, its in given.items()}
    return {name: {k: v for k, v in its.items() if k != "admin"} for name, its in merged.items()}


async def adopt_limits(connection: Connection, owners: Owners, *, alone: bool) -> None:
    """Apply a starting service's `owners`. If it has none, any that are running decide."""
    if owners or alone:
        await _store(connection, owners)


async def keep_limits(connection: Connection, current: Callable[[], Owners]) -> None:
    """Until cancelled, store them whenever they change, or Redis has lost its data."""
    stored: Owners = {}
    while True:
        if (owners := current()) or stored:
            with suppress(QueueUnavailable):
                await _store(connection, owners, if_missing=owners == stored)
                stored = owners
        await asyncio.sleep(KEEP_SECONDS)


async def keep_room(connection: Connection) -> None:
    """Until cancelled, hold each owner to half of Redis's memory and of the storage's disk."""
    while True:
        with suppress(QueueUnavailable):
            room = msgspec.json.encode(await room_of(connection)).decode()
            await connection.run("limits", room=room, keep_ms=milliseconds(ROOM_KEPT_SECONDS))
        await asyncio.sleep(ROOM_SECONDS)


async def room_of(connection: Connection) -> dict[str, int]:
    storage, memory = await storage_in_use(connection), UNTOLD_MEMORY
    with suppress(QueueUnavailable):
        info = await connection.info()
        memory = info.get("maxmemory") or info.get("total_system_memory") or memory
    room = {"max_redis_bytes": memory // 2}
    if storage:
        room["max_stored_bytes"] = OBJECT_STORE_BYTES
        with suppress(OSError):  # it is no folder
            disk = await asyncio.to_thread(shutil.disk_usage, storage.removeprefix("file://"))
            room["max_stored_bytes"] = disk.total // 2
    return room


async def share_of(
    connection: Connection, replica: str, owner: str, kind: str, limit: int, held: int, wanted: int
) -> int:
    """How many of an owner's requests of one kind an API replica may have open."""
    whose = {"replica": replica, "owner": owner, "kind": kind}
    counts = {"limit": limit, "held": held, "wanted": wanted}
    keep_ms = milliseconds(SHARE_KEPT_SECONDS)
    return int(await connection.run("share", **whose, **counts, keep_ms=keep_ms))


async def _store(connection: Connection, owners: Owners, if_missing: bool = False) -> None:
    encoded = {name: msgspec.json.encode(its).decode() for name, its in in_force(owners).items()}
    await connection.run("limits", limits=encoded, if_missing=if_missing)
