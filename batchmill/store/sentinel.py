"""A pool of connections to whichever Redis its sentinels name as the primary."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

SCHEMES = ("redis+sentinel://", "rediss+sentinel://")
PORT = 26379
REPLY_SECONDS = 2
FOLLOW_SECONDS = 0.5


class SentinelPool(BlockingConnectionPool):
    """For `redis+sentinel://[USER:PASSWORD@]HOST[:PORT],HOST[:PORT]/NAME[/DB][?OPTIONS]`."""

    def __init__(self, url: str, **limits: Any) -> None:
        scheme, _, rest = url.replace("+sentinel", "", 1).partition("://")
        parts = urlsplit(f"//{rest.replace('[', '%5B').replace(']', '%5D')}")
        login, at, hosts = parts.netloc.rpartition("@")
        name, _, db = parts.path.strip("/").partition("/")
        if not name or "@" in parts.path + parts.fragment:
            raise ValueError
        options: dict[str, Any] = limits | dict(
            parse_url(f"{scheme}://{login}{at}unknown/{int(db or 0)}?{parts.query}")
        )
        # With protocol 3, a sentinel that has no password takes any.
        theirs: dict[str, Any] = {
            key: value for key, value in options.items() if key.startswith("ssl_")
        } | {
            "ssl": scheme == "rediss",
            "username": options.pop("sentinel_username", None),
            "password": options.pop("sentinel_password", options.get("password")),
            "retry": Retry(NoBackoff(), 0),
            "protocol": 3,
            "decode_responses": True,
            "socket_timeout": None,
        }
        places = [urlsplit(f"//{unquote(host)}") for host in hosts.split(",")]
        if not all(place.hostname for place in places):
            raise ValueError
        self._sentinels = [
            Redis(host=str(place.hostname), port=place.port or PORT, **theirs) for place in places
        ]
        self._name = unquote(name)
        self._primary: tuple[str, int] | None = None
        self._epoch = 0
        self._asking = asyncio.Lock()
        self._following: asyncio.Task[None] | None = None
        super().__init__(**options)

    async def ensure_connection(self, connection: Any) -> None:
        self._following = self._following or asyncio.create_task(self._follow())
        if self._primary is None:
            await self._ask()
        if self._primary and (connection.host, connection.port) != self._primary:
            await connection.disconnect()
            connection.host, connection.port = self._primary
        await super().ensure_connection(connection)

    async def aclose(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])
        for sentinel in self._sentinels:
            await sentinel.aclose()
        await super().aclose()

    async def _follow(self) -> None:
        """A primary that has been replaced goes on taking writes for seconds, and loses them."""
        while True:
            await asyncio.sleep(FOLLOW_SECONDS)
            before = self._primary
            with suppress(exceptions.RedisError):  # then the last one that was named stays
                await self._ask()
            if before and self._primary != before:  # a call to a silent one would wait for long
                with suppress(exceptions.RedisError, OSError):
                    await self.disconnect(inuse_connections=True)

    async def _ask(self) -> None:
        """Sentinels learn of a failover one by one, so the latest configuration counts."""
        async with self._asking:
            replies = await asyncio.gather(
                *map(self._named_by, self._sentinels), return_exceptions=True
            )
        if named := [reply for reply in replies if isinstance(reply, tuple)]:
            if max(named)[0] >= self._epoch or len(named) == len(replies):  # or they began anew
                self._epoch, self._primary = max(named)
            return
        cause = f"no sentinel names a primary for {self._name!r}: {replies[0]}"
        if any(isinstance(reply, exceptions.AuthenticationError) for reply in replies):
            cause = "a sentinel did not accept the password; give theirs as ?sentinel_password=..."
        raise exceptions.ConnectionError(cause)

    async def _named_by(self, sentinel: Redis) -> tuple[int, tuple[str, int]]:
        """The epoch of its configuration, and the primary's address."""
        ask = partial(sentinel.execute_command, "SENTINEL")
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                state = await ask("MASTER", self._name)
                # Unlike the state's address, this one changes as soon as a replica is promoted.
                host, port = await ask("GET-MASTER-ADDR-BY-NAME", self._name)
        except TimeoutError:
            raise exceptions.TimeoutError(f"no reply in {REPLY_SECONDS} s") from None
        return int(state["config-epoch"]), (host, int(port))
