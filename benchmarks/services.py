"""Services on real Redis and Ray with a stand-in for the model, which they call "m"."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import msgspec

import batchmill
from batchmill.config import REDIS_VARIABLE, ServiceConfig
from batchmill.config.model import ModelConfig
from batchmill.store import Connection
from batchmill.store.storage import choose_storage
from batchmill.transport import RedisTransport
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.loopback import private_ray_environment
from batchmill_router.local.private_redis import private_redis, short_temp_dir
from batchmill_router.local.processes import end_session
from benchmarks.release import PYTHON, ROOT, environment_for


def connection_of(client: batchmill.Client) -> Connection:
    assert isinstance(client._transport, RedisTransport)
    return client._transport.connection


def use_storage(client: batchmill.Client, url: str | None) -> None:
    client._thread.run(choose_storage(connection_of(client), url))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def _queue() -> Iterator[tuple[Path, str]]:
    with (
        tempfile.TemporaryDirectory(dir=short_temp_dir()) as folder,
        private_redis(Path(folder)) as url,
    ):
        yield Path(folder), url


@contextmanager
def batchmill_service(model: ModelConfig, replica: str) -> Iterator[str]:
    """The queue's URL, once every replica is ready."""
    with (
        _queue() as (folder, url),
        LocalRay(ServiceConfig({"m": model}), url, folder, replica=replica) as service,
        batchmill.Client(url) as client,
    ):
        service.wait_until_ready()
        ready = 0
        while ready < model.replicas.min:
            service.check()
            ready = sum(each.ready for each in client.fleet())
            time.sleep(1)  # also for the router to see the last of them
        yield url


def per_row_service(model: ModelConfig, replica: str) -> AbstractContextManager[str]:
    return own_service("benchmarks.peers.per_row", replica, msgspec.json.encode(model).decode())


@contextmanager
def own_service(module: str, *arguments: str, tree: Path = ROOT) -> Iterator[str]:
    """The queue's URL, once a module that starts its own Ray has printed that it is ready."""
    with (
        _queue() as (folder, url),
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*PYTHON, "-m", module, url, *arguments],
            cwd=tree,
            env=environment_for(tree) | private_ray_environment(folder) | {REDIS_VARIABLE: url},
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            if b"ready\n" not in (process.stdout or ()):
                sys.exit((folder / "log").read_text())
            yield url
        finally:
            end_session(process.pid)
