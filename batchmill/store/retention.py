"""Deleting what is abandoned, half deleted or past its time."""

from collections.abc import Awaitable, Callable
from functools import partial

from batchmill.store.connection import Connection, milliseconds
from batchmill.store.queue import batches
from batchmill.store.storage import StorageUnavailable
from batchmill.store.uploads import files


async def delete_due(connection: Connection, retention_seconds: float | None = None) -> None:
    due = await connection.run("due", retention_ms=milliseconds(retention_seconds))
    failure = None
    removers: list[Callable[..., Awaitable[object]]] = [
        partial(batches.delete, only="due"),
        files.delete,
    ]
    for remove, ids in zip(removers, due, strict=True):
        for id in ids:
            try:
                await remove(connection, id.decode())
            except StorageUnavailable as error:  # the others may have another storage
                failure = error
    if failure:
        raise failure
