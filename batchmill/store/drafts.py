"""Uploading a batch, parcel by parcel, and then publishing it all at once."""

import asyncio
from collections import deque
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol import QueueUnavailable, Record, Row
from batchmill.store import batches, counters, damage
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.packed import pack
from batchmill.store.seats import mean_seats
from batchmill.store.storage import ObjectStore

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


class _ObjectWrite(Struct, frozen=True):
    """Objects on their way to the storage, and the script that then tells Redis of them."""

    held: asyncio.Future[list[bytes]]
    size: int
    script: str
    about: dict[str, Any]


class Draft:
    """Nothing else sees a draft until `publish`."""

    def __init__(self, connection: Connection, options: BatchOptions) -> None:
        self.id = options.id or batches.new_id()
        self._connection = connection
        self._options = options
        self._objects: ObjectStore | None = None
        self._uploads: deque[_ObjectWrite] = deque()
        self._ids: list[list[Row]] = []  # of the latest parcels
        self._parcels = 0

    async def add(self, name: str | None, rows: list[Row], records: list[Record]) -> None:
        """Add a parcel for the model called `name`, or with no name, of rows that can never run.

        If `records` are given they are its results, and they do not enter the ledger.
        """
        if self._objects is None:
            storage = await self._connection.run(
                "draft",
                batch=self.id,
                draft_ms=milliseconds(DRAFT_SECONDS),
                inline=self._options.keep_seconds is not None,
            )
            self._objects = ObjectStore(storage.decode(), self.id, is_new=True)
        packed = {f"rows-{self._parcels}": pack(rows)}
        about: dict[str, Any] = {"parcel": self._parcels, "rows": len(rows), "name": name}
        if records:
            packed[f"results-{self._parcels}"] = pack(records)
            about["counts"] = counters.count(records)
        else:
            about["seats"] = mean_seats(rows)
        self._upload("stage", packed, draft_ms=milliseconds(DRAFT_SECONDS), **about)
        self._parcels += 1
        if self._options.keep_seconds is None:  # the caller of a single job knows its row
            self._ids.append([*map(damage.id_of, rows)])
        if len(self._ids) == damage.PARCELS_PER_IDS:
            self._upload_ids()
        await self._stage(leaving=UPLOADS_AT_ONCE)

    async def publish(self, digest: str) -> tuple[str, str]:
        """Return the id and digest of this batch, or of an earlier one that has its key."""
        self._upload_ids()
        await self._stage(leaving=0)
        options = self._options
        reply = await self._connection.run(
            "publish",
            batch=self.id,
            parcels=self._parcels,
            owner=options.owner,
            priority=options.priority,
            key=options.key,
            deadline_ms=milliseconds(options.deadline),
            keep_ms=milliseconds(options.keep_seconds),
            labels=msgspec.json.encode(options.labels).decode(),
            digest=digest,
        )
        if reply is None:
            raise _lost()
        return reply[0].decode(), reply[1].decode()

    async def discard(self) -> None:
        if self._objects:
            await asyncio.gather(*(upload.held for upload in self._uploads), return_exceptions=True)
            await batches.delete(self._connection, self.id, only="draft")

    def _upload_ids(self) -> None:
        if self._ids:
            group = (self._parcels - 1) // damage.PARCELS_PER_IDS
            self._upload("stage_ids", {f"ids-{group}": pack(self._ids)}, group=group)
            self._ids = []

    def _upload(self, script: str, packed: dict[str, bytes], **about: Any) -> None:
        assert self._objects
        held = asyncio.gather(*map(self._objects.put, packed, packed.values()))
        self._uploads.append(_ObjectWrite(held, sum(map(len, packed.values())), script, about))

    async def _stage(self, leaving: int) -> None:
        while len(self._uploads) > leaving or sum(u.size for u in self._uploads) > UPLOAD_BYTES:
            upload = self._uploads.popleft()
            held = await upload.held
            if not await self._connection.run(upload.script, *held, batch=self.id, **upload.about):
                raise _lost()


def _lost() -> QueueUnavailable:
    return QueueUnavailable(
        "Redis no longer has the rows uploaded so far, because it restarted or the upload "
        f"stalled for {DRAFT_SECONDS // 3600} hours; nothing was queued, so submit again"
    )
