"""What a reader of a batch's results needs, whether it has the store itself or goes over HTTP."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Annotated, Protocol

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from batchmill.store.connection import Connection
from batchmill.store.queue import batches
from batchmill.store.queue.parcels import (
    PARCELS_PER_READ,
    FetchedParcel,
    StoredParcel,
    fetch_parcels,
    salvage_parcel,
)

PARCELS_PER_STEP = 512  # several reads' worth, since over HTTP each step is a call

Count = Annotated[int, Meta(ge=0, lt=1 << 40)]


class Place(Struct, frozen=True):
    """The arguments of `lua/advance.lua`."""

    position: Count
    rest: Count
    scan: Annotated[str, Meta(pattern=r"\A[0-9]{1,19}\Z")]
    count: Annotated[int, Meta(ge=1, le=PARCELS_PER_STEP)]
    once: bool


class Advance(Struct, frozen=True, array_like=True):
    """The reply of `lua/advance.lua`."""

    state: str
    retries: int
    total: int
    sealed: list[int]
    position: int
    follows: str
    parcels: list[tuple[int, int]]
    rest: int
    scan: str


class ParcelSource(Protocol):
    batch: str
    parcels_per_fetch: int  # that one reply has, unless they are large

    async def advance(self, place: Place) -> Advance: ...

    def fetch(
        self, numbers: Sequence[int], with_rows: bool, seen: Mapping[int, int]
    ) -> AsyncGenerator[list[FetchedParcel], None]:
        """Of a parcel that is open, the first `seen` records are left out."""

    async def salvage(self, number: int) -> StoredParcel: ...


class StoredParcels:
    parcels_per_fetch = PARCELS_PER_READ

    def __init__(self, connection: Connection, batch: str) -> None:
        self._connection = connection
        self.batch = batch

    async def advance(self, place: Place) -> Advance:
        reply = await self._connection.run("advance", batch=self.batch, **asdict(place))
        if reply is None:
            raise batches.not_found(self.batch)
        return msgspec.convert([v.decode() if isinstance(v, bytes) else v for v in reply], Advance)

    def fetch(
        self, numbers: Sequence[int], with_rows: bool, seen: Mapping[int, int]
    ) -> AsyncGenerator[list[FetchedParcel], None]:
        return fetch_parcels(self._connection, self.batch, numbers, with_rows, seen)

    async def salvage(self, number: int) -> StoredParcel:
        return await salvage_parcel(self._connection, self.batch, number)
