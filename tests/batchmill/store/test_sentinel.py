"""Redis behind real sentinels, and as a real cluster."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
import redis

import batchmill
from batchmill.doctor.queue import check_queue
from batchmill.store import Connection
from batchmill_router.local.private_redis import find_redis_server
from tests.support.processes import free_port, server
from tests.support.queue import Rig, numbered, row, until

pytestmark = pytest.mark.slow

PASSWORD, IN_URL = "p@ss/w[o]rd", "p%40ss%2Fw%5Bo%5Drd"


@contextmanager
def redis_with(folder, *lines, options=()):
    port = free_port()
    (own := folder / str(port)).mkdir()
    (own / "conf").write_text("\n".join([f"port {port}", "bind 127.0.0.1", "logfile log", *lines]))
    with server([find_redis_server(), own / "conf", *options], port, own):
        yield port


@contextmanager
def watched(folder, *of_sentinel):
    """The ports of a primary, of its replica and of their sentinel."""
    both = (f"requirepass {PASSWORD}", f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0")
    with ExitStack() as stack:
        first = stack.enter_context(redis_with(folder, *both))
        second = stack.enter_context(redis_with(folder, *both, f"replicaof 127.0.0.1 {first}"))
        until(lambda: ask(second, "INFO").get("master_link_status") == "up")
        watching = (
            f"sentinel monitor mill 127.0.0.1 {first} 1",
            f"sentinel auth-pass mill {PASSWORD}",
            "sentinel down-after-milliseconds mill 1000",
        )
        sentinel = redis_with(folder, *watching, *of_sentinel, options=["--sentinel"])
        yield first, second, stack.enter_context(sentinel)


def ask(port, *command):
    with redis.Redis.from_url(f"redis://:{IN_URL}@127.0.0.1:{port}") as client:
        return client.execute_command(*command)


def has_loaded_scripts(server):
    with suppress(redis.ConnectionError):  # a promotion drops every client
        return "cmdstat_script|load" in ask(server, "INFO", "commandstats")


@pytest.mark.parametrize("how", ["the primary dies", "the primary freezes", "a planned failover"])
def test_the_service_and_a_client_follow_the_sentinels_to_a_new_primary(tmp_path, how):
    with watched(tmp_path) as (first, second, sentinel), ThreadPoolExecutor() as pool:
        url = f"redis+sentinel://:{IN_URL}@127.0.0.1:{free_port()},127.0.0.1:{sentinel}/mill/2"
        rig, client = Rig(url), batchmill.Client(url)
        rig.add_replica()
        batch = client.submit([*numbered(300), row(f"hold {tmp_path}/go")])
        following = pool.submit(list, batch.as_completed())
        until(lambda: batch.status().succeeded == 300 and "db2" in ask(second, "INFO"))
        until(lambda: b"master-link-status', b'ok" in replicas_at(sentinel))
        if how == "the primary dies":
            with pytest.raises(redis.ConnectionError):
                ask(first, "SHUTDOWN", "NOSAVE")
        elif how == "the primary freezes":
            os.kill(ask(first, "INFO")["process_id"], signal.SIGSTOP)
        else:
            ask(sentinel, "SENTINEL", "FAILOVER", "mill")
        until(lambda: has_loaded_scripts(second))
        (tmp_path / "go").touch()
        results = following.result(90)
        assert sorted(r.line for r in results if not r.error) == list(range(1, 302))
        assert {result.attempts for result in results} == {1}
        assert client.generate(row("after")).content == "after"
        client.close()
        rig.close()


def replicas_at(sentinel):
    with redis.Redis(port=sentinel, host="127.0.0.1", protocol=2) as client:
        return repr(client.execute_command("SENTINEL", "REPLICAS", "mill")).encode()


def finding(url):
    first, *_ = asyncio.run(check_queue(url, None))
    assert IN_URL not in repr(first)
    assert "hunter2" not in repr(first)
    return repr(first)


def test_a_mistake_in_a_sentinels_url_is_named(tmp_path):
    with watched(tmp_path, "requirepass hunter2") as (*_, port):
        url = f"redis+sentinel://:{IN_URL}@127.0.0.1:{port}"
        assert "answers" in finding(f"{url}/mill?sentinel_password=hunter2")
        assert "sentinel_password" in finding(f"{url}/mill")
        assert "no sentinel names a primary for 'mil'" in finding(
            f"{url}/mil?sentinel_password=hunter2"
        )
        assert "if it is a sentinel" in finding(f"redis://:hunter2@127.0.0.1:{port}")


@pytest.mark.parametrize(
    "rest", ["h", "h:x/mill", "h,/mill", ":a/b@h/mill", "h/mill/x", "h/m?ssl=1"]
)
def test_a_sentinels_url_that_cannot_be_read_is_refused(rest):
    with pytest.raises(batchmill.InvalidInput, match=r"redis\+sentinel://HOST"):
        Connection(f"redis+sentinel://{rest}")


def test_a_cluster_is_refused_with_its_cause_and_gets_no_key(tmp_path):
    with redis_with(tmp_path, "cluster-enabled yes", f"cluster-port {free_port()}") as port:
        ask(port, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        until(lambda: "ok" in repr(ask(port, "CLUSTER", "INFO")))
        for db in (0, 1):
            said = finding(f"redis://127.0.0.1:{port}/{db}")
            assert "is a Redis Cluster" in said
            assert "is up" not in said
        with (
            batchmill.Client(f"redis://127.0.0.1:{port}") as client,
            pytest.raises(batchmill.QueueUnavailable, match="cluster mode off"),
        ):
            client.submit(numbered(1), model="m")
        assert ask(port, "DBSIZE") == 0
