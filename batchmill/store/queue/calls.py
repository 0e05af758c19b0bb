"""An open batch, to which a program adds its calls as it makes them, and reads their results."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import Completion, Progress, RawChoice, Row, RowError, StoredResult, Usage
from batchmill.store import fleet
from batchmill.store.connection import Connection, milliseconds, quota_error_in
from batchmill.store.entries import (
    STEP_IDENTITY,
    CacheReader,
    Entry,
    Hits,
    entries_from,
    with_answers,
)
from batchmill.store.queue import batches
from batchmill.store.queue.parcels import FetchedParcel, fetch_parcels
from batchmill.store.queue.staging import PARCELS_PER_UPLOAD, UPLOAD_BYTES
from batchmill.store.queue.steps import PackedStep, parcel_step
from batchmill.store.storage import ObjectStore, StorageUnavailable

# A program that starts on the same cache takes one for dead that has been silent for this long.
SUCCEEDED_SECONDS = 5.0
REPLY_BYTES = 8 << 20  # a reply ends with the parcels that take it past this
STEP_UNKNOWN = RowError("step_not_recorded", "the cache has lost this step, so it runs again")


class CallParcel(Struct, frozen=True, array_like=True):
    name: str | None  # its model's; steps have none
    rows: list[Row]
    hits: Hits | None = None  # if the batch's cache has them
    values: list[str] = []  # of steps that are to be recorded, as JSON
    replica: str | None = None  # if their rows have begun: the one that has their contexts, or ""


class Calls(Struct, frozen=True):
    """All that a program has to say at one time. Saying it again changes nothing."""

    progress: Progress
    first: int = 0  # the number of its first parcel
    parcels: list[CallParcel] = []
    awaited: dict[int, int] = {}  # an earlier parcel -> how many of its results have been read
    ended: dict[str, list[int]] = {}  # a replica -> its conversations that are over
    unbegun: dict[str, int] = {}  # a model's name -> the calls that rows not yet begun will make
    close: bool = False


class Heard(Struct, frozen=True):
    """The reply to `Calls`."""

    state: str
    paused: str
    # A program's later parcels were refused for now, or lost in a restart. It sends them again.
    parcels: int
    total: int
    waiting: list[int]  # the awaited parcels that no replica has taken yet
    queued: list[int]  # the new ones that must run
    fetched: list[FetchedParcel]  # those that have new results


async def succeed_the_dead(connection: Connection, owner: str, cache: str) -> None:
    asked = {"owner": owner, "name": cache, "silent_ms": milliseconds(SUCCEEDED_SECONDS)}
    since, doubtful = await connection.run("program_succeed", **asked)
    while doubtful:
        await asyncio.sleep(0.1)
        _, doubtful = await connection.run("program_succeed", since=since, **asked)


async def exchange(
    connection: Connection, batch: str, storage: str, cache: CacheReader | None, calls: Calls
) -> Heard:
    reply = await connection.run(
        "program_report",
        batch=batch,
        progress=msgspec.json.encode(calls.progress).decode(),
        unbegun=calls.unbegun,
        ended={replica: ",".join(map(str, its)) for replica, its in calls.ended.items() if its},
        awaited=[part for parcel, seen in calls.awaited.items() for part in (str(parcel), seen)],
        close=calls.close,
    )
    if reply is None:
        raise batches.not_found(batch)
    state, paused, parcels, total, changed, waiting = reply
    answered: dict[int, bool] = {}  # for each parcel of this message, whether it has its results
    if calls.parcels and calls.first <= parcels and state == b"running":
        objects = ObjectStore(storage, batch, is_new=not parcels)
        async for steps in _packed(connection, cache, calls):
            if new := [step for step in steps if step.about["parcel"] >= parcels]:
                parcels, total = await _append(connection, batch, objects, new)
            answered |= {step.about["parcel"]: "counts" in step.about for step in steps}
            if steps[-1].about["parcel"] >= parcels:
                break
    queued: list[int] = []
    for number in range(calls.first, min(calls.first + len(answered), parcels)):
        (changed if answered[number] else queued).append(number)
    fetched = await _fetch(connection, batch, changed, calls.awaited)
    return Heard(state.decode(), paused.decode(), parcels, total, waiting, queued, fetched)


async def _packed(
    connection: Connection, cache: CacheReader | None, calls: Calls
) -> AsyncIterator[list[PackedStep]]:
    """A few at a time, as one call of Redis takes them."""
    has_hits = any(parcel.hits and parcel.name for parcel in calls.parcels)
    models = (await fleet.read(connection)).names if has_hits else {}
    steps: list[PackedStep] = []
    place, block = None, list[Entry]()
    for number, parcel in enumerate(calls.parcels, start=calls.first):
        name, rows, hits = parcel.name, parcel.rows, parcel.hits
        about: dict[str, Any] = {"first": rows[0].index}
        records: list[StoredResult] = []
        if hits and cache:
            if place != (place := (hits.segment, str(hits.block))):
                block = entries_from(await cache.read(*place))
            rows, records = with_answers(rows, name or "", hits, block)
        if name is None:
            records = records or _recorded(rows, parcel.values)
        elif records:
            about["model"] = models.get(name, name)
        elif parcel.replica is not None:
            about["replica"] = parcel.replica
        step = parcel_step("listed", number, name, rows, records)
        if name is None:
            step.about["counts"]["steps"] = step.about["counts"]["succeeded"]
        steps.append(replace(step, about=step.about | about))
        if len(steps) == PARCELS_PER_UPLOAD or sum([each.size for each in steps]) >= UPLOAD_BYTES:
            yield steps
            steps = []
    if steps:
        yield steps


def _recorded(rows: list[Row], values: list[str]) -> list[StoredResult]:
    """A step's value is stored as a chat's answer, so that whatever reads results can show it."""
    if not values:
        return [row.result(secrets.token_hex(12), error=STEP_UNKNOWN) for row in rows]
    records = []
    for row, value in zip(rows, values, strict=True):
        message = {"role": "assistant", "content": value}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        body = msgspec.json.encode({"object": "step", "model": "", "choices": [choice]})
        answer = Completion(body, Usage(), raw=(RawChoice([], "", "stop"),), identity=STEP_IDENTITY)
        records.append(row.result(secrets.token_hex(12), completion=answer))
    return records


async def _append(
    connection: Connection, batch: str, objects: ObjectStore, steps: list[PackedStep]
) -> tuple[int, int]:
    try:
        held = await objects.put_all({k: v for step in steps for k, v in step.objects.items()})
    except StorageUnavailable:
        await batches.describe_rows(connection, batch)  # it may just have been deleted
        raise
    reply = await connection.run("append", *held, batch=batch, parcels=[s.about for s in steps])
    if reply is None:
        await objects.purge()  # it was deleted, perhaps before the objects were written
        raise batches.not_found(batch)
    parcels, total, refusal = reply
    # No quota counts the objects of a parcel that was refused, and it comes again and again.
    taken = sum([len(step.objects) for step in steps if step.about["parcel"] < parcels])
    await asyncio.gather(*map(objects.remove, held[taken:]))
    if error := quota_error_in(refusal.decode()):
        raise error
    return parcels, total


async def _fetch(
    connection: Connection, batch: str, numbers: list[int], seen: dict[int, int]
) -> list[FetchedParcel]:
    found, size = list[FetchedParcel](), 0
    seen = {number: seen[number] for number in numbers if seen.get(number)}
    async with aclosing(fetch_parcels(connection, batch, numbers, False, seen)) as fetches:
        async for fetched in fetches:
            found += [each.to_send() for each in fetched]
            if (size := size + sum([each.size for each in fetched])) >= REPLY_BYTES:
                break
    return found
