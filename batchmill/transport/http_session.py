"""Calls to a service's API: its address and key, riding out outages, and its errors as ours."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import httpx
import msgspec
from msgspec import Struct

from batchmill.config import KEY_VARIABLE, is_loopback
from batchmill.protocol import (
    BatchmillError,
    BatchNotFound,
    CacheNotFound,
    InvalidInput,
    KeyConflict,
    QueueUnavailable,
    QuotaExceeded,
    ServiceError,
    UnknownModel,
    WrongState,
)
from batchmill.store import QueueRefused, is_outage
from batchmill.transport.wire import MSGPACK, Failure, StreamLine

RECONNECT_SECONDS = 120  # a cluster takes about a minute to replace the pod that the API is on
REPLY_SECONDS = 60
CALLS_AT_ONCE = 16  # streams are not counted
_AS_RAISED = (BatchNotFound, CacheNotFound, KeyConflict, QuotaExceeded, UnknownModel, WrongState)

T = TypeVar("T")


class _Busy(QuotaExceeded):
    """The owner has too many requests open, which soon passes."""


class _ErrorReply(Struct):
    error: Failure


class HttpSession:
    """As with Redis, a service that has never answered fails at once, and any other gets time."""

    def __init__(self, url: str, api_key: str | None) -> None:
        base = _base_of(url)
        key = (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InvalidInput("the API key has a space or a character that no key can have")
        self.address = str(base).removesuffix("/v1/")
        self._has_key = bool(key)
        self._http = httpx.AsyncClient(
            base_url=base,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(REPLY_SECONDS, connect=10),
            limits=httpx.Limits(max_connections=None),
            trust_env=not is_loopback(base.host),
        )
        self._calls = asyncio.Semaphore(CALLS_AT_ONCE)
        self._has_answered = False

    async def call(
        self, method: str, path: str, kind: type[T], body: object = None, **query: Any
    ) -> T:
        """A `body` goes as JSON, unless it is bytes. Every route is safe to call again."""
        outage = _Outage()
        while True:
            try:
                async with self._calls, self._reply(method, path, body, query) as reply:
                    content = await reply.aread()
                    return self._decode(content, kind, reply.headers.get("content-type") == MSGPACK)
            except (QueueUnavailable, _Busy) as error:
                await outage.ride_out(error, self._has_answered)

    async def lines(
        self,
        method: str,
        path: str,
        kind: Any,
        body: object = None,
        may_repeat: Callable[[], bool] = lambda: True,
        **query: Any,
    ) -> AsyncGenerator[Any, None]:
        """The items of a reply in lines. After an outage they start again from the first."""
        outage = _Outage()
        while True:
            try:
                async with self._reply(method, path, body, query) as reply:
                    async for text in _lines_in(reply):
                        line = self._decode(text, StreamLine[kind])
                        if line.error:
                            raise self._exception(line.error)
                        if line.end:
                            return
                        yield line.item
                raise QueueUnavailable(f"the reply from {self.address} was cut short")
            except (QueueUnavailable, _Busy) as error:
                await outage.ride_out(error, self._has_answered and may_repeat())

    async def long_call(self, method: str, path: str, kind: type[T], **query: Any) -> T:
        """For a reply in lines that has one item, and may take longer than `call` waits."""
        found: list[T] = [each async for each in self.lines(method, path, kind, **query)]
        return found[-1]

    async def close(self) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def _reply(
        self, method: str, path: str, body: object, query: dict[str, Any]
    ) -> AsyncIterator[httpx.Response]:
        try:
            content = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
            given = {name: value for name, value in query.items() if value is not None}
            request = self._http.stream(method, path, content=content, params=given)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"this cannot be sent as JSON: {error}") from None
        try:
            async with request as reply:
                if not reply.is_success:
                    raise self._refusal(reply, await reply.aread())
                self._has_answered = True
                yield reply
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise QueueUnavailable(f"cannot reach {self.address}: {cause}") from error

    def _decode(self, content: bytes, kind: type[T], is_msgpack: bool = False) -> T:
        try:
            return (msgspec.msgpack if is_msgpack else msgspec.json).decode(content, type=kind)  # type: ignore[no-any-return]
        except (msgspec.DecodeError, UnicodeError) as error:
            raise QueueRefused(
                f"{self.address} does not answer as Batchmill does: {error}"
            ) from None

    def _refusal(self, reply: httpx.Response, content: bytes) -> BatchmillError:
        status = reply.status_code
        try:
            failure = msgspec.json.decode(content, type=_ErrorReply).error
        except (msgspec.DecodeError, UnicodeError):  # from a proxy, or from some other server
            said = f"{self.address} answered {status} {reply.reason_phrase}"
            if reply.is_redirect:
                return QueueRefused(f"{said}, and points to {reply.headers.get('location')!r}")
            if status == 413:
                return QueueRefused(f"{said}; let the proxy in front of it take larger requests")
            passing = status >= 500 or status in (404, 408, 429)  # 404: Serve has no route yet
            return (QueueUnavailable if passing else QueueRefused)(f"{said}; check the URL")
        self._has_answered = True
        if status == 503 and reply.headers.get("x-should-retry") == "false":
            return QueueRefused(failure.message)
        return self._exception(msgspec.structs.replace(failure, status=status))

    def _exception(self, failure: Failure) -> BatchmillError:
        message = failure.message
        for kind in _AS_RAISED:
            if failure.code == kind.code:
                return kind(message)
        match failure.code:
            case "other_release":
                return QueueRefused(message)
            case "too_many_requests":
                return _Busy(message)
            case "invalid_api_key" if not self._has_key:
                return QueueRefused(f"{self.address} needs a key; set {KEY_VARIABLE}")
            case "unknown_url":
                return QueueRefused(
                    f"{self.address} has no route for this; check the URL, or upgrade the service"
                    " to this client's release"
                )
        if failure.status in (401, 403):
            return QueueRefused(f"{self.address} refused the key: {message}")
        if failure.status in (408, 503):
            return QueueUnavailable(message)
        return ServiceError(message) if failure.status >= 500 else InvalidInput(message)


class _Outage:
    def __init__(self) -> None:
        self._give_up: float | None = None
        self._tried_at = 0.0
        self._pause = 0.05

    async def ride_out(self, error: BatchmillError, may_wait: bool) -> None:
        if not self._give_up or time.monotonic() - self._tried_at > 2 * REPLY_SECONDS:  # a new one
            self._give_up = time.monotonic() + RECONNECT_SECONDS
        self._tried_at = time.monotonic()
        passes = is_outage(error) or isinstance(error, _Busy)
        if not (may_wait and passes) or time.monotonic() >= self._give_up:
            raise error
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, 1)


async def _lines_in(reply: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own would also end a line at U+2028, which JSON leaves as it is."""
    held = bytearray()
    async for chunk in reply.aiter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            if line := bytes(held + end):
                yield line
            held.clear()
        held += rest


def _base_of(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if not parsed.host or parsed.userinfo or parsed.query or (parsed.port or 0) > 65535:
        raise InvalidInput(
            "the service's URL is not valid; write it as https://HOST or http://HOST:PORT, and "
            f"give the key apart from it, as in {KEY_VARIABLE}"
        )
    return parsed.copy_with(
        path=parsed.path.rstrip("/").removesuffix("/v1") + "/v1/", fragment=None
    )
