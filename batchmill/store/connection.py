"""The connection to Redis: running scripts, riding out outages, and listening on channels."""

import asyncio
import copy
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec
import structlog
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.commands.core import AsyncScript

from batchmill.protocol import InvalidInput, QueueUnavailable, QuotaExceeded, over_quota
from batchmill.store import sentinel
from batchmill.store.scripts import script_source

FORMAT = 2  # of the keys in Redis, and of the rows and records there and in a storage
REPLY_SECONDS = 30
SCRIPTS_AT_ONCE = 8  # the pool has as many connections again for listeners
MIGRATED_AT_ONCE = 200
OUTAGES = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError)
# The codes of Redis's other errors that pass by themselves, as during a failover. redis-py loads
# a missing script only once, and may then run it on a connection to the other server.
PASSING = ("BUSY", "MASTERDOWN", "NOREPLICAS", "NOSCRIPT", "UNBLOCKED")
# These pass when someone makes room, or the work has gone to another process.
NOT_FINAL = ("OOM", "MISCONF", "FENCED")

_log = logging.getLogger("batchmill")


class QueueRefused(QueueUnavailable):
    """The queue will not do this however long one waits, as with a wrong password or key."""


def is_outage(error: BaseException) -> bool:
    """Whether to wait and try again."""
    return isinstance(error, QueueUnavailable) and not isinstance(error, QueueRefused)


def is_full(error: BaseException) -> bool:
    return isinstance(error.__cause__, exceptions.OutOfMemoryError)


def needs_a_person(error: BaseException) -> bool:
    """Whether a client should report it at once, as it does when it has Redis itself."""
    return is_full(error) or isinstance(error, QueueRefused)


def quota_error_in(reply: str) -> QuotaExceeded | None:
    """As `lua/lib/owners.lua` words it."""
    found = re.match(r"QUOTA (\w+) (-?\d+) (-?\d+)", reply)
    return over_quota(found[1], int(found[2]), int(found[3])) if found else None


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


@contextmanager
def renewing(renew: Callable[[], Awaitable[object]], lease_seconds: float) -> Iterator[None]:
    """Keep a lease for as long as the block runs."""

    async def repeat() -> None:
        while True:
            await asyncio.sleep(lease_seconds / 5)
            with suppress(QueueUnavailable):
                await renew()

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()


def without_secrets(url: str) -> str:
    """Cuts at the last @ of the text, as a password with a bare / or # defeats a URL parser."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        return url
    # Options can hold a password, and that an @; then nothing is safe to show.
    place = "" if re.search(r"\?\w+=.*@", rest) else rest.rpartition("@")[2].partition("?")[0]
    return f"{scheme}://{place}"


def unsafe_settings(info: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each way in which a Redis with this reply to INFO loses rows, and its remedy."""
    found = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        found.append((f"Redis's maxmemory-policy {policy} can evict rows", "set it to noeviction"))
    if not info.get("aof_enabled"):
        problem = "Redis has no append-only file, so a restart loses rows"
        found.append((problem, "set appendonly yes"))
    return found


def _code(error: exceptions.RedisError) -> str:
    return error.status_code or ""


def _is_final(error: exceptions.RedisError) -> bool:
    if isinstance(error, exceptions.ResponseError) and not isinstance(error, OUTAGES):
        return _code(error) not in (*PASSING, *NOT_FINAL)
    return isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError)


