"""A cache of answers, as a program sees it."""

import json

import pyarrow
import pytest

import batchmill
from batchmill import Usage
from batchmill.cli.run_job import Job
from batchmill.cli.runners import on_service
from batchmill.config import ModelConfig, OwnerConfig
from batchmill.store import holdings
from batchmill.submit import packing
from tests.support.pool import use_children
from tests.support.queue import MODEL, json_lines, limit, numbered, row, until, write_rows


def answered(client, rows, **options):
    return list(client.submit(rows, **{"cache": "c", "model": "m"} | options).results())


def ids(results):
    return [result.body["id"] for result in results]


def computed(rig):
    return sum(engine.sequences for engine in rig.engines.values())


def test_only_new_rows_run_and_known_ones_keep_their_own_ids_and_metadata(served, rig):
    first = answered(served, numbered(100))
    rows = [row(f"row {n}", custom_id=f"new{n}", metadata={"n": n}) for n in range(104, -1, -1)]
    batch = served.submit(rows, cache="c")
    second, status = list(batch.results()), batch.wait()
    assert computed(rig) == 105
    assert [r.reused for r in second] == [False] * 5 + [True] * 100
    assert [r.body for r in second[:4:-1]] == [r.body for r in first]
    assert [(r.custom_id, r.metadata) for r in second] == [
        (f"new{n}", {"n": n}) for n in range(104, -1, -1)
    ]
    assert (status.cache, status.reused, status.succeeded, status.cache_note) == (
        "c",
        100,
        105,
        None,
    )
    assert status.usage == sum((r.usage for r in second), Usage())
    assert status.shared_usage == sum((r.usage for r in first), Usage())
    (entry,) = served.usage()
    assert (entry.model, entry.succeeded, entry.shared_usage) == ("m", 205, status.shared_usage)
    assert batch.verify().findings == [] and batch.summary()["state:succeeded"] == 105


def test_known_rows_need_no_replica_and_outlive_their_batch(client, rig):
    replica = rig.add_replica()
    batch = client.submit(numbered(70), cache="c")
    first = list(batch.results())
    batch.delete()
    rig.stop_replica(replica)
    again = client.submit(numbered(70), cache="c", model="alias")
    assert again.status().state == "completed"
    assert [r.body for r in again.results()] == [r.body | {"model": "alias"} for r in first]


def test_known_rows_that_are_packed_in_other_processes_get_their_own_answers(
    operator, rig, monkeypatch
):
    rig.add_replica()
    rows = numbered(600)
    first = [r for at in (0, 200, 400) for r in answered(operator, rows[at : at + 200])]
    monkeypatch.setattr(packing, "PARCEL_BYTES", 300)
    monkeypatch.setattr(packing, "KNOWN_BYTES", 3000)
    answers = use_children(monkeypatch)
    batch = operator.submit([row("new"), *rows[::-1]], cache="c", model="m")
    assert len(answers) > 6
    assert [r.body for r in batch.results()][:0:-1] == [r.body for r in first]
    assert (computed(rig), batch.status().reused, batch.verify().findings) == (601, 600, [])


def test_map_gives_the_same_table_again(served, rig):
    table = pyarrow.table({"text": ["a", "b", "a", "a"]})
    options = {"prompt": "{{ text }}", "overrides": {"temperature": 0}, "cache": "c"}
    assert served.map(table, **options) == served.map(table, **options)
    assert computed(rig) == 2


def test_a_further_copy_of_a_row_is_known_only_if_its_answer_cannot_differ(served, rig):
    answered(served, [row("sampled"), row("greedy", temperature=0), row("seeded", seed=1)])
    again = answered(
        served, [row("sampled"), row("greedy", temperature=0), row("seeded", seed=1)] * 2
    )
    assert [r.reused for r in again] == [True, True, True, False, True, True]
    assert len(set(ids(again))) == 6 and [r.shared for r in again[3:]] == [False, True, True]


def test_without_dedupe_each_equal_row_keeps_an_answer_of_its_own(served, rig):
    rows = [row("greedy", temperature=0)] * 3
    first = answered(served, rows[:2], dedupe=False)
    assert ids(answered(served, rows, dedupe=False))[:2] == ids(first)
    assert computed(rig) == 3
    answered(served, rows[:1], cache="deduped")
    assert not any(r.shared for r in answered(served, rows, cache="deduped", dedupe=False))


