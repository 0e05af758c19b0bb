"""Reading a cache, for whoever has the queue's Redis and storage."""

from collections.abc import Mapping

import msgspec

from batchmill.protocol import ModelIdentity
from batchmill.store import fleet
from batchmill.store.cache import catalog
from batchmill.store.cache.collecting import collect
from batchmill.store.connection import Connection
from batchmill.store.entries import Origin, Segment
from batchmill.store.packed import Damaged
from batchmill.store.storage import ObjectStore, StorageUnavailable


class StoredCache:
    def __init__(
        self,
        connection: Connection,
        owner: str,
        name: str,
        identities: Mapping[str, ModelIdentity] = {},
    ) -> None:
        """`identities` are those of a service that has not started yet."""
        self._connection = connection
        self._owner = owner
        self._name = name
        self._identities = identities

    async def segments(self) -> list[Segment]:
        connection = self._connection
        if not (found := await catalog.find(connection, self._owner, self._name)):
            return []
        cache, filling = found
        for batch in filling:
            await collect(connection, batch, cache)
        listed: list[tuple[int, Segment]] = []
        after = None
        while page := await connection.run("cache_segments", cache=cache, after=after):
            after = page[-1][0].decode()
            for id, about, request, blocks, written in page:
                origin = msgspec.json.decode(about, type=Origin)
                segment = Segment(id.decode(), origin, msgspec.json.decode(request), blocks)
                if blocks:
                    listed.append((written, segment))
        return [segment for _, segment in sorted(listed, key=lambda pair: -pair[0])]

    async def read(self, segment: str, part: str) -> bytes:
        where = {"owner": self._owner, "name": self._name, "segment": segment, "part": part}
        held = None
        # A writer removes an index once it has written the next.
        while (found := await self._connection.run("segment_read", **where)) and found[1] != held:
            storage, held = found
            objects = ObjectStore(storage.decode(), segment)
            try:
                return await objects.get(held)
            except Damaged:
                continue
            except StorageUnavailable as error:
                is_missing = isinstance(error.__cause__, FileNotFoundError)
                if is_missing and await objects.has_neighbours():  # so the storage is mounted
                    continue
                if await self._connection.run("segment_read", **where):  # or it was just deleted
                    advice = f"; if the cache {self._name!r} is lost, `batchmill delete-cache` it"
                    error.args = (f"{error}{advice * is_missing}",)
                    raise
        return b""

    async def identity(self, name: str) -> ModelIdentity:
        return self._identities.get(name) or await fleet.identity_of(self._connection, name)