class Connection:
    """A small pool for one event loop.

    A Redis that has never answered fails at once, because the address is probably wrong. One
    that has answered gets `reconnect_seconds` to come back, as every script is safe to repeat.
    """

    def __init__(self, url: str, reconnect_seconds: float = 60) -> None:
        try:
            # With a socket timeout, redis-py uses `asyncio.wait_for`, which on Python 3.11 can
            # swallow a cancellation. `_reply` sets the limit instead.
            is_watched = url.startswith(sentinel.SCHEMES)
            pool = (sentinel.SentinelPool if is_watched else BlockingConnectionPool.from_url)(
                url, max_connections=16, timeout=None, socket_connect_timeout=5, socket_timeout=None
            )
            # This connects to nothing, but checks the URL's options.
            pool.connection_class(**pool.connection_kwargs)
            parts = urlsplit("" if is_watched else url)
            if parts.scheme != "unix" and "@" in parts.path + parts.fragment:
                raise ValueError
        except (ValueError, TypeError, exceptions.RedisError):
            # The cause would quote the URL, and with it any password.
            raise InvalidInput(
                "the Redis URL is not valid; write it as redis://HOST:PORT/DB, rediss://..., "
                "unix:///PATH or redis+sentinel://HOST:PORT,HOST:PORT/NAME/DB, with only "
                "redis-py's options, and a password percent-encoded"
            ) from None
        self._address = without_secrets(url)
        self._pool = pool
        # The pool lets a newcomer pass those who wait, and under load they would wait for ever.
        self._turn = asyncio.Semaphore(SCRIPTS_AT_ONCE)
        self._redis = Redis(connection_pool=pool)
        self._reconnect_seconds = reconnect_seconds
        self._has_answered = False
        self._scripts: dict[str, AsyncScript] = {}
        self._always: dict[str, Any] = {"format": FORMAT}

    def fenced(self, batch: str, token: str) -> "Connection":
        """The same pool, on which every script fails once `token` no longer holds that ticket."""
        fenced = copy.copy(self)
        fenced._always = self._always | {"fence": [batch, token]}
        return fenced

    async def run(self, script: str, /, *payloads: bytes, **named: Any) -> Any:
        """Run `lua/<script>.lua`. Named arguments that are None are left out."""
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script_source(script))
        given = {name: value for name, value in named.items() if value is not None}
        arguments = [msgspec.json.encode(self._always | given), *payloads]
        give_up = time.monotonic() + self._reconnect_seconds
        pause = 0.05
        while True:
            due = time.monotonic() + REPLY_SECONDS
            try:
                reply = await self._reply(script, arguments)
            except exceptions.RedisError as error:
                if refusal := quota_error_in(str(error)):
                    raise refusal from None
                if str(error).startswith("OLDER_FORMAT"):
                    await self._migrate()
                    continue
                if _is_final(error):
                    raise QueueRefused(self._explain(error)) from error
                if isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError):
                    await self._reconnect()
                passing = isinstance(error, exceptions.BusyLoadingError) or (
                    self._has_answered and (isinstance(error, OUTAGES) or _code(error) in PASSING)
                )
                # Beyond that limit, it was this process that was blocked or suspended.
                give_up += max(0, time.monotonic() - due)
                if not passing or time.monotonic() >= give_up:
                    raise QueueUnavailable(self._explain(error)) from error
                await asyncio.sleep(pause)
                pause = min(pause * 2, 1)
            else:
                self._has_answered = True
                return reply

    async def listen(self, channel: str, heard: Callable[[str], None]) -> None:
        """Pass each message to `heard` until cancelled. Outages lose messages, so also poll."""
        refused = False
        while True:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as subscription:
                    await subscription.subscribe(f"batchmill:{channel}")
                    link: Any = subscription.connection
                    while not link.should_reconnect():
                        if message := await subscription.get_message(timeout=1):
                            heard(message["data"].decode(errors="replace"))
            except exceptions.RedisError as error:
                if _is_final(error) and not refused:
                    refused = True
                    _log.warning(f"{self._explain(error)}; polling instead, which is slower")
                await asyncio.sleep(1)

    async def warn_of_unsafe_settings(self) -> None:
        """Log how this Redis is set up to lose rows."""
        warn = partial(structlog.get_logger().warning, "redis_can_lose_rows")
        try:
            for problem, remedy in unsafe_settings(await self.info()):
                warn(advice=f"{problem}; {remedy}")
        except QueueUnavailable as error:
            warn(advice=f"cannot check Redis's eviction policy and persistence: {error}")

    async def info(self) -> dict[str, Any]:
        try:
            return dict(await self._redis.info())
        except exceptions.RedisError as error:
            raise QueueUnavailable(self._explain(error)) from error

    async def close(self) -> None:
        await self._redis.aclose()
        await self._pool.aclose()

    async def _migrate(self) -> None:
        """Whichever process first meets an older format does this, and any other can finish it."""
        step = partial(self.run, "migrate", migrating=True, count=MIGRATED_AT_ONCE)
        while (outcome := await step()) != b"done":
            if outcome == b"in use":
                raise QueueUnavailable(
                    f"a service of an older release is running on Redis at {self._address}; stop "
                    "it, and start it again with this release"
                )

    async def _reconnect(self) -> None:
        """After a failover, open connections lead to the old primary. New ones find the new."""
        await self._pool.update_active_connections_for_reconnect()  # type: ignore[no-untyped-call]
        with suppress(exceptions.RedisError, OSError):
            await self._pool.disconnect(inuse_connections=False)

    async def _reply(self, script: str, arguments: list[bytes]) -> Any:
        try:
            async with asyncio.timeout(REPLY_SECONDS), self._turn:
                return await self._scripts[script](args=arguments)
        except TimeoutError:
            raise exceptions.TimeoutError(f"no reply in {REPLY_SECONDS} s") from None

    def _explain(self, error: exceptions.RedisError) -> str:
        where, cause = f"Redis at {self._address}", str(error).rstrip(".")
        if cause.startswith("NEWER_FORMAT"):
            return (
                f"{where} holds data in format {cause.split()[1]}, and this release reads up to "
                f"format {FORMAT}; upgrade Batchmill"
            )
        if isinstance(error, exceptions.OutOfMemoryError):
            return f"{where} is full; delete finished batches or raise its maxmemory"
        if isinstance(error, exceptions.AuthenticationError):
            return f"{where} did not accept the user name and password in the URL"
        if isinstance(error, exceptions.NoPermissionError) or "ACL failure" in cause:
            return f"{where} does not let this user do that: {cause}; widen the user's ACL"
        if _code(error) == "WRONGTYPE":
            return f"{where} has a key under batchmill: that another program has written: {cause}"
        if isinstance(error, exceptions.ReadOnlyError):
            return f"{where} is a read-only replica; give the address of the primary"
        if isinstance(error, OUTAGES):
            return f"cannot reach {where}: {cause}"
        if re.search("on cluster|in cluster mode|without any input keys", cause):
            return (
                f"{where} is a Redis Cluster, whose scripts cannot reach all the keys of a queue; "
                "use a single primary, with cluster mode off"
            )
        if re.search("unknown command .(evalsha|select)", cause, re.I):
            return (
                f"{where} runs no scripts; if it is a sentinel, write its URL as "
                "redis+sentinel://HOST:PORT/NAME"
            )
        if "unexpected symbol near '#'" in cause:
            return f"{where} is too old; Batchmill needs Redis 7.0 or later"
        return f"{where} refused a command: {cause}"
