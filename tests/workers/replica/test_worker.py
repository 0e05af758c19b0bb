from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from batchmill.store import leases
from batchmill_router.dispatch.feeders import Feeders
from batchmill_workers.replica import ModelReplica, worker
from tests.support.activity import SPIN, count_looks, running
from tests.support.queue import numbered, row, until, use_storage


def test_a_stopping_replica_commits_what_finished_and_hands_back_the_rest(rig, client, tmp_path):
    first = rig.add_replica()
    batch = client.submit([row("quick"), row(f"hold {tmp_path}/go")])
    until(lambda: batch.status().succeeded)
    rig.stop_replica(first)
    (tmp_path / "go").touch()
    rig.add_replica()
    assert [(r.error, r.attempts) for r in batch.results()] == [(None, 1), (None, 1)]


def test_a_replica_takes_its_first_parcels_before_the_router_can_reach_it(rig, client, monkeypatch):
    monkeypatch.setattr(Feeders, "update", lambda *_: [])
    batch = client.submit([row("a"), row("b")])
    rig.thread.run(rig.workers[rig.add_replica()].claim_first())
    assert [(r.content, r.attempts) for r in batch.results()] == [("a", 1), ("b", 1)]


async def test_a_replica_takes_no_row_until_serve_counts_it_as_running():
    working = Mock(working=True, claim_first=AsyncMock())
    replica = Mock(_health_checks=0, _has_servers=False, _worker=working)
    claims = []
    for _ in range(3):  # Serve makes the first check before it has counted the start
        await ModelReplica.check_health(replica)
        claims.append(replica._worker.claim_first.await_count)
    assert claims == [0, 1, 1]


def test_a_long_row_keeps_its_lease(rig, client, raw, tmp_path):
    rig.add_replica()
    batch = client.submit([row(f"hold {tmp_path}/go")])
    deadline = until(lambda: raw.zscore("batchmill:leases", f"{batch.id}:0"))
    until(lambda: raw.zscore("batchmill:leases", f"{batch.id}:0") > deadline)
    (tmp_path / "go").touch()
    assert [r.attempts for r in batch.results()] == [1]


@pytest.mark.slow
def test_a_long_step_is_no_hang_but_an_engine_that_spins_is_stopped_in_the_end(
    rig, client, monkeypatch
):
    id, looks = rig.add_replica(), count_looks(monkeypatch)
    with running(SPIN):
        batch = client.submit([row("hang")])
        until(lambda: len(looks) > 20 or not rig.workers[id].working)  # twice `stall_seconds`
        assert rig.workers[id].working
        rig.engines[id].hung = False
        assert [(r.error, r.attempts) for r in batch.results()] == [(None, 1)]

        client.submit([row("hang")])
        assert "the engine made no progress" in until(lambda: rig.workers[id].failure, 300)


def test_rows_survive_the_death_of_an_engine(rig, client, tmp_path):
    rig.add_replica()
    rig.add_replica()
    batch = client.submit([*numbered(100), row(f"die-once {tmp_path}/died")])
    assert batch.wait().succeeded == 101
    assert sorted(worker.working for worker in rig.workers.values()) == [False, True]


def test_a_fault_in_one_row_costs_that_row(served):
    results = served.submit([row("a"), row("raise"), row("b")]).results()
    assert [r.content or r.error.code for r in results] == ["a", "internal_error", "b"]


def test_a_batch_whose_storage_is_unusable_says_so_steps_aside_and_recovers(
    rig, client, raw, tmp_path
):
    use_storage(client, str(tmp_path))
    stuck = client.submit(numbered(200))
    (tmp_path / stuck.id).rename(tmp_path / "elsewhere")
    rig.add_replica()
    until(lambda: f"cannot use the storage {tmp_path}" in (stuck.status().waiting or ""))
    assert client.submit(numbered(200)).wait().succeeded == 200
    (tmp_path / "elsewhere").rename(tmp_path / stuck.id)
    raw.zadd("batchmill:postponed", {stuck.id: 0}, xx=True)
    assert [result.attempts for result in stuck.results()] == [1] * 200


def test_an_error_that_quotes_a_lone_surrogate_is_stored(served):
    wedge = row("b", structured_outputs={"json": '{"$ref": "\\ud800"}'})
    first, second, third = served.submit([row("a"), wedge, row("c")]).results()
    assert (first.content, second.error.status_code, third.content) == ("a", 400, "c")


def test_a_result_that_cannot_be_encoded_becomes_its_rows_error(served, monkeypatch):
    record_for = worker.record_for

    def spoilt(of, outcome, attempts):
        bad = of.line == 2 and not isinstance(outcome, Exception)
        return record_for(of, replace(outcome, flags=("\ud800",)) if bad else outcome, attempts)

    monkeypatch.setattr(worker, "record_for", spoilt)
    results = served.submit([row("a"), row("b"), row("c")]).results()
    assert [r.content or r.error.code for r in results] == ["a", "internal_error", "c"]


def test_a_batch_whose_commits_are_refused_says_so_and_holds_up_no_other(rig, client, raw):
    stuck, other = client.submit(numbered(1)), client.submit(numbered(300))
    raw.set(f"batchmill:staged:{stuck.id}:0", "another program's")
    replica = rig.workers[rig.add_replica()]
    assert other.wait().succeeded == 300
    until(lambda: "that another program has written" in (stuck.status().waiting or ""))
    assert replica.working
    raw.delete(f"batchmill:staged:{stuck.id}:0")
    raw.zadd("batchmill:postponed", {stuck.id: 0}, xx=True)
    assert stuck.wait().succeeded == 1


@pytest.mark.parametrize("task", ["heartbeat", "watch on the engine"])
def test_a_background_task_that_dies_stops_the_replica_and_blames_no_row(
    rig, client, tmp_path, monkeypatch, task
):
    id = rig.add_replica()
    batch = client.submit([row(f"hold {tmp_path}/go")])
    until(lambda: rig.engines[id].running)
    with monkeypatch.context() as broken:
        if task == "heartbeat":
            broken.setattr(leases, "renew", None)
        else:
            broken.setattr(rig.workers[id], "_engine", Unwatchable())
        until(lambda: not rig.workers[id].working)
    assert "a background task has stopped" in rig.workers[id].failure
    (tmp_path / "go").touch()
    rig.add_replica()
    assert [(r.error, r.attempts) for r in batch.results()] == [(None, 1)]


class Unwatchable:
    max_concurrency = 16
