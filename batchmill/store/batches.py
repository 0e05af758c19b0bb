"""A batch's life in the store: drafted, published, described, cancelled, deleted."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from itertools import count as count_from
from typing import Literal

import msgspec
from msgspec import Struct

from batchmill.errors import BatchNotFound, QueueUnavailable
from batchmill.records import Record, Row, pack
from batchmill.store import counters
from batchmill.store.connection import Connection

# A draft that gets no parcel for this long is taken to have lost its client.
DRAFT_SECONDS = 6 * 3600
PAGE = 200


class Terms(Struct, frozen=True):
    """How a batch is queued and kept."""

    owner: str
    priority: int = 0
    key: str | None = None
    keep_seconds: float | None = None  # if set, it is unlisted, and deleted this long after its end
    labels: dict[str, str] = {}  # notes for the program that submitted it


class Description(Struct, frozen=True):
    """A batch's stored fields at one moment, in milliseconds on Redis's clock."""

    id: str
    now: int
    fields: dict[str, str]


def not_found(batch: str) -> BatchNotFound:
    return BatchNotFound(f"there is no batch {batch!r}; `batchmill list` shows those that exist")


class Draft:
    """A batch that is being uploaded. Nothing else sees it until `publish`."""

    def __init__(self, connection: Connection) -> None:
        # The time comes first so that batches of one millisecond still list in order.
        self.id = f"batch_{time.time_ns() // 1000:013x}{secrets.token_hex(6)}"
        self._connection = connection
        self._parcels = 0

    async def add_waiting(self, name: str, rows: list[Row]) -> None:
        """Add a parcel of rows for the model called `name`."""
        await self._stage(pack(rows), rows=len(rows), name=name)

    async def add_settled(self, rows: list[Row], records: list[Record]) -> None:
        """Add a parcel whose results are known already. They do not enter the ledger."""
        await self._stage(pack(rows), pack(records), rows=len(rows), counts=counters.count(records))

    async def publish(self, terms: Terms, digest: str) -> tuple[str, str]:
        """Return the id and digest of this batch, or of an earlier one that has its key."""
        reply = await self._connection.run(
            "publish",
            batch=self.id,
            parcels=self._parcels,
            owner=terms.owner,
            priority=terms.priority,
            key=terms.key,
            keep_ms=None if terms.keep_seconds is None else round(terms.keep_seconds * 1000),
            labels=msgspec.json.encode(terms.labels).decode(),
            digest=digest,
        )
        if reply is None:
            raise self._lost()
        return reply[0].decode(), reply[1].decode()

    async def discard(self) -> None:
        if self._parcels:
            await delete(self._connection, self.id, only="draft")

    async def _stage(self, *payloads: bytes, **named: object) -> None:
        parcel = self._parcels
        self._parcels += 1
        if not await self._connection.run(
            "stage", *payloads, batch=self.id, parcel=parcel, draft_ms=DRAFT_SECONDS * 1000, **named
        ):
            raise self._lost()

    def _lost(self) -> QueueUnavailable:
        return QueueUnavailable(
            "Redis no longer has the rows uploaded so far, because it restarted or the input "
            f"stalled for {DRAFT_SECONDS // 3600} hours; nothing was queued, so submit again"
        )


async def find_key(connection: Connection, owner: str, key: str) -> tuple[str, str] | None:
    """The id and digest of the batch that has this key."""
    reply = await connection.run("find_key", owner=owner, key=key)
    return (reply[0].decode(), reply[1].decode()) if reply else None


async def describe(connection: Connection, batches: Sequence[str]) -> list[Description]:
    """Those of the batches that exist, in the order given."""
    found = []
    for start in range(0, len(batches), PAGE):
        page = batches[start : start + PAGE]
        reply = msgspec.json.decode(await connection.run("describe", batches=page))
        found += [
            Description(batch, int(reply["now"]), reply["batches"][batch])
            for batch in page
            if batch in reply["batches"]
        ]
    return found


async def listed(connection: Connection) -> AsyncIterator[Description]:
    """Every batch, newest first."""
    seen: set[str] = set()  # a batch published meanwhile shifts the pages
    for start in count_from(0, PAGE):
        page = [batch.decode() for batch in await connection.run("list", start=start, count=PAGE)]
        for description in await describe(connection, [b for b in page if b not in seen]):
            yield description
        if len(page) < PAGE:
            return
        seen.update(page)


async def cancel(connection: Connection, batch: str) -> None:
    if not await connection.run("cancel", batch=batch):
        raise not_found(batch)


async def delete(
    connection: Connection, batch: str, only: Literal["draft", "expired"] | None = None
) -> None:
    while not await connection.run("delete", batch=batch, only=only):
        pass
