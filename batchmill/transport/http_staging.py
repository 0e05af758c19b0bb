"""Uploading a batch over HTTP. Its rows are checked, sorted and cut here, and go up in parts."""

import asyncio
from contextlib import suppress
from typing import Any, cast

import msgspec

from batchmill.protocol import BatchmillError, BatchNotFound, QueueOptions, Row, StoredResult
from batchmill.store import Hits, Opening, Staging, bytes_in, compress, staging_lost
from batchmill.transport import wire
from batchmill.transport.http_cache import HttpCache
from batchmill.transport.http_session import HttpSession
from batchmill.transport.wire import Published

PART_BYTES = 2 << 20  # before compression, after which a part fits a proxy's usual limit of 1 MB


class HttpStagedBatch(Staging):
    """One part is on its way while the next is made."""

    def __init__(self, session: HttpSession, options: QueueOptions) -> None:
        super().__init__(options)
        self.id = ""  # the service chooses it, before the first part
        self.cache = HttpCache(session, options.owner, options.cache) if options.cache else None
        self._session = session
        self._part = wire.StagedPart(0, [], {})
        self._size = 0
        self._sending: asyncio.Task[Published] | None = None

    async def open(self) -> Opening:
        return await self._session.call("POST", f"{wire.QUEUE}/openings", Opening, self._options)

    async def put_parcel(
        self, number: int, name: str | None, rows: list[Row], records: list[StoredResult]
    ) -> None:
        errors = [result.error for result in records if result.error]
        await self._put(wire.SentParcel(name, cast(wire.Rows, rows), errors))

    async def put_known(self, number: int, name: str, rows: list[Row], hits: Hits) -> None:
        await self._put(wire.SentParcel(name, cast(wire.Rows, rows), [], hits))

    async def put_ids(self, group: int, ids: list[list[Row]]) -> None:
        self._part.ids[group] = cast(wire.Ids, ids)

    async def publish_parcels(
        self, count: int, digest: str, labels: dict[str, str]
    ) -> tuple[str, str]:
        self._part = msgspec.structs.replace(self._part, digest=digest, labels=labels)
        published = await (await self._send_part())
        assert published
        return published

    async def discard(self) -> None:
        if self._sending:
            self._sending.cancel()
            await asyncio.gather(self._sending, return_exceptions=True)
        if self.id:
            with suppress(BatchmillError):  # then it expires by itself
                await self._session.call("DELETE", f"{wire.QUEUE}/staged/{self.id}", object)

    async def _put(self, parcel: wire.SentParcel) -> None:
        if self._size >= PART_BYTES or len(self._part.parcels) == wire.PART_PARCELS:
            await self._send_part()
        self._part.parcels.append(parcel)
        self._size += sum(map(bytes_in, parcel.rows))

    async def _send_part(self) -> asyncio.Task[Published]:
        part = self._part
        self._part, self._size = wire.StagedPart(part.first + len(part.parcels), [], {}), 0
        packed = compress(msgspec.msgpack.encode(part), 1)
        self.id = self.id or await self._session.call(
            "POST", f"{wire.QUEUE}/staged", str, self._options
        )
        if self._sending:
            await self._sending
        self._sending = asyncio.create_task(self._send(packed))
        return self._sending

    async def _send(self, part: bytes) -> Published:
        kind: Any = Published
        try:
            path = f"{wire.QUEUE}/staged/{self.id}/parts"
            return await self._session.call("POST", path, kind, part)  # type: ignore[no-any-return]
        except BatchNotFound:
            raise staging_lost() from None
