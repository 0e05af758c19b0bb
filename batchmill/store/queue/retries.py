"""Reopening a batch so that chosen rows run again.

A retry is stored before any row is touched, and carried out under a lease. If its caller dies or
fails part of the way, a router or the next retry finishes it.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import (
    FAILED,
    Completion,
    Escalation,
    QueueUnavailable,
    QuotaExceeded,
    Row,
    RowFilter,
    StoredResult,
    Usage,
    WrongState,
    first_answer,
    overlay,
    result_of,
)
from batchmill.store import counters
from batchmill.store.connection import Connection, milliseconds, renewing
from batchmill.store.packed import pack
from batchmill.store.queue import batches, damage
from batchmill.store.queue.parcels import StoredParcel, all_parcels
from batchmill.store.queue.seats import mean_seats
from batchmill.store.storage import ObjectStore

LEASE_SECONDS = 15.0
ONLY_FAILED = RowFilter(flags=(FAILED,))

_log = logging.getLogger("batchmill")

Pair = tuple[Row, StoredResult | None]
Known = Callable[[Row], Awaitable[Completion | None]]


class RetryOrder(Struct, frozen=True):
    """This is stored, so a new field needs a default."""

    rows: RowFilter | None = None  # that run again, besides those that never finished
    changes: dict[str, Any] = {}  # request fields, which stay with the rows that are given them
    escalation: Escalation | None = None  # only the rows that it takes

    @classmethod
    def escalating(cls, step: Escalation) -> "RetryOrder":
        return cls(RowFilter(), {"model": step.model}, step)


class _Named(Struct):
    model: str | None = None


def model_of(row: Row, queued_as: str) -> str:
    """The name of a row's model, given its parcel's."""
    return msgspec.json.decode(row.changes, type=_Named).model or queued_as


async def retry(
    connection: Connection,
    batch: str,
    order: RetryOrder,
    id: str | None = None,
    as_admin: bool = False,
    known: Known | None = None,
) -> None:
    """Of several calls with the same `id`, only one takes effect.

    A row that runs again takes along the answer that is `known`, which a replica only parses.
    """
    token = secrets.token_hex(12)
    outcome = await connection.run(
        "retry_begin",
        msgspec.json.encode(order),
        batch=batch,
        id=id or token,
        is_plain=order == RetryOrder(ONLY_FAILED),
        as_admin=as_admin,
        token=token,
        lease_ms=milliseconds(LEASE_SECONDS),
    )
    if outcome == b"running":
        raise WrongState(f"{batch} is still running; wait for its end, or cancel it first")
    batches.check_outcome(batch, outcome, "retried")
    await _HeldRetry(connection, batch, token, known).carry_out()


async def finish_abandoned(connection: Connection) -> str | None:
    """Carry out one retry whose lease has run out, and return its batch's id."""
    token = secrets.token_hex(12)
    found = await connection.run("retry_renew", token=token, lease_ms=milliseconds(LEASE_SECONDS))
    if found is None:
        return None
    await _HeldRetry(connection, batch := str(found[0].decode()), token).carry_out()
    return batch


