"""Which transport a URL stands for. Both have the same methods, and raise the same errors."""

import os
from typing import TYPE_CHECKING, TypeAlias

from batchmill.config import KEY_VARIABLE, is_http, queue_url
from batchmill.store import Connection
from batchmill.transport.over_redis import RedisTransport

if TYPE_CHECKING:
    from batchmill.transport.over_http import HttpTransport

Transport: TypeAlias = "RedisTransport | HttpTransport"


def transport_for(url: str | None, api_key: str | None = None) -> Transport:
    if not is_http(url := queue_url(url)):
        return RedisTransport(Connection(url))
    # httpx is slow to import, and a client of Redis never needs it.
    from batchmill.transport.http_session import HttpSession
    from batchmill.transport.over_http import HttpTransport

    return HttpTransport(HttpSession(url, api_key or os.environ.get(KEY_VARIABLE)))
