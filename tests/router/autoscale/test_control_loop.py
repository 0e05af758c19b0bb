"""The autoscaler's thread, on a real Redis."""

import gc
import signal
import threading
from collections import Counter

import msgspec
import psutil
import pytest

from batchmill.config import REDIS_VARIABLE
from batchmill.store import activity, fleet
from batchmill.store.fleet.activity import Activity, ModelSpeed
from batchmill_router.autoscale import control_loop, failed_loads
from batchmill_router.autoscale.control_loop import (
    AutoscalerConfig,
    DeploymentSize,
    autoscaler_for,
    snapshot_of,
)
from batchmill_router.autoscale.decision import ScalingLimits
from batchmill_router.autoscale.gpu_allocation import ReplicaBounds
from tests.support.queue import numbered, until

NAMES = {"m": "m", "alias": "m", "adapter": "m", "n": "n"}

CONFIG = msgspec.json.encode(
    AutoscalerConfig(ScalingLimits(dict.fromkeys("mn", ReplicaBounds(0, 9, 1, 0)), {}), NAMES)
)

NONE = DeploymentSize(0, 0)


@pytest.fixture
def targets(url, monkeypatch):
    """Asks as Serve does, for a service whose models have the given sizes."""
    monkeypatch.setenv(REDIS_VARIABLE, url)
    monkeypatch.setattr(control_loop, "ROUND_SECONDS", 0.01)
    shared = {model: autoscaler_for(CONFIG.decode(), "service") for model in "mn"}
    yield lambda m=NONE, n=NONE: (shared["m"].target("m", m), shared["n"].target("n", n))
    shared.clear()
    gc.collect()
    until(lambda: all(thread.name != "autoscaler" for thread in threading.enumerate()))


def save_speed(client, speed):
    client._thread.run(activity.save_speed(client._transport.connection, "m", speed))


def test_aliases_and_adapters_count_and_an_earlier_services_speed_is_used(client, targets):
    save_speed(client, ModelSpeed(rows_per_second=1, load_seconds=100, capacity=10))
    for name in ("m", "alias", "adapter"):
        client.submit(numbered(100), model=name)
    assert until(lambda: targets() == (3, 0))


def test_paused_batches_and_other_services_rows_wake_nothing(client, targets):
    for service in (fleet.ServiceInfo("service", NAMES), fleet.ServiceInfo("other", {"x": "x"})):
        client._thread.run(fleet.heartbeat(client._transport.connection, service))
    client.submit(numbered(5), model="x")
    paused = client.submit(numbered(5), model="m")
    paused.cancel()
    held = {"batch": paused.id, "id": "a", "token": "held", "lease_ms": 60_000}
    client._thread.run(client._transport.connection.run("retry_begin", b"{}", **held))
    client.submit(numbered(1), model="n")
    assert paused.status().pending == 5
    assert until(lambda: targets()[1] and targets()) == (0, 1)


def test_what_is_measured_is_kept_for_the_next_service(client, targets):
    def kept():
        return client._thread.run(activity.read(client._transport.connection, NAMES)).speeds["m"]

    client.submit(numbered(1), model="m")
    until(lambda: targets() == (1, 0))
    replica = fleet.ReplicaInfo("r", "service", "m", "ready", capacity=70)
    client._thread.run(fleet.heartbeat(client._transport.connection, replica))
    until(lambda: targets(DeploymentSize(1, 0)) and kept().capacity == 70)
    assert until(lambda: targets(DeploymentSize(1, 1)) and kept().load_seconds) > 0


@pytest.mark.parametrize(("failures", "failing"), [(1, False), (4, True)])
def test_one_bad_node_does_not_call_off_the_replicas_that_are_loading(failures, failing):
    service = fleet.ServiceInfo("service", NAMES)
    failed = [fleet.ReplicaInfo(str(n), "service", "m", "failed") for n in range(failures)]
    seen, done = fleet.Fleet([service], failed, {}, []), Activity({"m": Counter()}, {}, {}, 0)
    assert snapshot_of("m", DeploymentSize(4, 0), service, seen, done).failing == failing


def test_a_model_that_has_given_its_gpus_back_still_says_why(client, targets, monkeypatch):
    def announce(member):
        client._thread.run(fleet.heartbeat(client._transport.connection, member, 600))

    monkeypatch.setattr(failed_loads, "SECONDS_BEFORE_REST", 0)
    announce(fleet.ServiceInfo("service", NAMES))
    batch = client.submit(numbered(1), model="m")
    until(lambda: targets() == (1, 0))
    for id in "abc":
        announce(fleet.ReplicaInfo(id, "service", "m", "failed", failure="too large"))
    until(lambda: targets(DeploymentSize(1, 0)) == (0, 0))
    until(lambda: batch.status().waiting == f"too large{control_loop.RESTING}")


def test_a_replica_that_is_killed_while_loading_counts_as_failed(client, targets):
    def announce(replica, seconds):
        client._thread.run(fleet.heartbeat(client._transport.connection, replica, seconds))

    client.submit(numbered(5000), model="m")
    until(lambda: targets() == (2, 0))
    killed = [fleet.ReplicaInfo(id, "service", "m", "loading") for id in "ab"]
    for replica in killed:
        announce(replica, 600)
    client.submit(numbered(1), model="n")
    until(lambda: targets(DeploymentSize(2, 0)) == (2, 1))  # so it has seen them load
    for replica in killed:
        announce(replica, 0)
    assert until(lambda: targets(DeploymentSize(2, 0), DeploymentSize(1, 0)) == (1, 1))


def test_the_last_replica_stays_while_serve_would_only_start_it_again(targets):
    until(lambda: targets(DeploymentSize(2, 2)) == (0, 0))
    assert targets(DeploymentSize(2, 2, called=True)) == (1, 0)
    assert targets(DeploymentSize(0, 0, called=True)) == (0, 0)


def test_it_answers_with_the_same_sizes_while_redis_is_frozen(client, raw, targets):
    batch = client.submit(numbered(5000), model="m")
    until(lambda: targets() == (2, 0))
    server = psutil.Process(raw.info()["process_id"])
    server.send_signal(signal.SIGSTOP)
    try:
        assert {targets(DeploymentSize(2, 2)) for _ in range(10_000)} == {(2, 0)}
    finally:
        server.send_signal(signal.SIGCONT)
    batch.cancel()
    assert until(lambda: targets(DeploymentSize(2, 2)) == (0, 0))


def test_an_autoscaler_that_has_never_reached_redis_keeps_the_size_it_finds(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv(REDIS_VARIABLE, f"unix://{tmp_path}/absent")
    lost = autoscaler_for(CONFIG.decode(), "service")
    until(lambda: "scaling_on_hold" in "".join(capfd.readouterr()))
    assert (lost.target("m", DeploymentSize(4, 4)), lost.target("n", NONE)) == (4, 0)
    del lost
    until(lambda: all(thread.name != "autoscaler" for thread in threading.enumerate()))


def test_an_autoscaler_that_keeps_failing_says_so_until_it_recovers(
    rig, client, targets, monkeypatch
):
    monkeypatch.setattr(control_loop, "FAILURE_SHOWN_SECONDS", 0.5)
    batch = client.submit(numbered(1), model="m")
    with monkeypatch.context() as broken:
        broken.setattr(control_loop, "decide", lambda *_: 1 / 0)
        until(lambda: targets() and rig.dispatcher.autoscaler_failure)
        until(lambda: "the autoscaler fails: ZeroDivisionError" in batch.status().waiting)
    until(lambda: targets() == (1, 0) and not rig.dispatcher.autoscaler_failure)
