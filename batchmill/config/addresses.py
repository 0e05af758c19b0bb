"""Where the queue is when nobody says."""

import ipaddress
import os
from pathlib import Path

from batchmill.protocol import InvalidInput, QueueUnavailable

REDIS_VARIABLE = "BATCHMILL_REDIS_URL"
URL_VARIABLE = "BATCHMILL_URL"
KEY_VARIABLE = "BATCHMILL_API_KEY"
SOCKET_NAME = "redis.sock"


def queue_url(given: str | None) -> str:
    """For a client, which can also use a service's URL."""
    url = given or os.environ.get(URL_VARIABLE) or redis_url(None)
    if "://" not in url:
        raise InvalidInput(
            "the queue's URL is not valid; write a service's as https://HOST or http://HOST:PORT, "
            "and a Redis's as redis://HOST:PORT/DB, rediss://... or unix:///PATH"
        )
    return url


def is_http(url: str) -> bool:
    return url.strip().lower().startswith(("http://", "https://"))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def default_state_dir() -> Path:
    """Where `serve` keeps its private queue and its log."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "batchmill"


def redis_url(given: str | None) -> str:
    """The URL given, else the environment's, else that of a `serve` with default settings."""
    if url := given or os.environ.get(REDIS_VARIABLE):
        return url
    socket = default_state_dir() / SOCKET_NAME
    if socket.exists():
        return socket_url(socket.resolve())
    raise QueueUnavailable(
        f"no queue is named: give a URL, set {URL_VARIABLE} or {REDIS_VARIABLE}, or start "
        "`batchmill serve`"
    )


def socket_url(socket: Path) -> str:
    return socket.as_uri().replace("file:", "unix:", 1)
