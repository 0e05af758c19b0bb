import asyncio

import pytest

from batchmill.store import batches, delete_due
from batchmill.store.connection import Connection
from batchmill_router.intake import validation
from tests.support.http import running_api, sdk
from tests.support.queue import leftover_keys, until


@pytest.fixture
def url(redis_server, raw, monkeypatch):
    """An empty queue. A test fails if any key outlives cancelling and the retention."""
    monkeypatch.setattr(validation, "POLL_SECONDS", 0.05)
    raw.flushall()
    yield redis_server

    async def sweep():
        queue = Connection(redis_server)
        for batch in raw.zrange("batchmill:batches", 0, -1):
            await batches.cancel(queue, batch)
        await delete_due(queue, retention_seconds=0)
        await queue.close()

    until(lambda: asyncio.run(sweep()) or not leftover_keys(raw), seconds=20)


@pytest.fixture
def base_url(url):
    with running_api(url) as address:
        yield address


@pytest.fixture
def api(base_url):
    """Ada's client, with no service behind the queue."""
    with sdk(base_url) as opened:
        yield opened


@pytest.fixture
def served(api, rig):
    rig.add_replica()
    return api
