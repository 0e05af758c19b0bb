"""Reading a cache over HTTP. Only its index comes down: the service fills in the answers."""

from typing import Any

from batchmill.protocol import ModelIdentity
from batchmill.store import Segment
from batchmill.transport import wire
from batchmill.transport.http_session import HttpSession


async def identity_over(session: HttpSession, name: str) -> ModelIdentity:
    return await session.long_call("GET", f"{wire.QUEUE}/identity", ModelIdentity, model=name)


class HttpCache:
    def __init__(self, session: HttpSession, owner: str, name: str) -> None:
        self._session = session
        self._which: dict[str, Any] = {"owner": owner, "name": name}

    async def segments(self) -> list[Segment]:
        path = f"{wire.QUEUE}/segments"
        return await self._session.long_call("GET", path, list[Segment], **self._which)

    async def read(self, segment: str, part: str) -> bytes:
        path = f"{wire.QUEUE}/segments/{segment}/{part}"
        return await self._session.call("GET", path, bytes, **self._which)

    async def identity(self, name: str) -> ModelIdentity:
        return await identity_over(self._session, name)