def test_a_failure_is_not_kept_and_a_cancelled_batch_leaves_what_it_had(served, tmp_path):
    rows = [row("raise"), row("quick"), row(f"hold {tmp_path}/go")]
    batch = served.submit(rows, cache="c")
    until(lambda: batch.status().pending == 1)
    batch.cancel()
    (tmp_path / "go").touch()
    assert [r.reused for r in answered(served, rows)] == [False, True, False]


def test_a_retry_replaces_an_answer_only_if_it_asked_the_same(served):
    rows = [row("one two three", max_tokens=2), row("whole")]
    batch = served.submit(rows, cache="c")
    first = list(batch.results())
    batch.retry(flags=["truncated"])
    resampled = list(batch.results())
    assert ids(answered(served, rows)) == ids(resampled) != ids(first)
    batch.retry(flags=["truncated"], overrides={"max_tokens": 9})
    assert next(batch.results()).content == "one two three"
    assert ids(answered(served, rows)) == ids(resampled)


@pytest.mark.parametrize("changes", [{"max_tokens": 9}, {"logit_bias": {"99999999": 1}}])
def test_a_retry_straight_after_the_end_costs_no_first_answer(served, changes):
    rows = [row(f"one two three {n}", max_tokens=2) for n in range(5)]
    first = list((batch := served.submit(rows, cache="c")).results())
    batch.retry(flags=["truncated"], overrides=changes)
    batch.wait()
    assert ids(answered(served, rows)) == ids(first)


def test_equal_rows_under_two_names_of_a_model_are_two_samples(served):
    rows = [row("sampled", model="m"), row("sampled", model="alias")]
    first = answered(served, rows, model=None)
    assert ids(answered(served, rows, model=None)) == ids(first)


def test_a_known_row_can_be_retried(served):
    rows = [row("one two three", max_tokens=2), row("whole")]
    answered(served, rows)
    batch = served.submit(rows, cache="c")
    batch.retry(flags=["truncated"], overrides={"max_tokens": 9})
    assert [(r.content, r.reused) for r in batch.results()] == [
        ("one two three", False),
        ("whole", True),
    ]
    assert batch.status().reused == 1 and batch.verify().findings == []


@pytest.mark.parametrize(
    ("rows", "options", "note"),
    [
        (numbered(4), {"overrides": {"top_p": 0.5}}, "were made with: `top_p`"),
        (numbered(4), {"schema": {"type": "string"}}, "were made with: the schema"),
        ([{"n": 1}], {"prompt": "row {{ n }}", "system": "Hi"}, "with: the system message"),
        ([row("other")], {}, "prompts are new or changed"),
    ],
)
def test_status_says_why_few_rows_were_known(served, cli, rows, options, note):
    assert served.submit(numbered(4), cache="c").wait().cache_note is None
    batch = served.submit(rows, cache="c", **options)
    assert batch.status().cache_note.endswith(note)
    assert f"cache    0 of {len(rows)} rows were known; " in cli("status", batch.id).stdout


def test_with_no_service_a_cache_that_has_answers_is_not_passed_over(client, rig):
    rig.add_replica()
    answered(client, numbered(2))
    rig.close()
    with pytest.raises(batchmill.ServiceError, match="no service that has it is running"):
        client.submit(numbered(2), model="m", cache="c")
    assert client.submit(numbered(2), model="m", cache="new").status().pending == 2


def test_a_router_that_cannot_read_the_models_files_says_so(client, rig):
    replica = rig.add_replica()
    answered(client, numbered(2))
    rig.stop_replica(replica)
    rig.models["m"] = ModelConfig("/no/such/folder")
    with pytest.raises(batchmill.ServiceError, match=r"cannot read its files.*does not exist"):
        client.submit(numbered(2), model="m", cache="c")


