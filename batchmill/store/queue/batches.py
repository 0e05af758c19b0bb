"""Published batches: finding, describing, pausing and deleting them."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Literal

import msgspec

from batchmill.protocol import BatchNotFound, InvalidInput
from batchmill.store.connection import Connection
from batchmill.store.queue.state import BatchState, state_from
from batchmill.store.storage import ObjectStore

PAGE = 200
_OBSTACLES = {
    b"retry": "a retry is choosing its rows",
    b"retired": "its rows were deleted",
    b"failed": "it failed",
}


def new_id(prefix: str = "batch_") -> str:
    """The time comes first, so that ids sort by age."""
    return f"{prefix}{time.time_ns() // 1000:013x}{secrets.token_hex(6)}"


def not_found(batch: str) -> BatchNotFound:
    return BatchNotFound(f"there is no batch {batch!r}; `batchmill list` shows those that exist")


async def with_key(connection: Connection, owner: str, key: str) -> BatchState | None:
    batch = await connection.run("find_key", owner=owner, key=key)
    return next(iter(await describe(connection, [batch.decode()] if batch else [])), None)


async def describe(connection: Connection, batches: Sequence[str]) -> list[BatchState]:
    """Those of the batches that exist, in the order given."""
    found = []
    for start in range(0, len(batches), PAGE):
        page = batches[start : start + PAGE]
        reply = msgspec.json.decode(await connection.run("describe", batches=page))
        now, known = int(reply["now"]), reply["found"]
        found += [state_from(batch, now, known[batch]) for batch in page if batch in known]
    return found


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
        for found in await describe(connection, page):
            yield found
        after, first = page[-1], PAGE


async def cancel(connection: Connection, batch: str) -> None:
    if not await connection.run("cancel", batch=batch):
        raise not_found(batch)


async def pause(connection: Connection, batch: str, paused: bool) -> None:
    outcome = await connection.run("pause", batch=batch, pause=paused)
    _check_outcome(batch, outcome, "paused" if paused else "resumed")


async def prioritize(connection: Connection, batch: str, priority: int, limited: bool) -> None:
    outcome = await connection.run("prioritize", batch=batch, priority=priority, limited=limited)
    _check_outcome(batch, outcome, "given a priority")


def _check_outcome(batch: str, outcome: bytes | None, done: str) -> None:
    if outcome is None:
        raise not_found(batch)
    if outcome != b"done":
        why = _OBSTACLES.get(outcome, f"it is {outcome.decode()}")
        can_retry = done == "resumed" and outcome in (b"cancelled", b"expired")
        advice = "; `retry` runs its unfinished rows" * can_retry
        raise InvalidInput(f"{batch} cannot be {done}: {why}{advice}")


async def note_result_files(connection: Connection, batch: BatchState, **note: object) -> None:
    """Note something about the files that an ended batch's results make; see the script."""
    await connection.run("result_file", batch=batch.id, finished=str(batch.finished), **note)


async def delete(
    connection: Connection, batch: str, only: Literal["staged", "due"] | None = None
) -> None:
    """Objects go before the keys that name them, so an interrupted delete can be finished."""
    more, purged = True, False
    while more:
        more, storage = await connection.run("delete", batch=batch, only=only, purged=purged)
        if storage:
            await ObjectStore(storage.decode(), batch).purge()
            purged = True
