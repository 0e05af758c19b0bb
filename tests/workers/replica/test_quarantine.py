"""Rows that kill or hang the engine, and the innocent rows around them."""

import math
from functools import partial

import pytest

from batchmill.store import leases
from batchmill_workers.replica.worker import Worker
from tests.support.queue import command, numbered, row, until


def restarts(rig):
    return sum(not worker.working for worker in rig.workers.values())


@pytest.mark.slow
def test_one_killer_among_ten_thousand_gives_exactly_one_error(rig, client):
    rows = numbered(10_000)
    rows[6543] = row("die", custom_id="killer")
    rig.add_replica(replaced=True, max_num_seqs=256, seconds=0.002)
    results = list(client.submit(rows).results())
    (failed,) = [result for result in results if result.error]
    assert (failed.custom_id, failed.error.code) == ("killer", "engine_killer")
    assert "twice with no other row" in failed.error.message
    assert all(r.content == f"row {r.line - 1}" for r in results if r is not failed)
    assert 2 <= restarts(rig) <= math.ceil(math.log(400, 4)) + 2


@pytest.mark.slow
def test_several_killers_are_each_found_across_batches_and_replicas(rig, client):
    batches = [client.submit([*numbered(70), row("die"), row("x")], model="m") for _ in range(3)]
    for _ in range(2):
        rig.add_replica(replaced=True, seconds=0.002)
    for batch in batches:
        assert [result.line for result in batch.results() if result.error] == [71]


@pytest.mark.slow
def test_a_hang_is_found_by_its_lack_of_progress(rig, client):
    rig.add_replica(replaced=True)
    results = client.submit([row("a"), row("hang"), row("b")]).results()
    assert [r.content or r.error.code for r in results] == ["a", "engine_killer", "b"]


@pytest.mark.slow
def test_a_long_generation_is_no_hang(rig, client, tmp_path):
    engine = rig.engines[rig.add_replica()]
    batch = client.submit([row(f"hold {tmp_path}/go")])
    until(lambda: engine.steps > 100)  # twice the rig's `stall_seconds`
    (tmp_path / "go").touch()
    assert ([r.attempts for r in batch.results()], restarts(rig)) == ([1], 0)


def test_leases_lost_with_their_nodes_make_no_suspects(rig, client, raw):
    batch = client.submit([row("innocent")])
    for node in range(50):
        (parcel,) = until(lambda n=node: rig.claim(str(n), 9))
        assert parcel.suspects == {}
        raw.zadd("batchmill:leases", {f"{batch.id}:0": 0})
        rig.thread.run(leases.sweep(rig.connection))
    rig.add_replica()
    assert [(r.content, r.attempts) for r in batch.results()] == [("innocent", 51)]


def test_a_batch_pauses_at_its_budget_of_restarts_and_retry_resumes_it(
    rig, client, url, monkeypatch
):
    monkeypatch.setattr(leases, "RESTARTS", 3)
    batch = client.submit([row("die"), row("die"), row("fine")])
    rig.add_replica(replaced=True)
    watched = command("status", batch.id, "--watch", "--redis", url)
    assert watched.returncode == 1
    assert "paused, because engines died or hung 4 times" in watched.stderr
    assert batch.status().state == "paused"
    assert client.generate(row("others go on")).content == "others go on"
    with pytest.raises(TimeoutError, match="paused"):
        batch.wait(0.1)

    batch.retry()
    status = batch.wait()
    assert (status.succeeded, status.failed) == (1, 2)


def test_deaths_are_not_charged_to_a_batch_that_only_shared_the_engine(rig, client, monkeypatch):
    monkeypatch.setattr(leases, "RESTARTS", 0)
    batches = [client.submit([row("x")]) for _ in range(2)]
    for sharing in (2, 1):
        held = [p.lease for p in rig.claim("r", sharing)]
        suspects = {lease: {0: leases.Suspicion(1)} for lease in held}
        rig.thread.run(leases.release(rig.connection, held, suspects))
        assert sum(batch.status().state == "paused" for batch in batches) == 2 - sharing


@pytest.mark.slow
def test_a_row_that_kills_its_replica_is_found_from_lost_leases_alone(rig, client, monkeypatch):
    async def vanish(*_):
        """As a killed process does, it tells Redis nothing."""

    monkeypatch.setattr(Worker, "_release", vanish)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1)
    rows = numbered(300)
    rows[123] = row("die", custom_id="killer")
    batch, other = client.submit(rows), client.submit(numbered(300), owner="bob")
    rig.add_replica(replaced=True, seconds=0.002)
    assert {r.custom_id: r.error.code for r in batch.results() if r.error} == {
        "killer": "engine_killer"
    }
    assert other.wait().succeeded == 300
    assert restarts(rig) <= 8


def test_leases_that_a_living_replica_loses_make_no_suspects(rig, client, raw, tmp_path):
    batch = client.submit([row(f"hold {tmp_path}/go")])
    engine, work = rig.engines[rig.add_replica()], f"batchmill:work:{batch.id}:0"

    def lose(token):
        raw.zadd("batchmill:leases", {f"{batch.id}:0": 0}, xx=True)
        rig.thread.run(leases.sweep(rig.connection))
        return raw.hget(work, "token") != token

    for run in range(1, 7):
        until(lambda run=run: engine.sequences >= run and raw.hget(work, "losses") in (None, "0"))
        until(partial(lose, raw.hget(work, "token")))
    (tmp_path / "go").touch()
    assert [result.error for result in batch.results()] == [None]
