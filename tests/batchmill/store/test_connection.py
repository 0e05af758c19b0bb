import asyncio
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchmill
from batchmill import QueueUnavailable
from batchmill.config import SOCKET_NAME, socket_url
from batchmill.store import fleet, leases
from batchmill.store.connection import FORMAT, Connection, QueueRefused, without_secrets
from batchmill_router.local.private_redis import find_redis_server, private_redis
from tests.support.failover import failed_over
from tests.support.lossy import LossyProxy
from tests.support.processes import free_port, program, server
from tests.support.queue import Rig, command, numbered, row, until
from tests.support.store import answer, claim, queued, status


@pytest.mark.parametrize(
    "url",
    [
        "redis://default:/hunter2@127.0.0.1:1",
        "redis://default:4821/hunter2@127.0.0.1:1",
        "redis://:4#hunter2@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:1?ssl=true",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(batchmill.InvalidInput, match="percent-encoded") as caught:
        batchmill.Client(url)
    assert "hunter2" not in str(caught.value) + without_secrets(url)


def test_an_unreachable_redis_is_named_without_its_password():
    client = batchmill.Client("redis://user:hunter2@127.0.0.1:1/0")
    with client, pytest.raises(batchmill.QueueUnavailable, match=r"127\.0\.0\.1:1") as caught:
        client.usage()
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "valkey"])
def test_a_batch_runs_over_tls_with_a_password_that_is_never_shown(kind, tmp_path):
    executable = find_redis_server() if kind == "redis" else program("valkey-server")
    certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *certificate.split(), *names], cwd=tmp_path, check=True)
    port = free_port()
    options = f"""--port 0 --bind 127.0.0.1 --tls-port {port} --tls-cert-file cert
        --tls-key-file key --tls-auth-clients no --requirepass hunter2
        --maxmemory-policy allkeys-lru"""
    url = f"rediss://:hunter2@127.0.0.1:{port}/3?ssl_ca_certs={tmp_path}/cert"
    with server([executable, *options.split()], port, tmp_path):
        rig = Rig(url)
        rig.add_replica()
        with batchmill.Client(url) as client:
            assert client.submit(numbered(100)).wait().succeeded == 100
        rig.close()

        started = command("serve", "--model", "./absent", "--redis", url, "--state-dir", tmp_path)
        refused = command("list", "--redis", url.replace("hunter2", "hunter3"))
    assert "allkeys-lru can evict rows" in started.stderr
    assert "no append-only file" in started.stderr
    assert "did not accept the user name and password" in refused.stderr
    assert "hunter" not in started.stderr + refused.stderr


async def test_a_full_redis_refuses_new_batches_and_still_drains(store, raw):
    batch = await queued(store, [2])
    raw.config_set("maxmemory", 1)
    try:
        with pytest.raises(QueueUnavailable, match="is full"):
            await queued(store, [2])
        (parcel,) = await claim(store)
        await answer(store, parcel)
        await leases.seal(store, parcel)
        assert (await status(store, batch)).state == "completed"
    finally:
        raw.config_set("maxmemory", 0)


async def test_a_newer_format_is_refused(store, raw):
    await queued(store, [1])
    assert raw.get("batchmill:format") == str(FORMAT)
    raw.set("batchmill:format", FORMAT + 1)
    with pytest.raises(QueueUnavailable, match=f"format {FORMAT + 1}.*upgrade Batchmill"):
        await claim(store)
    raw.set("batchmill:format", FORMAT)


@pytest.fixture
def user(url, raw):
    """The URL of a user whom the test may restrict."""
    raw.execute_command("ACL", "SETUSER", "ada", "reset", "on", ">secret", "~*", "&*", "+@all")
    yield url.replace("://", "://ada:secret@")
    raw.acl_deluser("ada")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("ACL SETUSER ada resetpass >other", "did not accept the user name and password"),
        ("ACL SETUSER ada -evalsha", "does not let this user do that.*evalsha"),
        ("ACL SETUSER ada -hgetall", "does not let this user do that.*hgetall"),
        ("ACL SETUSER ada resetkeys ~other:*", "does not let this user do that"),
        ("SET batchmill:services text", "a key under batchmill: that another program has written"),
    ],
)
async def test_a_permanent_error_is_named_at_once(user, raw, change, cause):
    connection = Connection(user, reconnect_seconds=3600)
    await fleet.read(connection)
    raw.execute_command(*change.split())
    raw.client_kill_filter(user="ada")
    with pytest.raises(QueueRefused, match=cause):
        await fleet.read(connection)
    with pytest.raises(QueueRefused, match=cause):
        await fleet.read(connection)
    await connection.close()
    raw.delete("batchmill:services")


