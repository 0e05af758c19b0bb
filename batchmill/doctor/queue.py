"""Whether a Redis is fit to be the queue, and its storage can be used from here."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from batchmill.config import is_http
from batchmill.doctor.finding import Finding, failure_of, size_text
from batchmill.doctor.storage import check_storage
from batchmill.protocol import QueueOptions, QueueUnavailable, QuotaExceeded
from batchmill.store import (
    Connection,
    Fleet,
    QueueRefused,
    fleet,
    storage_in_use,
    unsafe_settings,
    without_secrets,
)
from batchmill.transport import transport_for

NEARLY_FULL = 0.9
_MAKE_ROOM = "delete finished batches, raise its maxmemory, or set `storage` in the config"


async def check_queue(url: str | None, storage: str | None) -> list[Finding]:
    """Changes nothing in Redis. The config's `storage` wins over the one that the queue has."""
    if url and is_http(url):
        return [await _check_service(url)]
    findings, in_use = await _check_redis(url) if url else ([], None)
    if storage or in_use:
        findings += await check_storage(storage or in_use or "", is_new=bool(storage))
    return findings


async def _check_service(url: str) -> Finding:
    transport = transport_for(url)
    try:
        names = (await transport.stage(QueueOptions()).open()).names
    except QuotaExceeded as error:
        return replace(failure_of("service", error, "ask for a higher quota"), status="warning")
    except QueueUnavailable as error:
        return failure_of("service", error, "check the URL and the key")
    finally:
        await transport.close()
    return Finding("service", "ok", f"{url} takes batches, and has {', '.join(sorted(names))}")


async def _check_redis(url: str) -> tuple[list[Finding], str | None]:
    connection, where = Connection(url, reconnect_seconds=0), without_secrets(url)
    try:
        serving, in_use = await fleet.read(connection), await storage_in_use(connection)
        try:
            settings = list(judge_settings(await connection.info()))
        except QueueUnavailable as error:
            unread = failure_of("redis", error, "check `appendonly` and `maxmemory-policy` by hand")
            settings = [replace(unread, status="warning")]
    except QueueRefused as error:  # it is up, and the cause has the remedy
        return [failure_of("redis", error, "check the URL, and how Redis is set up")], None
    except QueueUnavailable as error:
        return [failure_of("redis", error, "check the URL, and that Redis is up")], None
    finally:
        await connection.close()
    return [Finding("redis", "ok", f"{where} answers, and {_served(serving)}"), *settings], in_use


def _served(serving: Fleet) -> str:
    models = ", ".join(sorted(set(serving.names.values())))
    return f"a service on it has {models}" if models else "no service is running on it"


def judge_settings(info: Mapping[str, Any]) -> Iterator[Finding]:
    """`info` is Redis's reply to INFO."""
    unsafe = unsafe_settings(info)
    yield from (Finding("redis", "warning", problem, remedy) for problem, remedy in unsafe)
    used, most = info.get("used_memory", 0), info.get("maxmemory", 0)
    used -= info.get("mem_not_counted_for_evict", 0)
    share = f"{size_text(used)} of its {size_text(most)}"
    if most and used >= most and info.get("maxmemory_policy") == "noeviction":
        yield Finding("redis", "failed", f"Redis is full, with {share} in use", _MAKE_ROOM)
    elif most and used >= NEARLY_FULL * most:
        yield Finding("redis", "warning", f"Redis uses {share}", _MAKE_ROOM)
    elif not unsafe:
        yield Finding("redis", "ok", "it has an append-only file, and evicts nothing")