def test_caches_are_listed_and_deleted(served, cli):
    name = "a/../b?c=<d> é"
    for cache, owner in [(name, "default"), ("c", "bob")]:
        batch = served.submit(numbered(3), cache=cache, owner=owner)
        batch.wait()
    until(lambda: [c.answers for c in served.caches()] == [3, 3])
    assert [(c.name, c.owner, c.bytes > 0) for c in served.caches(owner="bob")] == [
        ("c", "bob", True)
    ]
    assert [c["name"] for c in json_lines(cli("caches", "--json").stdout)] == ["c", name]
    assert name in cli("caches").stdout
    with pytest.raises(batchmill.CacheNotFound, match="'default' has no cache 'c'"):
        served.delete_cache("c")
    assert cli("delete-cache", name).exit_code == 0
    served.delete_cache("c", owner="bob")
    assert served.caches() == [] and len(list(batch.results())) == 3
    assert not any(r.reused for r in answered(served, numbered(3), cache=name))


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 1025, 3, True])
def test_a_bad_name_is_refused(client, name):
    with pytest.raises(batchmill.InvalidInput, match="the cache must be a name"):
        client.submit(numbered(1), model="m", cache=name)


def test_known_rows_are_not_pending_rows(served, url):
    answered(served, numbered(10))
    limit(url, default=OwnerConfig(max_pending_rows=2, admin=True))
    assert len(answered(served, numbered(12))) == 12
    with pytest.raises(batchmill.QuotaExceeded, match="3 rows to run"):
        answered(served, numbered(15))


def test_run_does_its_job_on_a_service(served, rig, cli, tmp_path, request):
    is_http = "base_url" in request.fixturenames
    address = request.getfixturevalue("base_url" if is_http else "url")

    def run(rows, *more, output="out.jsonl"):
        write_rows(tmp_path / "in.jsonl", rows)
        done = cli("run", "in.jsonl", "-o", output, "--url", address, "--json", *more)
        assert done.exit_code == 0, done.output
        lines = json_lines((tmp_path / output).read_text())
        texts = [line["response"]["body"]["choices"][0]["message"]["content"] for line in lines]
        return json.loads(done.stdout)["reused"], texts

    rows = [row("a"), row("b c d", max_tokens=1)]
    assert run(rows) == (0, ["a", "b"])
    assert run(rows, "--retry", "truncated", "--set", "max_tokens=9") == (0, ["a", "b c d"])
    assert run([row("new"), *rows]) == (2, ["new", "a", "b c d"])
    assert len(list(served.batches())) == 1 and not list(tmp_path.glob("*.batchmill"))
    (cache,) = served.caches()
    assert cache.name == str(tmp_path / "out.jsonl")
    assert run(rows, output="other.jsonl")[0] == 0
    assert run(rows, "--cache", cache.name, output="third.jsonl") == (2, ["a", "b"])


@pytest.mark.parametrize(
    ("output", "cache", "state"),
    [("out.csv", None, "cancelled"), ("out.csv", "other", "queued"), (None, None, "queued")],
)
def test_a_run_takes_over_only_from_its_own_last_one(client, rig, url, output, cache, state):
    job = Job(["-"], output, "m", {})
    with on_service(job, url, None) as first:
        batch = first.submit([row("a")])
        with on_service(job, url, cache):
            assert batch.status().state == state


def test_a_second_run_needs_no_more_room_than_the_first(served, rig, url, cli, tmp_path):
    command = (
        "run",
        write_rows(tmp_path / "in.jsonl", numbered(200)),
        "-o",
        "o.jsonl",
        "--url",
        url,
    )
    cli(*command)
    until(lambda: served.caches()[0].answers == 200)
    used = rig.thread.run(holdings.read(rig.connection, ["default"]))["default"].stored_bytes
    limit(url, default=OwnerConfig(max_stored_bytes=int(used * 1.1), admin=True))
    assert cli(*command).exit_code == 0


@pytest.mark.slow
def test_check_counts_the_rows_that_a_services_cache_knows(client, rig, cli, tmp_path):
    rig.add_replica()
    answered(client, numbered(4))
    write_rows(tmp_path / "in.jsonl", numbered(5))
    (tmp_path / "c.yaml").write_text(f"models: {{m: {{source: {MODEL}}}}}")
    report = json.loads(
        cli("check", "in.jsonl", "--config", "c.yaml", "--cache", "c", "--json").stdout
    )
    assert (report["rows"], report["known_rows"], report["cache_note"]) == (5, 4, None)
    assert len(list(client.batches())) == 1
