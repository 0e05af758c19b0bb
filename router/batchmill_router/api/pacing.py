"""Back-pressure between Serve's proxy and the API, which Serve does not have.

Serve queues a request's body, and a response's, without limit, so a fast sender fills the memory
of whoever is slower. Here each end sends receipts for the bytes that it has disposed of, as ASGI
messages that Serve passes along, and the other end stays at most a window ahead of them. The
window grows with what has been disposed of, so a request that waits or is not read holds little.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import suppress

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchmill.protocol import URLS

FIRST_WINDOW_BYTES, WINDOW_BYTES = 256 << 10, 8 << 20
WINDOW_SHARE = 8  # it is one in so many of the bytes that are disposed of
UNREAD_SECONDS = 60.0  # for a client to take a first window's bytes, or its reply is cut short
RECEIPTS_PER_WINDOW = 8
RECEIPT = "batchmill.receipt"
PACED = "batchmill.paced"  # in the scope: the proxy takes part
# The proxy may serve other applications too.
PATHS = ("/v1/files", "/v1/uploads", "/v1/batches", "/v1/queue", "/tokenize", "/detokenize", *URLS)


class _Unread(Exception):
    pass


def _window(disposed: int) -> int:
    return min(max(disposed // WINDOW_SHARE, FIRST_WINDOW_BYTES), WINDOW_BYTES)


async def _in_time(sending: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(UNREAD_SECONDS):
            await sending
    except TimeoutError:
        raise _Unread from None


def _sliced(message: Message) -> Iterator[Message]:
    body, start = message.get("body", b""), 0
    while len(body) - start > FIRST_WINDOW_BYTES:
        piece = body[start : (start := start + FIRST_WINDOW_BYTES)]
        yield {**message, "body": piece, "more_body": True}
    yield {**message, "body": body[start:]} if start else message


class _Flow:
    """One end's account of a request: bytes in flight to the other end, and from it."""

    def __init__(self) -> None:
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._ahead = self._settled = 0
        self._owed = self._paid = 0
        self._room = asyncio.Event()

    async def wait_to_pass(self, message: Message) -> None:
        while self._ahead >= _window(self._settled):
            self._room.clear()
            await self._room.wait()
        self._ahead += len(message.get("body", b""))

    def settle(self, receipt: Message) -> None:
        self._ahead -= receipt["bytes"]
        self._settled += receipt["bytes"]
        self._room.set()

    def receipt_for(self, message: Message) -> Message | None:
        self._owed += len(message.get("body", b""))
        if self._owed < _window(self._paid) // RECEIPTS_PER_WINDOW or not message.get("more_body"):
            return None
        owed, self._owed, self._paid = self._owed, 0, self._paid + self._owed
        return {"type": RECEIPT, "bytes": owed}


class ProxyEnd:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(PATHS):
            return await self._app(scope, receive, send)
        flow = _Flow()

        async def from_client() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await flow.wait_to_pass(message)
                flow.inbox.put_nowait(message)
            flow.inbox.put_nowait(message)

        async def to_client(message: Message) -> None:
            if message["type"] == RECEIPT:
                return flow.settle(message)
            await _in_time(send(message))
            if receipt := flow.receipt_for(message):
                flow.inbox.put_nowait(receipt)

        reading = asyncio.create_task(from_client())
        try:
            with suppress(_Unread):
                await self._app({**scope, PACED: True}, flow.inbox.get, to_client)
        finally:
            reading.cancel()


class ReplicaEnd:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(_Unread):
            await (self._paced if scope.get(PACED) else self._limited)(scope, receive, send)

    async def _limited(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def in_slices(message: Message) -> None:
            for piece in _sliced(message):
                await _in_time(send(piece))

        await self._app(scope, receive, in_slices)

    async def _paced(self, scope: Scope, receive: Receive, send: Send) -> None:
        flow = _Flow()

        async def from_proxy() -> None:
            try:
                while (message := await receive())["type"] != "http.disconnect":
                    (flow.settle if message["type"] == RECEIPT else flow.inbox.put_nowait)(message)
            finally:  # also if the proxy has died
                flow.inbox.put_nowait({"type": "http.disconnect"})

        async def to_api() -> Message:
            message = await flow.inbox.get()
            if receipt := flow.receipt_for(message):
                await send(receipt)
            return message

        async def to_proxy(message: Message) -> None:
            await flow.wait_to_pass(message)
            await send(message)

        reading = asyncio.create_task(from_proxy())
        try:
            await self._limited(scope, to_api, to_proxy)
        finally:
            reading.cancel()


def proxy_middleware() -> list[Middleware]:
    """Serve calls this in each proxy that has `PROXY_ENVIRONMENT`."""
    return [Middleware(ProxyEnd)]
