from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import batchmill
from batchmill.store import leases
from batchmill_workers.replica import worker
from tests.support.queue import add_text, numbered, row, saying, until


def test_deltas_come_while_it_is_written_and_add_up_to_the_result(served, tmp_path, raw):
    deltas = served.stream(saying(path := tmp_path / "answer", "The mill"))
    assert next(deltas).content == "The mill"
    add_text(path, " turns\u2028on.")
    *rest, last = deltas
    assert "The mill" + "".join(delta.content for delta in rest) == last.result.content
    assert last.result.content == "The mill turns\u2028on."
    until(lambda: raw.keys("batchmill:batch:*") == [])
    (entry,) = served.usage()
    assert (entry.succeeded, entry.usage) == (1, last.result.usage)


def test_a_stream_has_the_result_that_a_batch_has(served):
    request = row("one two \x1b[31mthree STOP four", stop="STOP", n=2)
    *deltas, last = served.stream(request)
    batch_result = served.generate(request)
    assert (last.result.choices, last.result.usage) == (batch_result.choices, batch_result.usage)
    for choice in last.result.choices:
        assert "".join(d.content for d in deltas if d.index == choice.index) == "one two three "


@pytest.mark.parametrize("request_", [row("x", top_p=7), row("x", model="no"), row("x", user={1})])
def test_a_bad_request_raises_with_its_error(served, request_):
    with pytest.raises(batchmill.RowFailed):
        list(served.stream(request_))


def test_a_caller_that_leaves_frees_its_seat_and_pays_for_what_it_had(rig, client, tmp_path):
    engine = rig.engines[rig.add_replica()]
    for delta in client.stream(saying(tmp_path / "answer", "never ending")):
        assert (delta.content, engine.running) == ("never ending", 1)
        break
    until(lambda: engine.running == 0)
    (entry,) = until(client.usage)
    assert (entry.succeeded, entry.usage.completion_tokens) == (0, 2)


def test_a_replica_that_is_lost_part_way_gives_an_error_and_no_text_twice(rig, client, tmp_path):
    first = rig.add_replica()
    deltas = client.stream(saying(path := tmp_path / "answer", "The mill"))
    assert next(deltas).content == "The mill"
    rig.stop_replica(first)
    add_text(path, " turns.")
    rig.add_replica()
    with pytest.raises(batchmill.ServiceError, match="replica was lost"):
        next(deltas)


def test_a_replica_that_is_lost_before_any_text_goes_unnoticed(rig, client, tmp_path):
    rig.add_replica(replaced=True)
    request = row(f"die-once {tmp_path}/died")
    assert list(client.stream(request))[-1].result.attempts == 2


def test_it_goes_ahead_of_a_batch_on_a_replica_that_has_no_room(rig, client, tmp_path):
    client.submit(numbered(1000), priority=1_000_000)
    rig.claim("full", 64)
    pieces = client._thread.iterate(client._transport.answer(row("now"), "ada", streamed=True))
    assert "replica" in next(pieces).waiting
    (parcel,) = rig.thread.run(leases.claim(rig.connection, ["m"], "full", 64)).parcels
    assert parcel.direct


def test_a_replica_that_is_told_to_stop_lets_a_stream_end(rig, client, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 60)
    replica = rig.add_replica()
    deltas = client.stream(saying(path := tmp_path / "answer", "The mill"))
    next(deltas)
    with ThreadPoolExecutor() as threads:
        threads.submit(rig.stop_replica, replica)
        until(lambda: not rig.workers[replica].working)
        add_text(path, " turns.")
        assert list(deltas)[-1].result.content == "The mill turns."


def test_a_stream_ends_when_its_lease_runs_out_though_no_router_is_left(rig, client, raw, tmp_path):
    running = rig.workers[rig.add_replica()]
    deltas = client.stream(saying(tmp_path / "answer", "The mill"))
    next(deltas)
    with (
        mock.patch.object(leases, "sweep", mock.AsyncMock(return_value=0)),
        mock.patch.object(leases, "renew", mock.AsyncMock(return_value=[])),
    ):
        until(lambda: leases.renew.called and leases.sweep.called)
        raw.zadd("batchmill:leases", dict.fromkeys(raw.zrange("batchmill:leases", 0, -1), 0))
        with pytest.raises(batchmill.ServiceError, match="replica was lost"):
            next(deltas)
    assert running.working
