"""Back-pressure between Serve's proxy and the API, which Serve does not have.

Serve queues a request's body, and a response's, without limit, so a fast sender fills the memory
of whoever is slower. Here each end sends receipts for the bytes that it has disposed of, as ASGI
messages that Serve passes along, and the other end stays at most a window ahead of them.
"""

import asyncio

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchmill.protocol import URLS
from batchmill.transport import wire

WINDOW_BYTES = 8 << 20
ANSWER_WINDOW_BYTES = 256 << 10  # as thousands of these can be open
RECEIPTS_PER_WINDOW = 8
RECEIPT = "batchmill.receipt"
PACED = "batchmill.paced"  # in the scope: the proxy takes part
# The proxy may serve other applications too.
ANSWER_PATHS = (*URLS, f"/v1/{wire.QUEUE}/answers")
PATHS = ("/v1/files", "/v1/uploads", "/v1/batches", "/v1/queue", *ANSWER_PATHS)


class _Flow:
    """One end's account of a request: bytes in flight to the other end, and from it."""

    def __init__(self, scope: Scope) -> None:
        self._window = ANSWER_WINDOW_BYTES if scope["path"] in ANSWER_PATHS else WINDOW_BYTES
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._ahead = 0
        self._owed = 0
        self._room = asyncio.Event()

    async def wait_to_pass(self, message: Message) -> None:
        while self._ahead >= self._window:
            self._room.clear()
            await self._room.wait()
        self._ahead += len(message.get("body", b""))

    def settle(self, receipt: Message) -> None:
        self._ahead -= receipt["bytes"]
        self._room.set()

    def receipt_for(self, message: Message) -> Message | None:
        self._owed += len(message.get("body", b""))
        if self._owed < self._window // RECEIPTS_PER_WINDOW or not message.get("more_body"):
            return None
        owed, self._owed = self._owed, 0
        return {"type": RECEIPT, "bytes": owed}


class ProxyEnd:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(PATHS):
            return await self._app(scope, receive, send)
        flow = _Flow(scope)

        async def from_client() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await flow.wait_to_pass(message)
                flow.inbox.put_nowait(message)
            flow.inbox.put_nowait(message)

        async def to_client(message: Message) -> None:
            if message["type"] == RECEIPT:
                return flow.settle(message)
            await send(message)
            if receipt := flow.receipt_for(message):
                flow.inbox.put_nowait(receipt)

        reading = asyncio.create_task(from_client())
        try:
            await self._app({**scope, PACED: True}, flow.inbox.get, to_client)
        finally:
            reading.cancel()


class ReplicaEnd:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get(PACED):
            return await self._app(scope, receive, send)
        flow = _Flow(scope)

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
            await self._app(scope, to_api, to_proxy)
        finally:
            reading.cancel()


def proxy_middleware() -> list[Middleware]:
    """Serve calls this in each proxy that has `PROXY_ENVIRONMENT`."""
    return [Middleware(ProxyEnd)]
