"""The dispatcher, with the simulated engine for faults."""

import pytest

from batchmill.store import fleet, leases
from batchmill_router.dispatch import dispatcher
from batchmill_workers.replica.worker import Worker
from tests.support.queue import Rig, numbered, row, until


def test_a_small_batch_spreads_over_all_the_replicas(rig, client, tmp_path):
    engines = [rig.engines[rig.add_replica(max_num_seqs=100)] for _ in range(4)]
    until(lambda: len(rig.dispatcher._feeders._all) == 4)
    batch = client.submit([row(f"hold {tmp_path}/go")] * 40)
    until(lambda: sum(engine.running for engine in engines) == 40)
    assert [engine.running for engine in engines] == [10] * 4
    (tmp_path / "go").touch()
    assert batch.wait().succeeded == 40


def test_the_first_replica_up_leaves_what_it_cannot_run_for_those_that_are_loading(
    rig, client, tmp_path
):
    batch = client.submit([row(f"hold {tmp_path}/go")] * 60)
    late = fleet.ReplicaInfo("service-replica-1", "service", "m", "loading")
    rig.thread.run(fleet.heartbeat(rig.connection, late))
    first = rig.engines[rig.add_replica(max_num_seqs=100, max_concurrency=30)]
    until(lambda: first.running)
    second = rig.engines[rig.add_replica(max_num_seqs=100, max_concurrency=30)]
    until(lambda: first.running + second.running == 60)
    assert 30 <= first.running <= 39
    (tmp_path / "go").touch()
    assert batch.wait().succeeded == 60


@pytest.mark.parametrize(
    "engine", [{"max_num_seqs": 8}, {"max_num_seqs": 100, "max_concurrency": 8}]
)
def test_a_stuck_replica_holds_little_more_of_the_tail_than_its_engine_runs(rig, client, engine):
    stuck = rig.engines[rig.add_replica(seconds=3600, stall_seconds=3600, **engine)]
    rig.add_replica(**engine)
    until(lambda: len(rig.dispatcher._feeders._all) == 2)
    batch = client.submit(numbered(100))
    until(lambda: batch.status().succeeded >= 85)
    assert stuck.running <= 15


def test_queued_rows_are_refused_only_if_their_name_was_never_served(client, url, monkeypatch):
    monkeypatch.setattr(dispatcher, "GRACE_SECONDS", 0)
    Rig(url, {"resting": "resting"}, id="earlier").close()
    resting = client.submit(numbered(1), model="resting")
    typo = client.submit(numbered(300), model="typo")
    rig = Rig(url)
    errors = {(r.error.status_code, r.error.message.partition(": ")[2]) for r in typo.results()}
    assert errors == {(404, "the service has no model 'typo'; it knows 'alias', 'm'")}
    assert (resting.status().pending, typo.status().failed) == (1, 300)
    assert "no model 'resting'" in resting.status().waiting
    rig.close()


def test_one_batch_can_use_the_models_of_two_services(rig, client, url):
    other = Rig(url, {"n": "n"}, id="other")
    rig.add_replica()
    other.add_replica("n")
    rows = [*(row("x", model="mn"[n % 2]) for n in range(200)), row("which?")]
    *results, unnamed = client.submit(rows).results()
    assert [r.body["model"] for r in results] == ["m", "n"] * 100
    assert "names no `model`" in unnamed.error.message
    other.close()


def test_parcels_that_a_router_claimed_and_never_sent_come_back(rig, client, monkeypatch):
    batch = client.submit(numbered(60))
    with monkeypatch.context() as briefly:
        briefly.setattr(leases, "LEASE_SECONDS", 0.1)
        assert rig.claim("lost", 200)
    rig.add_replica()
    assert [r.attempts for r in batch.results()] == [2] * 60


def test_two_routers_on_one_queue_run_each_row_once(rig, client, url, monkeypatch):
    # A row can begin just as it is handed to an idle replica, and then begins twice.
    monkeypatch.setattr(Worker, "_not_begun", lambda worker, running: {})
    other = Rig(url, id="other")
    engines = [each.engines[each.add_replica(seconds=0.01)] for each in (rig, other)]
    assert [r.content for r in client.submit(numbered(1000)).results()] == [
        f"row {n}" for n in range(1000)
    ]
    assert all(engine.sequences for engine in engines)
    assert sum(engine.sequences for engine in engines) == 1000
    other.close()


def test_a_small_batch_behind_a_large_one_starts_within_a_round(rig, client):
    large, small = client.submit(numbered(5000)), client.submit(numbered(10))
    claimed = rig.claim("replica", 100)
    assert [parcel.lease.batch for parcel in claimed] == [large.id] + [small.id] * 10


def test_a_part_of_dispatch_that_dies_ends_the_whole_and_shows_in_status(rig, client, monkeypatch):
    batch = client.submit(numbered(1))
    monkeypatch.setattr(leases, "sweep", lambda connection: 1 / 0)
    until(rig.tasks[0].done)
    assert isinstance(rig.tasks[0].exception(), ZeroDivisionError)
    assert batch.status().waiting == "the router has failed: division by zero"


def test_a_replica_that_starts_late_takes_rows_that_the_first_has_not_begun(
    rig, client, raw, tmp_path
):
    batch = client.submit([row(f"hold {tmp_path}/go")] * 64)
    first = rig.engines[rig.add_replica(max_num_seqs=16)]
    until(lambda: first.running == 16 and not raw.keys("batchmill:todo:*"))
    second = rig.engines[rig.add_replica(max_num_seqs=16)]
    until(lambda: second.running == 16)
    assert first.sequences == 16  # none of those that it runs was started again
    (tmp_path / "go").touch()
    assert [result.attempts for result in batch.results()] == [1] * 64
