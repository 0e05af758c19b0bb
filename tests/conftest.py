import functools
import os
import signal

import pytest
import redis
from typer.testing import CliRunner

import batchmill
from batchmill.cli import app
from batchmill.store.connection import Connection
from batchmill_router.dispatch import dispatcher
from batchmill_router.local.private_redis import private_redis
from batchmill_workers.replica import worker
from tests.support import scripted_model
from tests.support.models import OWN, Parrot, shared
from tests.support.queue import Rig, leftover_keys

for variable in ("REDIS_URL", "URL", "API_KEY", "API_KEYS_FILE"):
    os.environ.pop(f"BATCHMILL_{variable}", None)
# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all the tests that load vLLM, and one those that start only Ray."""
    for item in items:
        for kind in ("engine", "ray"):
            if item.get_closest_marker(kind):
                item.add_marker(pytest.mark.slow)
                item.add_marker(pytest.mark.xdist_group(kind))


@pytest.fixture(autouse=True)
def no_rig_left_running():
    """One that a failed test left behind would take the rows of the tests after it."""
    yield
    for left in list(Rig.running):
        left.close()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with private_redis(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture
def raw(redis_server):
    with redis.Redis.from_url(redis_server, decode_responses=True) as plain:
        yield plain


@pytest.fixture
def url(redis_server, raw):
    """An empty queue. A test fails if deleting its batches leaves any key behind."""
    raw.flushall()
    yield redis_server
    with batchmill.Client(redis_server) as cleaner:
        for status in list(cleaner.batches()):
            cleaner.batch(status.id).delete()
        for cache in cleaner.caches():
            cleaner.delete_cache(cache.name, owner=cache.owner)
    assert leftover_keys(raw) == []


@pytest.fixture
def client(url):
    with batchmill.Client(url) as opened:
        yield opened


@pytest.fixture
async def connection(url):
    opened = Connection(url)
    yield opened
    await opened.close()


@pytest.fixture
def rig(url, monkeypatch):
    """A running service that knows the model "m", also as "alias", and has no replica yet."""
    monkeypatch.setattr(worker, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 0.1)
    monkeypatch.setattr(dispatcher, "POLL_SECONDS", 0.05)
    service = Rig(url)
    yield service
    service.close()


@pytest.fixture
def served(rig, client):
    rig.add_replica()
    return client


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives a model folder a tokenizer: one of ours by name, or else a shared one."""
    root = tmp_path_factory.mktemp("built")

    @functools.cache
    def build(name):
        metadata = OWN / name if (OWN / name).exists() else shared("models", name)
        scripted_model.build(metadata, root / name)
        return root / name

    return build


@pytest.fixture
def parrot(built):
    """Starts a responder whose engine says what it is told to."""

    async def start(model="thinker", **config):
        return await Parrot(built(model)).start(built(model), **config)

    return start


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Runs a command in this process. An error that `main` would print is raised."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
