"""Reading a cache over HTTP. Only its index comes down: the service fills in the answers."""

from typing import Any

from batchmill.protocol import ModelIdentity
from batchmill.store import Segment
from batchmill.transport import wire
from batchmill.transport.http_session import HttpSession


async def identity_over(session: HttpSession, name: str) -> ModelIdentity:
    lines = session.lines("GET", f"{wire.QUEUE}/identity", ModelIdentity, model=name)
    found: list[ModelIdentity] = [each async for each in lines]
    return found[-1]


class HttpCache:
    def __init__(self, session: HttpSession, owner: str, name: str) -> None:
        self._session = session
        self._which: dict[str, Any] = {"owner": owner, "name": name}

    async def segments(self) -> list[Segment]:
        lines = self._session.lines("GET", f"{wire.QUEUE}/segments", list[Segment], **self._which)
        found: list[list[Segment]] = [each async for each in lines]
        return found[-1]

    async def read(self, segment: str, part: str) -> bytes:
        path = f"{wire.QUEUE}/segments/{segment}/{part}"
        return await self._session.call("GET", path, bytes, **self._which)

    async def identity(self, name: str) -> ModelIdentity:
        return await identity_over(self._session, name)
