"""The dispatcher and the replica's own code, with the simulated engine for faults."""

import pytest

import batchmill
from batchmill.store import fleet, leases
from batchmill_router import dispatch
from tests.spine.support import Rig, numbered, row, until


def test_rows_wait_for_a_service_and_then_for_a_replica_and_status_says_so(client, url, raw):
    batch = client.submit(numbered(3), model="alias")
    assert "no service is running" in batch.status().waiting
    rig = Rig(url)
    assert batch.status().waiting == "no replica of 'm' is up yet"
    loading = fleet.Replica("slow", "service", "m", "loading")
    rig.thread.run(fleet.announce(rig.connection, loading))
    assert batch.status().waiting == "the model 'm' is loading"
    assert raw.zcard("batchmill:leases") == 0
    rig.add_replica()
    assert batch.wait().succeeded == 3
    rig.close()


def test_a_running_service_refuses_an_unknown_name_with_those_it_knows(rig, client):
    with pytest.raises(batchmill.UnknownModel, match="no model 'typo'; it knows 'alias', 'm'"):
        client.submit(numbered(1), model="typo")


def test_queued_rows_are_refused_only_if_their_name_was_never_served(client, url, monkeypatch):
    monkeypatch.setattr(dispatch, "GRACE_SECONDS", 0)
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


def test_a_stopping_replica_commits_what_finished_and_hands_back_the_rest(rig, client, tmp_path):
    first = rig.add_replica()
    batch = client.submit([row("quick"), row(f"hold {tmp_path}/go")])
    until(lambda: batch.status().succeeded)
    rig.stop_replica(first)
    (tmp_path / "go").touch()
    rig.add_replica()
    assert [(r.error, r.attempts) for r in batch.results()] == [(None, 1), (None, 1)]


def test_a_long_row_keeps_its_lease(rig, client, raw, tmp_path):
    rig.add_replica()
    batch = client.submit([row(f"hold {tmp_path}/go")])
    deadline = until(lambda: raw.zscore("batchmill:leases", f"{batch.id}:0"))
    until(lambda: raw.zscore("batchmill:leases", f"{batch.id}:0") > deadline)
    (tmp_path / "go").touch()
    assert [r.attempts for r in batch.results()] == [1]


def test_parcels_that_a_router_claimed_and_never_sent_come_back(rig, client):
    batch = client.submit(numbered(100))
    assert rig.thread.run(leases.claim(rig.connection, ["m"], "lost", 200, seconds=0.2))
    rig.add_replica()
    assert [r.attempts for r in batch.results()] == [2] * 100


def test_rows_survive_the_death_of_an_engine(rig, client, tmp_path):
    rig.add_replica()
    rig.add_replica()
    batch = client.submit([*numbered(100), row(f"die-once {tmp_path}/died")])
    assert batch.wait().succeeded == 101
    assert sorted(shift.working for shift in rig.shifts.values()) == [False, True]


def test_a_row_that_always_kills_the_engine_ends_in_an_error(rig, client):
    for _ in range(4):
        rig.add_replica()
    (result,) = client.submit([row("die")]).results()
    assert (result.error.code, result.error.status_code, result.attempts) == ("engine_died", 500, 4)


def test_a_fault_in_one_row_costs_that_row(served):
    results = served.submit([row("a"), row("raise"), row("b")]).results()
    assert [r.content or r.error.code for r in results] == ["a", "internal_error", "b"]
