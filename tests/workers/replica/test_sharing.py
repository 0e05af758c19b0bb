"""Identical rows are computed once, where their answer cannot differ."""

import json
from pathlib import Path

import pytest

from batchmill import Usage
from batchmill.protocol import Completion
from batchmill.store import leases
from batchmill_workers.replica import committer, sharing
from tests.support.models import CALL, TIDES
from tests.support.queue import json_lines, row, until


def total(results):
    return sum((result.usage for result in results), Usage())


def repeats(texts, times, **fields):
    rows = (row(f"text {n % texts}", metadata=n, **fields) for n in range(texts * times))
    return list(rows)


@pytest.fixture
def engine(rig):
    return rig.engines[rig.add_replica()]


@pytest.mark.parametrize(("texts", "times"), [(50, 4), (2, 500)])
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"seed": 0, "temperature": 1}])
def test_each_gets_its_own_result_and_one_is_computed(client, engine, fields, texts, times):
    batch = client.submit(repeats(texts, times, **fields))
    results = list(batch.results())
    assert [(r.metadata, r.content) for r in results] == [
        (n, f"text {n % texts}") for n in range(texts * times)
    ]
    assert engine.sequences == sum(not r.shared for r in results) == texts
    assert len({r.body["id"] for r in results}) == len(results)
    status, (entry,) = batch.status(), client.usage(by=[])
    assert (status.shared, status.usage) == (len(results) - texts, total(results))
    assert status.shared_usage == entry.shared_usage == total(r for r in results if r.shared)


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.01}, {"seed": -1}])
def test_sampled_rows_are_never_merged(client, engine, fields):
    assert client.submit(repeats(2, 20, **fields)).wait().shared == 0
    assert engine.sequences == 40


def test_nothing_is_shared_between_batches_or_without_dedupe(client, engine):
    for dedupe in (True, True, False):
        client.submit(repeats(1, 10, temperature=0), dedupe=dedupe).wait()
    assert engine.sequences == 12


def test_a_models_default_temperature_counts_unless_the_row_has_its_own(rig, client, engine):
    (worker,) = rig.workers.values()
    worker._responder.defaults["temperature"] = 0
    assert client.submit(repeats(1, 10)).wait().shared == 9
    assert client.submit(repeats(1, 10, temperature=1)).wait().shared == 0


async def test_the_configs_defaults_come_before_the_models_own(parrot):
    assert (await parrot()).responder.defaults["temperature"] == 0.25
    assert (await parrot(defaults={"temperature": 1})).responder.defaults["temperature"] == 1


async def test_a_copy_has_ids_of_its_own_and_is_otherwise_the_same(parrot):
    text = '{"id":"call_abc123"}'
    answer = await (await parrot()).ask(text + CALL + CALL, tools=[TIDES])
    body = {key: answer[key] for key in ("id", "choices", "usage")}
    encoded = json.dumps(body, separators=(",", ":")).encode()
    copy = json.loads(sharing.copy_of(Completion(encoded, Usage(), (), (), "")).body)
    ids = [
        holder.pop("id")
        for each in (body, copy)
        for holder in (each, *each["choices"][0]["message"]["tool_calls"])
    ]
    assert [(id[:5], len(id)) for id in ids] == [("chatc", 33), ("call_", 29), ("call_", 29)] * 2
    assert len(set(ids)) == 6
    assert copy == body and copy["choices"][0]["message"]["content"] == text


def test_a_parcel_that_takes_several_leases_has_one_computed_row(rig, client, engine):
    batch = client.submit(repeats(1, 64, temperature=0, max_tokens=1))
    batch.wait()
    (worker,) = rig.workers.values()
    worker._responder.defaults["temperature"] = 0
    batch.retry(flags=["truncated"], overrides={"n": 4, "temperature": None})
    assert batch.wait().shared == 63
    assert len({result.body["id"] for result in batch.results()}) == 64


@pytest.mark.parametrize(("limit", "value"), [("GROUP_ROWS", 16), ("GROUP_BYTES", 8000)])
def test_copies_are_made_only_as_fast_as_they_are_stored(
    rig, client, engine, tmp_path, monkeypatch, limit, value
):
    (worker,) = rig.workers.values()
    commit, unwritten = leases.commit, []

    async def noting(*arguments):
        unwritten.append(len(worker._committer._unwritten))
        return await commit(*arguments)

    monkeypatch.setattr(leases, "commit", noting)
    monkeypatch.setattr(committer, limit, value)
    batch = client.submit([row(f"hold {tmp_path}/go", temperature=0)] * 640)
    until(lambda: len(worker._leased) == 10 and engine.running)
    (tmp_path / "go").touch()
    assert batch.wait().shared == 639
    assert max(unwritten) < 100


@pytest.mark.parametrize(("changes", "shared"), [({"max_tokens": 9}, 9), ({"temperature": 1}, 0)])
def test_a_retry_shares_by_its_own_settings(client, engine, changes, shared):
    batch = client.submit(repeats(1, 10, temperature=0, max_tokens=1))
    before = batch.wait().shared_usage
    batch.retry(flags=["truncated"], overrides=changes)
    status = batch.wait()
    assert (status.shared, engine.sequences) == (shared, 11 - shared)
    assert status.shared_usage == total(r for r in batch.results() if r.shared)
    assert client.usage(by=[])[0].shared_usage == before + status.shared_usage


def test_an_error_names_each_rows_own_line(client, engine):
    results = client.submit([row("long " * 3000, temperature=0)] * 3).results()
    assert [(r.error.message[:7], r.shared) for r in results] == [
        (f"line {n}:", False) for n in (1, 2, 3)
    ]


def test_rows_that_kill_the_engine_are_found_together(rig, client):
    rig.add_replica(replaced=True)
    results = client.submit([row("die", temperature=0)] * 20).results()
    assert [result.error.code for result in results] == ["engine_killer"] * 20
    assert len(rig.engines) == 3


def test_shared_rows_leave_the_seats_to_those_that_run(rig, client, tmp_path):
    engine = rig.engines[rig.add_replica(max_num_seqs=128)]
    batch = client.submit([row(f"hold {tmp_path}/go", seed=n % 200) for n in range(3200)])
    until(lambda: engine.running == 128)
    (tmp_path / "go").touch()
    assert batch.wait().shared == 3000


def test_the_commands_show_what_was_shared(client, engine, cli, url):
    batch = client.submit(repeats(1, 3, temperature=0))
    saved = batch.wait().shared_usage
    cli("results", batch.id, "-o", "out.jsonl", "--redis", url)
    lines = json_lines(Path("out.jsonl").read_text())
    assert [line["batchmill"].get("shared") for line in lines] == [None, True, True]
    assert (
        f"2 rows, which saved {saved.prompt_tokens}"
        in cli("status", batch.id, "--redis", url).stdout
    )
    header, line = cli("usage", "--redis", url).stdout.splitlines()
    assert header.endswith("saved completion  GPU-seconds")
    assert line.split()[-2] == str(saved.completion_tokens)


def test_labels_are_shared_with_no_temperature_given(served):
    assert served.submit(repeats(1, 10), choices=["a", "b"]).wait().shared == 9
    assert served.submit(repeats(1, 10), schema={"type": "string"}).wait().shared == 0
    assert served.submit(repeats(1, 10, temperature=1), choices=["a", "b"]).wait().shared == 0
