"""Reopening a batch so that chosen rows run again."""

import logging
import secrets
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from batchmill.protocol import (
    InvalidInput,
    QueueUnavailable,
    Record,
    Row,
    RowFilter,
    Usage,
    is_doubtful,
    lowest_confidence,
    overlay,
)
from batchmill.store import batches, counters, damage
from batchmill.store.connection import Connection
from batchmill.store.packed import pack
from batchmill.store.parcels import StoredParcel, all_parcels
from batchmill.store.seats import mean_seats
from batchmill.store.storage import ObjectStore

FAILED = "failed"

_log = logging.getLogger("batchmill")


def choices_to_redo(
    record: Record, wanted: Collection[str], below: float = 0
) -> tuple[int, ...] | None:
    """None if the result stays. Otherwise the choices to run again, where none means all."""
    if record.completion is None:
        return () if FAILED in wanted else None
    if not (any(flag in wanted for flag in record.completion.flags) or is_doubtful(record, below)):
        return None
    choices = msgspec.json.decode(record.completion.body).get("choices", ())
    chosen = tuple(
        choice["index"]
        for choice in choices
        if any(flag in wanted for flag in choice["flags"])
        or ((lowest := lowest_confidence(choice)) is not None and lowest < below)
    )
    return chosen if len(chosen) < len(choices) else ()


async def retry(
    connection: Connection,
    batch: str,
    wanted: Collection[str],
    changes: dict[str, Any],
    request: str | None = None,
    below: float = 0,
    only: RowFilter | None = None,
) -> None:
    """Queue the rows that are `wanted` (flags, or FAILED), whose confidence is `below` this, or
    that never finished. With `only`, the rows that it matches are wanted instead.

    A `model` among the changes holds for later retries too, since a parcel has only one.
    Of several calls with the same `request`, only one takes effect.
    """
    token = secrets.token_hex(12)
    reply = await connection.run(
        "retry_begin", batch=batch, token=token, request=request, model=changes.get("model")
    )
    if reply is None:
        raise batches.not_found(batch)
    was, objects = reply[0].decode(), ObjectStore(reply[1].decode(), batch)
    if was == "retried":
        return
    if was == "running":
        raise InvalidInput(f"{batch} is still running; wait for its end, or cancel it first")
    if model := reply[2].decode():
        changes = changes | {"model": model}
    if was in ("restarts", "storage"):  # resuming is all that was asked for
        wanted = set(wanted) - {FAILED}
    recounted = False
    try:
        async for parcel in all_parcels(
            connection, batch, skip_sealed=not (wanted or below or only)
        ):
            if not recounted and (parcel.damage or any(map(damage.is_lost, parcel.records))):
                await _recount(connection, batch, token)
                recounted = True
            after = [_reopened(*pair, wanted, below, only, changes) for pair in parcel.rows]
            if parcel.name is None or after == parcel.rows:
                continue
            if "rows" in parcel.damage:
                _log.warning(f"{batch} has damaged rows, which cannot run again; submit them anew")
            else:
                await _reopen(connection, objects, batch, token, parcel, after, model or None)
    except QueueUnavailable:
        await connection.run("retry_end", batch=batch, token=token, failed=True)
        await batches.describe_one(connection, batch)  # it may just have been deleted
        raise
    await connection.run("retry_end", batch=batch, token=token, request=request)


async def _recount(connection: Connection, batch: str, token: str) -> None:
    """The counters still hold what the lost results added, and nothing says how much that was."""
    tokens = Usage.__struct_fields__
    counts = Counter(dict.fromkeys(("succeeded", *tokens), 0))
    async for parcel in all_parcels(connection, batch):
        counts.update(counters.count_stored(parcel.rows))
    await connection.run("recount", batch=batch, token=token, counts=counts, tokens=tokens)


async def _reopen(
    connection: Connection,
    objects: ObjectStore,
    batch: str,
    token: str,
    parcel: StoredParcel,
    after: list[tuple[Row, Record | None]],
    model: str | None,
) -> None:
    kept = [record for _, record in after if record]
    taken = counters.count(record for _, record in parcel.rows if record) - counters.count(kept)
    outcome = await connection.run(
        "reopen",
        await objects.put(f"rows-{parcel.number}", pack([row for row, _ in after])),
        await objects.put(f"results-{parcel.number}", pack(kept)),
        batch=batch,
        token=token,
        parcel=parcel.number,
        name=model,
        done="".join("1" if record else "0" for _, record in after),
        succeeded=taken["succeeded"],
        failed=taken["failed"],
        seats=mean_seats([row for row, record in after if not record]),
    )
    if outcome < 0:
        await objects.purge()  # the batch was deleted, perhaps before the objects were written
        raise batches.not_found(batch)
    if not outcome:
        raise InvalidInput(f"{batch} was cancelled or retried again in the meantime")


def _reopened(
    row: Row,
    record: Record | None,
    wanted: Collection[str],
    below: float,
    only: RowFilter | None,
    changes: dict[str, Any],
) -> tuple[Row, Record | None]:
    if record:
        if only is None:
            redo = choices_to_redo(record, wanted, below)
        else:
            redo = (
                (choices_to_redo(record, only.flags) or ()) if only.matches(row, record) else None
            )
        if redo is None:
            return row, record
        row = replace(row, earlier=record, redo=redo)
    merged = msgspec.json.encode(overlay(msgspec.json.decode(row.changes), changes))
    redo = row.redo if changes.keys().isdisjoint(("n", "model")) else ()
    return replace(row, changes=merged, redo=redo), None