class _HeldRetry:
    def __init__(
        self, connection: Connection, batch: str, token: str, known: Known | None = None
    ) -> None:
        self._known = known
        self._connection = connection
        self._batch = batch
        self._token = token

    async def carry_out(self) -> None:
        """It ends early if the batch is cancelled, or another process takes the retry over."""
        if not (stored := await self._renew()):
            return
        _, encoded, start, paused, storage = stored
        order = msgspec.json.decode(encoded, type=RetryOrder)
        if order.rows == ONLY_FAILED and paused in (b"restarts", b"storage"):
            order = replace(order, rows=None)  # resuming is all that was asked for
        try:
            with renewing(self._renew, LEASE_SECONDS):
                if order.changes and not start:
                    await self._check_room(order, in_redis=not storage)
                await self._reopen_all(order, start, ObjectStore(storage.decode(), self._batch))
        except (QueueUnavailable, QuotaExceeded) as error:
            is_kept = await self._run("retry_end", cause=str(error))
            await batches.describe_one(self._connection, self._batch)  # it may have been deleted
            if is_kept:
                error.args = (f"{error}; the retry is stored, and goes on once that is mended",)
            raise
        await self._run(
            "retry_end",
            model=order.changes.get("model"),
            escalation=order.escalation and msgspec.json.encode(order.escalation).decode(),
            is_sample=order.escalation and order.escalation.agreed is None,
        )

    async def _check_room(self, order: RetryOrder, in_redis: bool) -> None:
        """Each row that runs keeps the changes. Those rows are counted only if it may matter."""
        batch = await batches.describe_one(self._connection, self._batch)
        admit = partial(self._connection.run, "admission", owner=batch.owner, rows=0)
        size = len(msgspec.json.encode(order.changes))
        packed = size if in_redis else 0  # for a parcel, whose rows are compressed together
        try:
            await admit(bytes=batch.total * size, memory=batch.total * packed)
        except QuotaExceeded:
            gain = memory = 0
            async for parcel in all_parcels(self._connection, self._batch, not order.rows):
                after = (_reopened(*pair, order, parcel.name or "") for pair in parcel.rows)
                more = _changed_bytes(after) - _changed_bytes(parcel.rows) if parcel.name else 0
                gain, memory = gain + more, memory + min(more, packed)
            await admit(bytes=gain, memory=memory)

    async def _reopen_all(self, order: RetryOrder, start: int, objects: ObjectStore) -> None:
        recounted = False
        async for parcel in all_parcels(self._connection, self._batch, not order.rows, start):
            if not recounted and (parcel.damage or any(map(damage.is_lost, parcel.records))):
                await self._recount()
                recounted = True
            if parcel.name is None:
                continue
            after = [_reopened(*pair, order, parcel.name) for pair in parcel.rows]
            if after == parcel.rows:
                continue
            if known := self._known:
                after = [(r if its else replace(r, cached=await known(r)), its) for r, its in after]
            if "rows" in parcel.damage:
                _log.warning(
                    f"{self._batch} has damaged rows, which cannot run again; submit them anew"
                )
            elif not await self._reopen(objects, parcel, after, order):
                return

    async def _recount(self) -> None:
        """The counters still hold what lost results added, and nothing says how much that was."""
        tokens = Usage.__struct_fields__
        counts = Counter(dict.fromkeys(("succeeded", *tokens), 0))
        async for parcel in all_parcels(self._connection, self._batch):
            counts.update(counters.count_stored(parcel.rows))
        await self._run("recount", counts=counts, tokens=tokens)

    async def _reopen(
        self, objects: ObjectStore, parcel: StoredParcel, after: list[Pair], order: RetryOrder
    ) -> bool:
        """False if the lease is gone."""

        def models(pairs: list[Pair]) -> list[str | None]:
            return [None if record else model_of(row, parcel.name or "") for row, record in pairs]

        kept = [record for _, record in after if record]
        taken = counters.count(record for _, record in parcel.rows if record) - counters.count(kept)
        left = Counter(filter(None, waiting := models(after)))
        names = list(left)
        marks = {None: "1"} | {n: chr(ord("1") + at) if at else "0" for at, n in enumerate(names)}
        left.subtract(filter(None, models(parcel.rows)))
        outcome = await self._run(
            "reopen",
            await objects.put(f"rows-{parcel.number}", pack([row for row, _ in after])),
            await objects.put(f"results-{parcel.number}", pack(kept)),
            parcel=parcel.number,
            alters=not order.escalation and bool(order.changes or taken["succeeded"]),
            done="".join(marks[name] for name in waiting),
            names=names,
            left=left,
            bytes=_changed_bytes(after) - _changed_bytes(parcel.rows),
            succeeded=taken["succeeded"],
            failed=taken["failed"],
            seats=mean_seats([row for row, record in after if not record]),
        )
        if outcome < 0:
            await objects.purge()  # the batch was deleted, perhaps before the objects were written
            raise batches.not_found(self._batch)
        return bool(outcome)

    async def _renew(self) -> Any:
        return await self._run("retry_renew", lease_ms=milliseconds(LEASE_SECONDS))

    async def _run(self, script: str, *payloads: bytes, **named: Any) -> Any:
        lease = {"batch": self._batch, "token": self._token}
        return await self._connection.run(script, *payloads, **lease, **named)


def _changed_bytes(pairs: Iterable[Pair]) -> int:
    return sum(len(row.changes) for row, _ in pairs)


def _reopened(row: Row, record: StoredResult | None, order: RetryOrder, queued_as: str) -> Pair:
    changes = msgspec.json.decode(row.changes)
    if record:
        if not (order.rows and order.rows.matches(row, record)):
            return row, record
        if step := order.escalation:
            if not step.takes(result := result_of(record)):
                return row, record
            row = replace(row, first=first_answer(result, step.model))
        elif "model" in order.changes:
            row = replace(row, first=None)
        row = replace(row, earlier=record, redo=order.rows.choices_in(record))
        # In format 1, a retry on another model moved the whole parcel there.
        own = msgspec.json.decode(row.body or b"{}", type=_Named).model
        if own not in (None, queued_as):
            changes = {"model": own} | changes
    redo = row.redo if order.changes.keys().isdisjoint(("n", "model")) else ()
    merged = msgspec.json.encode(overlay(changes, order.changes))
    cached = None if record or order.changes else row.cached
    return replace(row, changes=merged, redo=redo, cached=cached), None
