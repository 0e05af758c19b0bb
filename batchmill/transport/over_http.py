"""The transport of a program that has only a service's URL and a key."""

import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import date
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from batchmill.follow import BatchFilter, ModelReport, Status, Summary
from batchmill.protocol import (
    BatchNotFound,
    ModelIdentity,
    QueueOptions,
    Refusal,
    Row,
    WrongState,
    json_of,
    record_for,
)
from batchmill.store import (
    Advance,
    CacheInfo,
    Calls,
    FetchedParcel,
    Heard,
    LedgerEntry,
    Place,
    RetryOrder,
    StoredParcel,
    Verification,
    batches,
    compress,
)
from batchmill.transport import wire
from batchmill.transport.answers import Piece
from batchmill.transport.call_exchange import Send
from batchmill.transport.http_cache import identity_over
from batchmill.transport.http_session import HttpSession
from batchmill.transport.http_staging import HttpStagedBatch

T = TypeVar("T")


class _Listing(Struct, Generic[T]):
    data: list[T]


class _Served(Struct):
    id: str


class _KeyOwner(Struct):
    owner: str


def _path(batch: str, action: str = "", under: str = f"{wire.QUEUE}/batches") -> str:
    if not re.fullmatch(r"[\w-]{1,200}", batch, re.ASCII):
        raise batches.not_found(batch)
    return f"{under}/{batch}{action and '/'}{action}"


class HttpParcels:
    """Parcels come as they are stored, so the reader and not the API unpacks them."""

    parcels_per_fetch = wire.FETCH_PARCELS

    def __init__(self, session: HttpSession, batch: str) -> None:
        self._session = session
        self.batch = batch

    async def advance(self, place: Place) -> Advance:
        return await self._session.call("POST", _path(self.batch, "advance"), Advance, place)

    async def fetch(
        self, numbers: Sequence[int], with_rows: bool, seen: Mapping[int, int]
    ) -> AsyncGenerator[list[FetchedParcel], None]:
        left, path = list(numbers), _path(self.batch, "parcels")
        while left:
            wanted = wire.ParcelsWanted(left[: wire.FETCH_PARCELS], with_rows, dict(seen))
            fetched = await self._session.call("POST", path, list[FetchedParcel], wanted)
            del left[: len(fetched)]  # a large reply has only the first of them
            yield fetched

    async def salvage(self, number: int) -> StoredParcel:
        return await self._session.call("GET", _path(self.batch, f"parcels/{number}"), StoredParcel)


class HttpTransport:
    poll_seconds = 0.25

    def __init__(self, session: HttpSession) -> None:
        self._session = session

    def stage(self, options: QueueOptions) -> HttpStagedBatch:
        return HttpStagedBatch(self._session, options)

    async def open_batch(self, options: QueueOptions) -> tuple[str, Send]:
        under = f"{wire.QUEUE}/open-batches"
        id = await self._session.call("POST", under, str, options)

        async def send(calls: Calls) -> Heard:
            packed = compress(msgspec.msgpack.encode(calls), 1)
            return await self._session.call("POST", _path(id, "calls", under), Heard, packed)

        return id, send

    def parcels(self, batch: str) -> HttpParcels:
        return HttpParcels(self._session, batch)

    async def answer(
        self, request: Mapping[str, Any] | str, owner: str, streamed: bool
    ) -> AsyncGenerator[Piece, None]:
        try:
            body = json_of(request).encode(errors="backslashreplace")
        except Refusal as refusal:
            yield Piece(record=record_for(Row(0, 1, "line-1", b""), refusal, 0))
            return
        has_begun = False
        pieces = self._session.lines(
            "POST",
            f"{wire.QUEUE}/answers",
            Piece,
            body,
            lambda: not has_begun,
            owner=owner,
            streamed=streamed,
        )
        async with aclosing(pieces):
            async for piece in pieces:
                has_begun |= not piece.waiting
                yield piece

    async def statuses(self, wanted: BatchFilter) -> AsyncIterator[Status]:
        given: set[str] = set()
        found = self._session.lines("GET", f"{wire.QUEUE}/batches", Status, **asdict(wanted))
        async with aclosing(found):
            async for status in found:
                if status.id not in given:
                    given.add(status.id)
                    yield status

    async def status(self, batch: str) -> Status:
        return await self._session.call("GET", _path(batch), Status)

    async def labels(self, batch: str) -> dict[str, str]:
        return await self._session.call("GET", _path(batch, "labels"), dict[str, str])

    async def running(self, ids: Sequence[str]) -> set[str]:
        found: set[str] = set()
        for start in range(0, len(ids), wire.MAX_IDS):
            some = ids[start : start + wire.MAX_IDS]
            found |= await self._session.call("POST", f"{wire.QUEUE}/running", set[str], some)
        return found

    async def listen(self, ended: Callable[[str], None]) -> None:
        """Nothing is pushed over HTTP, which is why it is polled more often."""

    async def cancel(self, batch: str) -> None:
        with suppress(WrongState):  # it has ended, which is an error in OpenAI's API
            await self._act(batch, "cancel")

    async def pause(self, batch: str, paused: bool) -> None:
        await self._act(batch, "pause" if paused else "resume")

    async def prioritize(self, batch: str, priority: int) -> None:
        await self._act(batch, "priority", {"priority": priority})

    async def retry(self, batch: str, order: RetryOrder) -> None:
        """It may return while the retry is still choosing its rows."""
        await self.status(batch)  # an older service is told here to upgrade
        wanted = (
            {n: v for n, v in asdict(order.rows).items() if v is not None} if order.rows else {}
        )
        wanted |= {"overrides": order.changes, "escalation": order.escalation}
        await self._act(batch, "retry", wanted | {"id": secrets.token_hex(12)})

    async def summary(self, batch: str) -> Summary:
        return await self._session.call("GET", _path(batch, "summary", "batches"), Summary)

    async def verify(self, batch: str) -> Verification:
        return await self._session.long_call("POST", _path(batch, "verify"), Verification)

    async def delete(self, batch: str) -> None:
        with suppress(BatchNotFound):
            await self._session.call("DELETE", _path(batch, "", "batches"), object)

    async def usage(self, by: Sequence[str], since: date | None) -> list[LedgerEntry]:
        query = {"by": ",".join(by), "since": since and date.isoformat(since)}
        return (await self._session.call("GET", "usage", _Listing[LedgerEntry], **query)).data

    async def caches(self, owner: str | None) -> list[CacheInfo]:
        return (await self._session.call("GET", "caches", _Listing[CacheInfo], owner=owner)).data

    async def delete_cache(self, owner: str, name: str) -> None:
        await self._session.call("DELETE", "caches", object, owner=owner, name=name)

    async def identity(self, name: str) -> ModelIdentity:
        return await identity_over(self._session, name)

    async def caller(self) -> str:
        """The owner of the batches that name none."""
        return (await self._session.call("GET", "me", _KeyOwner)).owner

    async def fleet(self) -> list[ModelReport]:
        return (await self._session.call("GET", "fleet", _Listing[ModelReport])).data

    async def models(self) -> list[str]:
        served = await self._session.call("GET", "models", _Listing[_Served])
        return [each.id for each in served.data]

    async def close(self) -> None:
        await self._session.close()

    async def _act(self, batch: str, action: str, body: object = None) -> None:
        await self._session.call("POST", _path(batch, action, "batches"), object, body)
