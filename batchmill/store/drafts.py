"""Uploading a batch, parcel by parcel, and then publishing it all at once."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import QueueUnavailable, Record, Row
from batchmill.store import batches, counters, damage, facets, fleet
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.packed import pack
from batchmill.store.seats import mean_seats
from batchmill.store.storage import ObjectStore

DIRECT = 1_000_001  # the priority of a direct answer, as `lua/lib/keys.lua` has it too
# A draft that gets no parcel for this long is taken to have lost its client.
DRAFT_SECONDS = 6 * 3600
UPLOADS_AT_ONCE = 16  # an object store takes tens of milliseconds for each
UPLOAD_BYTES = 32 << 20  # of those that are under way


class BatchOptions(Struct, frozen=True):
    """How a batch is queued and kept."""

    owner: str
    priority: int = 0
    key: str | None = None
    deadline: float | None = None  # seconds from publishing
    # If set, it is unlisted, stays in Redis, and is deleted this long after its end.
    keep_seconds: float | None = None
    labels: dict[str, str] = {}  # notes for the program that submitted it
    id: str | None = None  # chosen beforehand, with `batches.new_id`
    direct: Literal["whole", "streamed"] | None = None  # for one row whose caller is waiting


class Opening(Struct, frozen=True):
    """What a submit must know before it reads its rows."""

    names: dict[str, str]  # each name that rows may use -> the model that it means
    keyed: tuple[str, str] | None  # the id and digest of the batch that has its key


class DraftState(Struct, frozen=True):
    """A draft as a process finds it that did not start it."""

    owner: str
    options: BatchOptions | None  # None once it is published
    parcels: int
    rows: int
    storage: str
    digest: str
    id_groups: int


class DraftBase(ABC):
    """Numbers the parcels, and keeps their ids. Nothing else sees a draft until `publish`."""

    id: str

    def __init__(self, options: BatchOptions) -> None:
        self._options = options
        self._ids: list[list[Row]] = []  # of the latest parcels
        self._parcels = 0

    @abstractmethod
    async def open(self) -> Opening:
        """Raises `QuotaExceeded` if a new batch would be refused whatever its size."""

    async def add(self, name: str | None, rows: list[Row], records: list[Record]) -> None:
        """Add a parcel for the model called `name`, or with no name, of rows that can never run.

        If `records` are given they are its results, and they do not enter the ledger.
        """
        await self.put_parcel(self._parcels, name, rows, records)
        self._parcels += 1
        if self._options.keep_seconds is None:  # the caller of a single job knows its row
            self._ids.append([*map(damage.id_of, rows)])
        if len(self._ids) == damage.PARCELS_PER_IDS:
            self._put_latest_ids()

    async def publish(self, digest: str, labels: dict[str, str] | None = None) -> tuple[str, str]:
        """Return the id and digest of this batch, or of an earlier one that has its key.

        `labels` are those that are known only once every row has been read.
        """
        self._put_latest_ids()
        return await self.publish_parcels(self._parcels, digest, labels or {})

    @abstractmethod
    async def put_parcel(
        self, number: int, name: str | None, rows: list[Row], records: list[Record]
    ) -> None: ...

    @abstractmethod
    def put_ids(self, group: int, ids: list[list[Row]]) -> None: ...

    @abstractmethod
    async def publish_parcels(
        self, count: int, digest: str, labels: dict[str, str]
    ) -> tuple[str, str]: ...

    @abstractmethod
    async def discard(self) -> None: ...

    def _put_latest_ids(self) -> None:
        if self._ids:
            self.put_ids((self._parcels - 1) // damage.PARCELS_PER_IDS, self._ids)
            self._ids = []


class _ObjectWrite(Struct, frozen=True):
    """Objects on their way to the storage, and the script that then tells Redis of them."""

    held: asyncio.Future[list[bytes]]
    size: int
    script: str
    about: dict[str, Any]


class Draft(DraftBase):
    def __init__(
        self,
        connection: Connection,
        options: BatchOptions,
        storage: str | None = None,
        idle_seconds: float | None = None,
    ) -> None:
        """`storage` is that of a draft which has been started already."""
        super().__init__(options)
        self.id = options.id or batches.new_id()
        self._connection = connection
        self._idle_ms = milliseconds(idle_seconds or DRAFT_SECONDS)
        self._objects = None if storage is None else ObjectStore(storage, self.id, is_new=True)
        self._uploads: deque[_ObjectWrite] = deque()

    async def open(self) -> Opening:
        connection, options = self._connection, self._options
        names, keyed = (await fleet.read(connection)).names, None
        if options.key is not None:
            keyed = await batches.find_key(connection, options.owner, options.key)
        if not keyed and options.keep_seconds is None:
            await connection.run("admission", owner=options.owner, priority=options.priority)
        return Opening(names, keyed)

    async def start(self) -> None:
        storage = await self._connection.run(
            "draft",
            msgspec.json.encode(replace(self._options, id=self.id)),
            batch=self.id,
            owner=self._options.owner,
            draft_ms=self._idle_ms,
            counted=not self._options.direct,
            inline=self._options.keep_seconds is not None,
        )
        self._objects = ObjectStore(storage.decode(), self.id, is_new=True)

    async def put_parcel(
        self, number: int, name: str | None, rows: list[Row], records: list[Record]
    ) -> None:
        if self._objects is None:
            await self.start()
        if self._options.direct == "streamed":
            rows = [replace(row, streamed=True) for row in rows]
        packed = {f"rows-{number}": pack(rows)}
        about: dict[str, Any] = {"parcel": number, "rows": len(rows), "name": name}
        if not self._options.direct:
            about["bytes"] = sum(map(bytes_in, rows)) + sum(map(counters.bytes_of, records))
        if self._options.keep_seconds is None:
            about["facets"] = facets.at_first(len(rows), records)
        if records:
            packed[f"results-{number}"] = pack(records)
            about["counts"] = counters.count(records)
        else:
            about["seats"] = mean_seats(rows)
        self._upload("stage", packed, draft_ms=self._idle_ms, **about)
        await self.stage(leaving=UPLOADS_AT_ONCE)

    def put_ids(self, group: int, ids: list[list[Row]]) -> None:
        first = group * damage.PARCELS_PER_IDS
        packed = pack(ids)
        self._upload(
            "stage_ids", {f"ids-{group}": packed}, group=group, first=first, bytes=len(packed)
        )

    async def publish_parcels(
        self, count: int, digest: str, labels: dict[str, str]
    ) -> tuple[str, str]:
        await self.stage(leaving=0)
        options = self._options
        reply = await self._connection.run(
            "publish",
            batch=self.id,
            parcels=count,
            owner=options.owner,
            priority=DIRECT if options.direct else options.priority,
            key=options.key,
            deadline_ms=milliseconds(options.deadline),
            keep_ms=milliseconds(options.keep_seconds),
            labels=msgspec.json.encode(options.labels | labels).decode(),
            bytes=0 if options.direct else sum(len(k) + len(v) for k, v in labels.items()),
            digest=digest,
        )
        if reply is None:
            raise draft_lost()
        return reply[0].decode(), reply[1].decode()

    async def discard(self) -> None:
        if self._objects:
            await self.settle()
            await batches.delete(self._connection, self.id, only="draft")

    async def stage(self, leaving: int) -> None:
        """Tell Redis of what has been put, but for the latest few."""
        while len(self._uploads) > leaving or sum(u.size for u in self._uploads) > UPLOAD_BYTES:
            upload = self._uploads.popleft()
            held = await upload.held
            if not await self._connection.run(upload.script, *held, batch=self.id, **upload.about):
                raise draft_lost()

    async def settle(self) -> None:
        """Wait for the objects that are being written, so that none appears after a delete."""
        await asyncio.gather(*(upload.held for upload in self._uploads), return_exceptions=True)

    def _upload(self, script: str, packed: dict[str, bytes], **about: Any) -> None:
        assert self._objects
        held = asyncio.gather(*map(self._objects.put, packed, packed.values()))
        self._uploads.append(_ObjectWrite(held, sum(map(len, packed.values())), script, about))


def bytes_in(row: Row) -> int:
    """What a row counts for in its owner's stored bytes."""
    return len(row.body) + len(row.metadata) + len(row.exact) + len(row.custom_id) + len(row.file)


async def describe_draft(connection: Connection, batch: str) -> DraftState | None:
    if not (reply := await connection.run("draft_describe", batch=batch)):
        return None
    state, owner, options, parcels, rows, storage, digest, groups = reply
    decoded = msgspec.json.decode(options, type=BatchOptions) if state == b"draft" else None
    return DraftState(
        owner.decode(), decoded, parcels, rows, storage.decode(), digest.decode(), groups
    )


def draft_lost() -> QueueUnavailable:
    return QueueUnavailable(
        "Redis no longer has the rows uploaded so far, because it restarted or the upload "
        "stalled for too long; nothing was queued, so submit again"
    )
