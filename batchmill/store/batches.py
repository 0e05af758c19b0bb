"""Published batches: finding, describing, steering and deleting them."""

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from itertools import count as count_from
from typing import Literal

import msgspec
from msgspec import Struct

from batchmill.protocol import BatchNotFound, InvalidInput
from batchmill.store import files
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.storage import ObjectStore, StorageUnavailable

PAGE = 200


class StoredBatch(Struct, frozen=True):
    """A batch's stored fields at one moment, in milliseconds on Redis's clock."""

    id: str
    now: int
    fields: dict[str, str]

    @property
    def is_ticket(self) -> bool:
        """Whether these stand in for a batch whose file is being validated, or never became one."""
        return "errors" in self.fields

    @property
    def is_active(self) -> bool:
        return self.fields["state"] in ("validating", "running")


def new_id(prefix: str = "batch_") -> str:
    """The time comes first, so that ids sort by age."""
    return f"{prefix}{time.time_ns() // 1000:013x}{secrets.token_hex(6)}"


def not_found(batch: str) -> BatchNotFound:
    return BatchNotFound(f"there is no batch {batch!r}; `batchmill list` shows those that exist")


async def find_key(connection: Connection, owner: str, key: str) -> tuple[str, str] | None:
    """The id and digest of the batch that has this key."""
    reply = await connection.run("find_key", owner=owner, key=key)
    return (reply[0].decode(), reply[1].decode()) if reply else None


async def describe(
    connection: Connection, batches: Sequence[str], tickets: bool = False
) -> list[StoredBatch]:
    """Those of the batches that exist, in the order given.

    With `tickets`, so do those whose file is being validated, or never became a batch.
    """
    found = []
    for start in range(0, len(batches), PAGE):
        page = batches[start : start + PAGE]
        reply = msgspec.json.decode(await connection.run("describe", batches=page, tickets=tickets))
        found += [
            StoredBatch(batch, int(reply["now"]), reply["batches"][batch])
            for batch in page
            if batch in reply["batches"]
        ]
    return found


async def describe_one(connection: Connection, batch: str, tickets: bool = False) -> StoredBatch:
    for found in await describe(connection, [batch], tickets):
        return found
    raise not_found(batch)


async def owned(
    connection: Connection,
    owner: str,
    kind: Literal["files", "tickets", "batches"],
    after: str | None = None,
    count: int = PAGE,
    newest_first: bool = True,
) -> list[str]:
    """A page of an owner's ids. `after` marks a place even once its object has been deleted."""
    place = {"after": after or None, "count": count, "newest_first": newest_first}
    while (ids := await connection.run("owned", owner=owner, kind=kind, **place)) is None:
        pass
    return [id.decode() for id in ids]


async def all_owned(
    connection: Connection, owner: str, kind: Literal["files", "tickets", "batches"]
) -> AsyncIterator[list[str]]:
    page: list[str] = []
    while page := await owned(connection, owner, kind, page[-1] if page else None):
        yield page


async def listed(connection: Connection, owner: str | None = None) -> AsyncIterator[StoredBatch]:
    """Every batch, or one owner's, newest first."""
    if owner is not None:
        async for page in all_owned(connection, owner, "batches"):
            for description in await describe(connection, page):
                yield description
        return
    async for page in _indexed(connection, "batches"):
        for description in await describe(connection, page):
            yield description


async def listed_with_tickets(
    connection: Connection, owner: str | None = None
) -> AsyncIterator[StoredBatch]:
    """As `listed`, with the tickets that stand in for a batch among them."""
    sources = (
        [_indexed(connection, "validating"), _indexed(connection, "ended")]
        if owner is None
        else [all_owned(connection, owner, "tickets")]
    )
    tickets: dict[str, StoredBatch] = {}
    for pages in sources:
        async for page in pages:
            found = await describe(connection, page, tickets=True)
            tickets |= {each.id: each for each in found if each.is_ticket}
    waiting = sorted(tickets)
    async for batch in listed(connection, owner):
        while waiting and waiting[-1] > batch.id:
            yield tickets[waiting.pop()]
        if batch.id not in tickets:  # it was published meanwhile
            yield batch
    for id in reversed(waiting):
        yield tickets[id]


async def every_id(connection: Connection) -> list[str]:
    """Of every owner's batches and tickets, newest first."""
    indexes = ("validating", "ended", "batches")  # a ticket moves on in this order
    pages = [page for index in indexes async for page in _indexed(connection, index)]
    return sorted({id for page in pages for id in page}, reverse=True)


async def _indexed(connection: Connection, index: str) -> AsyncIterator[list[str]]:
    seen: set[str] = set()  # a batch published meanwhile shifts the pages
    for start in count_from(0, PAGE):
        page = [
            id.decode() for id in await connection.run("list", index=index, start=start, count=PAGE)
        ]
        yield [id for id in page if id not in seen]
        if len(page) < PAGE:
            return
        seen.update(page)


async def cancel(connection: Connection, batch: str) -> None:
    if not await connection.run("cancel", batch=batch):
        raise not_found(batch)


async def pause(connection: Connection, batch: str, paused: bool) -> None:
    outcome = await connection.run("pause", batch=batch, pause=paused)
    _check_steered(batch, outcome, "paused" if paused else "resumed")


async def prioritize(connection: Connection, batch: str, priority: int, limited: bool) -> None:
    outcome = await connection.run("prioritize", batch=batch, priority=priority, limited=limited)
    _check_steered(batch, outcome, "given a priority")


def _check_steered(batch: str, outcome: bytes | None, done: str) -> None:
    if outcome is None:
        raise not_found(batch)
    if outcome != b"done":
        why = "a retry is choosing its rows" if outcome == b"retry" else f"it is {outcome.decode()}"
        can_retry = done == "resumed" and outcome in (b"cancelled", b"expired")
        advice = "; `retry` runs its unfinished rows" * can_retry
        raise InvalidInput(
            f"{batch} cannot be {done}: {why.replace('is failed', 'failed')}{advice}"
        )


async def note_result_files(connection: Connection, batch: StoredBatch, **note: object) -> None:
    """Record something about the files that an ended batch's results make; see the script."""
    await connection.run("result_file", batch=batch.id, finished=batch.fields["finished"], **note)


async def delete(
    connection: Connection, batch: str, only: Literal["draft", "due"] | None = None
) -> None:
    """Objects go before the keys that name them, so an interrupted delete can be finished."""
    more, purged = True, False
    while more:
        more, storage = await connection.run("delete", batch=batch, only=only, purged=purged)
        if storage:
            await ObjectStore(storage.decode(), batch).purge()
            purged = True


async def delete_due(connection: Connection, retention_seconds: float | None = None) -> None:
    """Delete the batches and files that are abandoned, half deleted or past their time."""
    due = await connection.run("due", retention_ms=milliseconds(retention_seconds))
    failure = None
    removers: list[Callable[..., Awaitable[object]]] = [partial(delete, only="due"), files.delete]
    for remove, ids in zip(removers, due, strict=True):
        for id in ids:
            try:
                await remove(connection, id.decode())
            except StorageUnavailable as error:  # the others may have another storage
                failure = error
    if failure:
        raise failure
