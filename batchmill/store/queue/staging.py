"""Staging a batch, parcel by parcel, and then publishing it all at once."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterable
from concurrent.futures import Future
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.processes import ProcessPool
from batchmill.protocol import KeyConflict, QueueOptions, QueueUnavailable, Row, StoredResult
from batchmill.store import fleet
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.entries import (
    CacheReader,
    Entry,
    Hits,
    KnownParcel,
    entries_from,
    filling_in,
    with_answers,
)
from batchmill.store.queue import batches, damage
from batchmill.store.queue.state import BatchState
from batchmill.store.queue.steps import COUNTED, PackedStep, ids_step, known_steps, parcel_step
from batchmill.store.storage import ObjectStore

# A staged batch that gets no parcel for this long is taken to have lost its client.
STAGED_SECONDS = 6 * 3600
# How long a batch of each kind outlives its end, if its caller has died.
KEEP_SECONDS = {"listed": None, "single": 600, "direct": 30, "streamed": 30}
PARCELS_PER_UPLOAD = 16  # they share a call of Redis, which costs more than packing one does
UPLOADS_AT_ONCE = 16  # a folder on a network takes milliseconds for each object
UPLOAD_BYTES = 2 << 20  # an upload ends with the parcel that takes it past this
UNSTAGED_BYTES = 32 << 20  # of those that are under way


class Opening(Struct, frozen=True):
    """What a submit must know before it reads its rows."""

    names: dict[str, str]  # each name that rows may use -> the model that it means
    keyed: tuple[str, str] | None  # the id and digest of the batch that has its key
    max_rows: int | None = None  # that its owner can have pending


class StagedState(Struct, frozen=True):
    """A staged batch as a process finds it that did not start it."""

    uploader: str
    storage: str
    options: str = ""  # as JSON, until it is published
    parcels: int = 0
    total: int = 0  # rows
    digest: str = ""
    id_groups: int = 0
    cache: str | None = None  # once it is published
    program: str = ""  # likewise, if it is a program's


class Staging(ABC):
    """Numbers the parcels, and keeps their ids. Nothing else sees them until `publish`."""

    id: str
    cache: CacheReader | None = None  # that its options name

    def __init__(self, options: QueueOptions) -> None:
        self._options = options
        self._ids: list[list[Row]] = []  # of the latest parcels
        self._parcels = 0

    @abstractmethod
    async def open(self) -> Opening:
        """Raises `QuotaExceeded` if a new batch would be refused whatever its size."""

    async def add(self, name: str | None, rows: list[Row], records: list[StoredResult]) -> None:
        """Add a parcel for the model called `name`, or with no name, of rows that can never run.

        Those have their `records`.
        """
        await self.put_parcel(self._parcels, name, rows, records)
        await self._count(rows)

    async def add_known(self, groups: AsyncIterable[list[KnownParcel]], pool: ProcessPool) -> None:
        """Add parcels of rows that the cache knows. The answers of a group are in one block."""
        async for group in groups:
            for name, rows, hits in group:
                await self.put_known(self._parcels, name, rows, hits)
                await self._count(rows)

    async def publish(self, digest: str, labels: dict[str, str] | None = None) -> tuple[str, str]:
        """Return the id and digest of this batch, or of an earlier one that has its key.

        `labels` are those that are known only once every row has been read.
        """
        await self._put_latest_ids()
        return await self.publish_parcels(self._parcels, digest, labels or {})

    @abstractmethod
    async def put_parcel(
        self, number: int, name: str | None, rows: list[Row], records: list[StoredResult]
    ) -> None: ...

    @abstractmethod
    async def put_known(self, number: int, name: str, rows: list[Row], hits: Hits) -> None: ...

    @abstractmethod
    async def put_ids(self, group: int, ids: list[list[Row]]) -> None: ...

    @abstractmethod
    async def publish_parcels(
        self, count: int, digest: str, labels: dict[str, str]
    ) -> tuple[str, str]: ...

    @abstractmethod
    async def discard(self) -> None: ...

    async def _count(self, parcel: list[Row]) -> None:
        self._parcels += 1
        if self._options.kind == "listed":  # the caller of a single job knows its row
            self._ids.append([*map(damage.id_of, parcel)])
        if len(self._ids) == damage.PARCELS_PER_IDS:
            await self._put_latest_ids()

    async def _put_latest_ids(self) -> None:
        if self._ids:
            await self.put_ids((self._parcels - 1) // damage.PARCELS_PER_IDS, self._ids)
            self._ids = []


class PackedStaging(Staging):
    """It packs the parcels itself, and `put` can hand them to another process."""

    _block: tuple[tuple[str, int], list[Entry]] | None = None  # the last that `put_known` read

    @abstractmethod
    async def put(self, step: PackedStep) -> None: ...

    async def add_known(self, groups: AsyncIterable[list[KnownParcel]], pool: ProcessPool) -> None:
        assert self.cache
        packing: deque[tuple[list[KnownParcel], Future[list[PackedStep]]]] = deque()

        async def put_packed(leaving: int) -> None:
            while len(packing) > leaving:
                group, steps = packing.popleft()
                for (_, rows, _), step in zip(group, await asyncio.wrap_future(steps), strict=True):
                    await self.put(step)
                    await self._count(rows)

        kind, first, last_read = self._options.kind, self._parcels, None
        async for group in groups:
            hits = group[0][2]
            if (place := (hits.segment, str(hits.block))) != last_read:  # long rows fill several
                block, last_read = await self.cache.read(*place), place
            parcels = msgspec.msgpack.encode(group)
            packing.append((group, pool.submit(known_steps, kind, first, parcels, block)))
            first += len(group)
            await put_packed(leaving=pool.ahead)
        await put_packed(leaving=0)

    async def put_known(self, number: int, name: str, rows: list[Row], hits: Hits) -> None:
        assert self.cache
        if not self._block or self._block[0] != (hits.segment, hits.block):
            packed = await self.cache.read(hits.segment, str(hits.block))
            self._block = (hits.segment, hits.block), entries_from(packed)
        await self.put_parcel(number, name, *with_answers(rows, name, hits, self._block[1]))

    async def put_parcel(
        self, number: int, name: str | None, rows: list[Row], records: list[StoredResult]
    ) -> None:
        await self.put(parcel_step(self._options.kind, number, name, rows, records))

    async def put_ids(self, group: int, ids: list[list[Row]]) -> None:
        await self.put(ids_step(group, ids))


class _StepUpload(Struct, frozen=True):
    """One call of a script, whose objects are being written."""

    script: str
    about: dict[str, Any]
    size: int
    held: asyncio.Future[list[bytes]]


class StagedBatch(PackedStaging):
    def __init__(
        self,
        connection: Connection,
        options: QueueOptions,
        storage: str | None = None,
        idle_seconds: float | None = None,
        id: str | None = None,
        is_open: bool = False,
        cache: CacheReader | None = None,
    ) -> None:
        """With `is_open` it takes a program's calls once it is published; see `calls`.

        `storage` is that of a batch which has been started already.
        """
        super().__init__(options)
        self.id = id or batches.new_id()
        self.cache = cache
        self._is_open = is_open
        self._is_counted = options.kind in COUNTED
        self._connection = connection
        self._idle_ms = milliseconds(idle_seconds or STAGED_SECONDS)
        self._objects = None if storage is None else ObjectStore(storage, self.id, is_new=True)
        self._gathered: list[PackedStep] = []
        self._uploads: deque[_StepUpload] = deque()

    async def open(self) -> Opening:
        connection, options = self._connection, self._options
        serving = await fleet.read(connection)
        if options.key and (
            keyed := await batches.with_key(connection, options.owner, options.key)
        ):
            check_setups(keyed, serving)
            return Opening(serving.names, (keyed.id, keyed.digest * keyed.has_rows))
        if options.kind != "listed":
            return Opening(serving.names, None)
        most = await connection.run("admission", owner=options.owner, rows=1, bytes=0)
        return Opening(serving.names, None, most)

    async def start(self) -> None:
        storage = await self._connection.run(
            "stage_open",
            msgspec.json.encode(self._options),
            batch=self.id,
            owner=self._options.owner,
            idle_ms=self._idle_ms,
            counted=self._is_counted,
            inline=self._options.kind != "listed",
        )
        self._objects = ObjectStore(storage.decode(), self.id, is_new=True)

    async def put(self, step: PackedStep) -> None:
        if self._objects is None:
            await self.start()
        if step.script != "stage":
            self._upload_gathered()
            self._upload(step.script, step.about, step.objects)
        else:
            self._gathered.append(step)
            size = sum([each.size for each in self._gathered])
            if len(self._gathered) < PARCELS_PER_UPLOAD and size < UPLOAD_BYTES:
                return
        await self.stage(leaving=UPLOADS_AT_ONCE)

    async def publish_parcels(
        self, count: int, digest: str, labels: dict[str, str]
    ) -> tuple[str, str]:
        if self._objects is None:
            await self.start()
        await self.stage(leaving=0)
        options = self._options
        reply = await self._connection.run(
            "publish",
            batch=self.id,
            parcels=count,
            owner=options.owner,
            kind=options.kind,
            priority=options.priority,
            open=self._is_open,
            key=options.key,
            deadline_ms=milliseconds(options.deadline),
            keep_ms=milliseconds(KEEP_SECONDS[options.kind]),
            labels=msgspec.json.encode(options.labels | labels).decode(),
            bytes=self._is_counted * sum(len(k) + len(v) for k, v in labels.items()),
            digest=digest,
            cache=await self._about_cache(options.labels | labels) if options.cache else None,
        )
        if reply is None:
            raise staging_lost()
        return reply[0].decode(), reply[1].decode()

    async def discard(self) -> None:
        if self._objects:
            await self.settle()
            await batches.delete(self._connection, self.id, only="staged")

    async def stage(self, leaving: int) -> None:
        """Tell Redis of what has been put, but for so many uploads that are not written yet."""
        self._upload_gathered()
        uploads, batch = self._uploads, {"batch": self.id, "idle_ms": self._idle_ms}
        while uploads and (
            uploads[0].held.done()
            or len(uploads) > leaving
            or sum(each.size for each in uploads) > UNSTAGED_BYTES
        ):
            held = await asyncio.shield(uploads[0].held)  # a cancel leaves it for `settle`
            upload = uploads.popleft()
            if not await self._connection.run(upload.script, *held, **batch, **upload.about):
                raise staging_lost()

    async def settle(self) -> None:
        """Wait for the objects that are being written, so that none appears after a delete."""
        if self._objects:
            self._objects.stop()
        await asyncio.gather(*(each.held for each in self._uploads), return_exceptions=True)

    async def _about_cache(self, labels: dict[str, str]) -> dict[str, object]:
        return {
            "name": self._options.cache,
            "id": batches.new_id("cache_"),
            "note": filling_in(labels).note,
            "models": (await fleet.read(self._connection)).names,
        }

    def _upload_gathered(self) -> None:
        if steps := self._gathered:
            self._gathered = []
            objects = {label: data for step in steps for label, data in step.objects.items()}
            self._upload("stage", {"parcels": [step.about for step in steps]}, objects)

    def _upload(self, script: str, about: dict[str, Any], objects: dict[str, bytes]) -> None:
        assert self._objects
        held = asyncio.create_task(self._objects.put_all(objects))
        self._uploads.append(_StepUpload(script, about, sum(map(len, objects.values())), held))


def check_setups(keyed: BatchState, serving: fleet.Fleet) -> None:
    """A key must not give the answers of a model that its name no longer means."""
    if serving.names and keyed.setups and all(n not in serving.names for _, n in keyed.setups):
        raise _changed(keyed, f"the service stopped having the model {keyed.setups[0][1]!r}")
    for mark, name in keyed.setups:
        kind = mark.partition("=")[0]
        now = [each for each in serving.setup_of(name) if each.startswith(f"{kind}=")]
        if now and mark not in now:
            raise _changed(keyed, f"the {kind} of the model {name!r} changed")


def _changed(keyed: BatchState, what: str) -> KeyConflict:
    return KeyConflict(
        f"the key {keyed.key!r} belongs to {keyed.id}, which ran before {what}; use another key, "
        "or delete that batch"
    )


async def describe_staged(connection: Connection, batch: str) -> StagedState | None:
    reply = await connection.run("stage_describe", batch=batch)
    return msgspec.json.decode(reply or b"null", type=StagedState | None, strict=False)


def staging_lost() -> QueueUnavailable:
    return QueueUnavailable(
        "Redis no longer has the rows uploaded so far, because it restarted or the upload "
        "stalled for too long; nothing was queued, so submit again"
    )
