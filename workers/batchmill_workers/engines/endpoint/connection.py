"""HTTP to one server. Its key goes to no other URL, and into no message."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError, excerpt

T = TypeVar("T")

CONNECT_SECONDS = 20
KEEP_SECONDS = 3  # both servers close a connection that has been idle for 5
_MAX_ERROR_BYTES = 1 << 16


class ServerError(Exception):
    """A request has failed. Its `status` is 0 if no whole reply came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_busy(self) -> bool:
        """SGLang's queue is full, or vLLM asks to try again later."""
        is_full = any(words in str(self).lower() for words in ("queue", "again later"))
        return self.status == 429 or (self.status == 503 and is_full)


class ServerConnection:
    def __init__(self, url: str, config: ModelConfig) -> None:
        assert config.endpoint
        self.url, key_variable = url, config.endpoint.key_variable
        self._key = os.environ.get(key_variable, "").strip() if key_variable else ""
        if key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise ServiceError(f"set {key_variable} to the key of {url}, on one line")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            headers=headers | {"Content-Type": "application/json"},
        )

    async def read(self, path: str, body: object = None) -> bytes:
        async with self._reply(path, body) as reply:
            return await reply.read()

    async def ask(self, path: str, kind: type[T], body: object = None) -> T:
        return self.decoded(await self.read(path, body), kind)

    async def events(self, path: str, body: object, kind: type[T]) -> AsyncGenerator[T, None]:
        """Closing it drops the connection, at which a server aborts the request."""
        async with self._reply(path, body) as reply:
            rest = b""
            async for data in reply.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield self.decoded(line[6:], kind)

    def decoded(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise self.error(500, f"its reply cannot be read: {error}") from None

    def error(self, status: int, said: Any) -> ServerError:
        """From a text, or from any of the forms in which the servers put one."""
        while isinstance(said, dict):
            said = said.get("error") or said.get("message") or said.get("detail") or str(said)
        text = str(said).replace(self._key, "[its key]") if self._key else str(said)
        return ServerError(status, excerpt(" ".join(text.split()), 500))

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _reply(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            asking = self._session.request(
                method, self.url + path, data=data, allow_redirects=False
            )
            async with asking as reply:
                if reply.status != 200:
                    said = await reply.content.read(_MAX_ERROR_BYTES)
                    raise self.error(reply.status, _json_or_text(said) or reply.reason)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            # Not chained, since aiohttp's errors carry the request's headers.
            raise self.error(0, str(error) or type(error).__name__) from None


def _json_or_text(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        return data.decode(errors="replace")
