"""Copying a batch's answers into its cache.

A router does it as parcels are sealed. A lookup and a delete first do what is left, so that neither
needs a router. Replicas only say which model made each answer, and never wait for a cache.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from batchmill.protocol import BatchNotFound
from batchmill.store.cache.writing import NotHeld, writing
from batchmill.store.connection import Connection
from batchmill.store.entries import (
    HASH_BYTES,
    Entry,
    Filling,
    Origin,
    entry_of,
    filling_in,
    origin_of,
)
from batchmill.store.queue import batches
from batchmill.store.queue.parcels import StoredParcel, read_parcels
from batchmill.store.queue.retries import model_of

ENOUGH_PARCELS = 64  # a router waits for so many, unless the batch has ended
PARCELS_PER_STEP = 256


class _Uncollected(Struct, array_like=True):
    """As `lua/collect_read.lua` gives it."""

    parcels: list[int]
    after: int  # the place in the batch's list of sealed parcels that comes after them
    has_more: int
    end: bytes  # which end of the batch they complete, if any
    only_retried: int


async def collect(connection: Connection, batch: str, cache: str) -> None:
    """All that it has: of a batch that is running, its sealed parcels."""
    while await _step(connection, batch, cache, waits=True):
        pass


async def collect_due(connection: Connection) -> None:
    """Take a step for each batch in turn, for as long as any has enough to collect."""
    while due := await connection.run("collect_next", parcels=ENOUGH_PARCELS):
        await _step(connection, due[0].decode(), due[1].decode(), waits=False)


async def _step(connection: Connection, batch: str, cache: str, waits: bool) -> bool:
    """Whether there is more."""
    with suppress(NotHeld, BatchNotFound):
        async with writing(connection, cache, waits) as writer:
            if not (
                found := await connection.run("collect_read", batch=batch, most=PARCELS_PER_STEP)
            ):
                return False
            step = msgspec.convert(found, _Uncollected)
            filling = filling_in(await batches.labels(connection, batch))
            writer.request = filling.request
            async for parcel in read_parcels(connection, batch, dict.fromkeys(step.parcels)):
                for origin, entry in entries_in(parcel, filling, bool(step.only_retried)):
                    writer.add(origin, entry)
                await (writer.flush() if writer.is_full else asyncio.sleep(0))
            await writer.flush()
            await connection.run(
                "collect_end", batch=batch, after=step.after, end=step.end.decode()
            )
            return bool(step.has_more)
    return False


def entries_in(
    parcel: StoredParcel, filling: Filling, only_retried: bool
) -> Iterator[tuple[Origin, Entry]]:
    """A failure has none, and nor has an answer that came from the cache, which has no identity."""
    for row, record in parcel.rows:
        completion = record and not record.retry_error and record.completion
        if not (record and completion and completion.identity and row.cache_key):
            continue
        if record.first and completion.reused:
            continue
        name, changes = parcel.name or "", b""
        if row.changes != b"{}":  # an answer from another model is still to the same request
            name = model_of(row, name)
            changes = row.changes if msgspec.json.decode(row.changes).keys() - {"model"} else b""
        if changes and not filling.runs:
            continue
        fixed = completion.fixed and filling.dedupe and not changes
        # A program's next request has this very answer in it, down to the ids of its tool calls.
        is_for_all = fixed and not row.conversation
        if (is_for_all and completion.shared) or (only_retried and not row.earlier):
            continue
        key = row.cache_key[:HASH_BYTES] if is_for_all else row.cache_key
        origin = origin_of(completion, completion.identity, filling.runs if changes else ())
        yield origin, entry_of(key, name, changes, record, fixed)
