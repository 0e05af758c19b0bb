"""Batches that exist before their rows, and take parcels from several writers until closed."""

import asyncio
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from batchmill.protocol import QueueOptions, Row, WrongState
from batchmill.store.connection import Connection
from batchmill.store.counters import bytes_in
from batchmill.store.packed import pack
from batchmill.store.queue import batches, facets
from batchmill.store.queue.seats import mean_seats
from batchmill.store.queue.staging import StagedBatch, describe_staged
from batchmill.store.storage import ObjectStore

RETRY_POLL_SECONDS = 0.2


async def open_batch(connection: Connection, options: QueueOptions) -> str:
    return (await StagedBatch(connection, options, is_open=True).publish(""))[0]


async def append(connection: Connection, batch: str, name: str, rows: Sequence[Row]) -> int:
    """Queue a parcel for the model called `name`. Returns the index that its first row got."""
    if not (found := await describe_staged(connection, batch)):
        raise batches.not_found(batch)
    objects = ObjectStore(found.storage, batch, is_new=True)
    parcel, first, writer = found.parcels, found.total, secrets.token_hex(8)
    while True:
        numbered = [replace(row, index=index) for index, row in enumerate(rows, start=first)]
        reply = await connection.run(
            "append",
            await objects.put(f"rows-{parcel}", pack(numbered)),
            batch=batch,
            writer=writer,
            parcel=parcel,
            first=first,
            rows=len(rows),
            bytes=sum(map(bytes_in, rows)),
            name=name,
            facets=facets.at_first(len(rows), []),
            seats=mean_seats(rows),
        )
        match reply:
            case [b"added"]:
                return first
            case [b"taken", parcel, first]:
                pass
            case [b"retry"]:
                await asyncio.sleep(RETRY_POLL_SECONDS)
            case [b"closed"]:
                raise WrongState(f"{batch} takes no more rows")
            case _:
                await objects.purge()  # it was deleted, perhaps before the object was written
                raise batches.not_found(batch)


async def close(connection: Connection, batch: str) -> None:
    if not await connection.run("close", batch=batch):
        raise batches.not_found(batch)
