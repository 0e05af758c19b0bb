"""Deleting batches, and whatever is abandoned, half deleted or past its time."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

from batchmill.store.cache import catalog
from batchmill.store.cache.collecting import collect
from batchmill.store.connection import Connection, is_full, is_outage, milliseconds
from batchmill.store.queue import batches
from batchmill.store.storage import StorageUnavailable
from batchmill.store.uploads import files

_log = logging.getLogger("batchmill")


async def delete_batch(
    connection: Connection, batch: str, only: Literal["due"] | None = None
) -> None:
    """Its cache gets its answers first. Nothing but an outage keeps it from being deleted."""
    if cache := await batches.delete(connection, batch, only):
        try:
            await collect(connection, batch, cache)
        except Exception as error:
            if is_outage(error) and not (is_full(error) or isinstance(error, StorageUnavailable)):
                raise
            _log.warning(f"{batch} is deleted before its cache has all of its answers: {error}")
        await batches.delete(connection, batch, only, collected=True)


async def delete_due(connection: Connection, retention_seconds: float | None = None) -> None:
    *due, since = await connection.run("due", retention_ms=milliseconds(retention_seconds))
    failure = None
    removers: list[Callable[..., Awaitable[object]]] = [
        partial(delete_batch, only="due"),
        files.delete,
        partial(catalog.delete_by_id, unused_since=since),
        partial(catalog.delete_segment, unused_since=since),
    ]
    for remove, ids in zip(removers, due, strict=True):
        for id in ids:
            try:
                await remove(connection, id.decode())
            except StorageUnavailable as error:  # the others may have another storage
                failure = error
    if failure:
        raise failure
