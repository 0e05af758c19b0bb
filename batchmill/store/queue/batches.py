"""Published batches: finding, describing, pausing and deleting them."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Literal

import msgspec

from batchmill.protocol import BatchNotFound, InvalidInput, WrongState
from batchmill.store.connection import Connection
from batchmill.store.queue.state import BatchState, state_from
from batchmill.store.storage import ObjectStore

PAGE = 200
_OBSTACLES = {
    b"retry": "a retry is choosing its rows",
    b"retired": "its rows were deleted",
    b"program": "its rows are a program's calls; run that again, which with a cache repeats none",
    b"failed": "it failed",
    b"admin": "an admin has paused it, so only an admin can",
    b"ceiling": "an admin has lowered it, so only an admin can raise it",
}


def new_id(prefix: str = "batch_") -> str:
    """The time comes first, so that ids sort by age."""
    return f"{prefix}{time.time_ns() // 1000:013x}{secrets.token_hex(6)}"


def not_found(batch: str) -> BatchNotFound:
    return BatchNotFound(f"there is no batch {batch!r}; `batchmill list` shows those that exist")


async def with_key(connection: Connection, owner: str, key: str) -> BatchState | None:
    batch = await connection.run("find_key", owner=owner, key=key)
    return next(iter(await describe(connection, [batch.decode()] if batch else [])), None)


async def described(connection: Connection, batches: Sequence[str]) -> AsyncIterator[BatchState]:
    """Those of the batches that exist, in the order given."""
    start = 0
    while page := batches[start : start + PAGE]:
        reply = msgspec.json.decode(await connection.run("describe", batches=page))
        now, known, passed = int(reply["now"]), reply["found"], reply["passed"]
        start += passed
        for batch in filter(known.__contains__, page[:passed]):
            yield state_from(batch, now, known[batch])


async def describe(connection: Connection, batches: Sequence[str]) -> list[BatchState]:
    return [found async for found in described(connection, batches)]


async def labels(connection: Connection, batch: str) -> dict[str, str]:
    return msgspec.json.decode(await connection.run("labels", batch=batch), type=dict[str, str])


async def describe_one(connection: Connection, batch: str) -> BatchState:
    for found in await describe(connection, [batch]):
        return found
    raise not_found(batch)


async def describe_rows(connection: Connection, batch: str) -> BatchState:
    """For a reader of its parcels, to whom a batch without rows is none."""
    if not (found := await describe_one(connection, batch)).has_rows:
        raise not_found(batch)
    return found


async def ids(
    connection: Connection,
    kind: Literal["files", "batches"],
    owner: str | None,
    after: str | None = None,
    count: int = PAGE,
    newest_first: bool = True,
) -> list[str]:
    """A page of them. `after` marks a place even once its object has been deleted."""
    place = {"after": after or None, "count": count, "newest_first": newest_first}
    return [id.decode() for id in await connection.run("list", kind=kind, owner=owner, **place)]


async def listed(
    connection: Connection, owner: str | None = None, after: str | None = None, first: int = PAGE
) -> AsyncIterator[BatchState]:
    """Every batch, or one owner's, newest first. So many are read at `first`."""
    while page := await ids(connection, "batches", owner, after, first):
        async for found in described(connection, page):
            yield found
        after, first = page[-1], PAGE


async def cancel(connection: Connection, batch: str) -> None:
    if not await connection.run("cancel", batch=batch):
        raise not_found(batch)


async def pause(connection: Connection, batch: str, paused: bool, as_admin: bool = False) -> None:
    outcome = await connection.run("pause", batch=batch, pause=paused, as_admin=as_admin)
    check_outcome(batch, outcome, "paused" if paused else "resumed")


async def prioritize(connection: Connection, batch: str, priority: int, as_admin: bool) -> None:
    outcome = await connection.run("prioritize", batch=batch, priority=priority, as_admin=as_admin)
    check_outcome(batch, outcome, "given this priority")


def check_outcome(batch: str, outcome: bytes | None, done: str) -> None:
    if outcome is None:
        raise not_found(batch)
    if outcome not in (b"done", b"held"):
        why = _OBSTACLES.get(outcome, f"it is {outcome.decode()}")
        can_retry = done == "resumed" and outcome in (b"cancelled", b"expired")
        advice = "; `retry` runs its unfinished rows" * can_retry
        kind = WrongState if outcome in (b"admin", b"ceiling") else InvalidInput
        raise kind(f"{batch} cannot be {done}: {why}{advice}")


async def note_result_files(connection: Connection, batch: BatchState, **note: object) -> None:
    """Note something about the files that an ended batch's results make; see the script."""
    await connection.run("result_file", batch=batch.id, finished=str(batch.finished), **note)


async def delete(
    connection: Connection,
    batch: str,
    only: Literal["staged", "due"] | None = None,
    collected: bool = False,
) -> str | None:
    """Objects go before the keys that name them, so an interrupted delete can be finished.

    If a cache lacks some of its answers, it is only cancelled, and that cache's id is returned.
    """
    step = partial(connection.run, "delete", batch=batch, only=only, collected=collected)
    more, purged = True, False
    while more:
        more, storage, *cache = await step(purged=purged)
        if storage:
            await ObjectStore(storage.decode(), batch).purge()
            purged = True
    return cache[0].decode() if cache else None
