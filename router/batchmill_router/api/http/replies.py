"""Replies that take long: they keep their connection open, and stop when the caller leaves."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from msgspec import Struct
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from batchmill.transport import wire
from batchmill_router.api.http.errors import ApiError, explained

QUIET_SECONDS = 10  # proxies close a connection that is silent for a minute

T = TypeVar("T")


class Framing(Struct, frozen=True):
    media_type: str
    filler: bytes = b""  # that a reader skips; with none, it stays silent
    failure: Callable[[ApiError], bytes] | None = None  # with none, the reply is cut short
    ending: bytes = b""


def _line(line: wire.StreamLine[Any]) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def _failure_line(error: ApiError) -> bytes:
    return _line(wire.StreamLine(error=wire.Failure(str(error), error.code, error.status)))


LINES = Framing("application/jsonl", b"\n", _failure_line, _line(wire.StreamLine(end=True)))
DOWNLOAD = Framing("application/octet-stream")


def line_of(item: object) -> bytes:
    return _line(wire.StreamLine(item))


def json_reply(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancel the work if the caller leaves. The request's body must have been read."""

    async def left() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.create_task(left())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise ClientDisconnect
    finally:
        leaving.cancel()
        working.cancel()


async def line_from(work: Awaitable[object]) -> AsyncGenerator[bytes, None]:
    """The pieces of a `LongReply` that has one item."""
    yield line_of(await work)


class LongReply(Response):
    """A failure before the first piece has its own status, and a later one ends the stream."""

    def __init__(
        self, request: Request, pieces: AsyncGenerator[bytes, None], framing: Framing = LINES
    ) -> None:
        super().__init__(headers={"cache-control": "no-cache", "x-accel-buffering": "no"})
        del self.headers["content-length"]
        self.headers["content-type"] = framing.media_type
        self._request = request
        self._pieces = pieces
        self._framing = framing
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._stream(send))

    async def _stream(self, send: Send) -> None:
        coming = asyncio.ensure_future(anext(self._pieces, None))
        quiet, frame = QUIET_SECONDS if self._framing.filler else None, self._framing.failure
        try:
            while True:
                if not (await asyncio.wait([coming], timeout=quiet))[0]:
                    await self._send(send, self._framing.filler)
                elif error := coming.exception():
                    if not (self._has_started and frame and isinstance(error, Exception)):
                        raise error
                    failure = frame(explained(self._request, error))
                    return await self._send(send, failure, more=False)
                elif (piece := coming.result()) is None:
                    return await self._send(send, self._framing.ending, more=False)
                else:
                    await self._send(send, piece)
                    coming = asyncio.ensure_future(anext(self._pieces, None))
        finally:
            if not coming.cancel():
                await self._pieces.aclose()

    async def _send(self, send: Send, body: bytes, more: bool = True) -> None:
        if not self._has_started:
            self._has_started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": body, "more_body": more})