def test_a_service_that_redis_refuses_stops_and_names_the_cause(user, raw):
    rig = Rig(user)
    worker = rig.workers[rig.add_replica()]
    raw.execute_command("ACL", "SETUSER", "ada", "-evalsha")
    until(lambda: rig.tasks[0].done() and not worker.working)
    assert "does not let this user do that" in worker.failure
    assert isinstance(rig.tasks[0].exception(), QueueRefused)
    rig.close()


def test_a_user_with_no_channels_is_served_by_polling(user, raw, caplog):
    raw.execute_command("ACL", "SETUSER", "ada", "resetchannels")
    rig = Rig(user)
    rig.add_replica()
    with batchmill.Client(user) as client:
        assert client.submit(numbered(100)).wait().succeeded == 100
    rig.close()
    assert "polling instead" in caplog.text


async def test_a_script_that_is_gone_again_once_loaded_is_loaded_again(
    connection, raw, monkeypatch
):
    expected, load, loads = await fleet.read(connection), connection._redis.script_load, []

    async def load_and_lose_once(source):
        loads.append(await load(source))
        if len(loads) == 1:
            raw.script_flush()
        return loads[-1]

    monkeypatch.setattr(connection._redis, "script_load", load_and_lose_once)
    raw.script_flush()
    assert await fleet.read(connection) == expected
    assert len(loads) == 2


@pytest.mark.slow
def test_after_a_failover_the_service_and_a_client_move_to_the_new_primary(tmp_path):
    with private_redis(tmp_path), ThreadPoolExecutor() as pool:
        real = (tmp_path / SOCKET_NAME).resolve()
        with LossyProxy(real.with_name("proxy"), real, random.Random(0)) as proxy:
            url = socket_url(proxy.socket)
            rig, client = Rig(url), batchmill.Client(url)
            rig.add_replica()
            batch = client.submit([*numbered(300), row(f"hold {tmp_path}/go")])
            following = pool.submit(list, batch.as_completed())
            until(lambda: batch.status().succeeded)
            with failed_over(proxy, tmp_path):
                (tmp_path / "go").touch()
                results = following.result(60)
                assert client.submit(numbered(10)).wait(60).succeeded == 10
            assert client.generate(row("back again")).content == "back again"
            assert sorted(r.line for r in results if not r.error) == list(range(1, 302))
            assert batch.status().usage == sum((r.usage for r in results), batchmill.Usage())
            assert all(worker.working for worker in rig.workers.values())
            client.close()
            rig.close()


async def test_a_call_waits_its_turn_and_no_longer_while_others_keep_every_connection_busy(url):
    connection, calls = Connection(url), Counter()

    async def ask_again_and_again(number):
        while calls.total() < 600:
            await fleet.read(connection)
            calls[number] += 1

    listeners = [asyncio.create_task(connection.listen(name, print)) for name in "ab"]
    await asyncio.gather(*map(ask_again_and_again, range(30)))
    for task in listeners:
        task.cancel()
    await asyncio.wait(listeners)
    await connection.close()
    assert min(calls[number] for number in range(30)) >= 10


async def test_a_process_that_was_held_up_does_not_take_that_for_an_outage(url, monkeypatch):
    connection = Connection(url, reconnect_seconds=0.4)
    await fleet.read(connection)
    monkeypatch.setattr("batchmill.store.connection.REPLY_SECONDS", 0.1)
    reading = asyncio.create_task(fleet.read(connection))
    await asyncio.sleep(0)
    time.sleep(0.5)  # noqa: ASYNC251  # as a program that blocks, or is suspended
    monkeypatch.undo()
    assert (await reading).services == []
    await connection.close()
