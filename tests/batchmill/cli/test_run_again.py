"""What `run` reuses. Redis is real; the simulated engine stands in to keep these quick."""

import fcntl
import json
import shutil
from contextlib import ExitStack
from functools import partial

import pytest
from typer.testing import CliRunner

from batchmill import Client, InvalidInput, ServiceError
from batchmill.cli import app, runners
from batchmill.config import ServiceConfig
from batchmill.store import leases
from batchmill_router.local import local_service, service
from batchmill_router.local.state_dir import locked
from batchmill_workers.profile.source import locate
from tests.support.queue import (
    MODEL,
    RigService,
    as_computed,
    json_lines,
    numbered,
    reused,
    row,
    write_rows,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs rows and returns the results."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *options, model=MODEL):
        write_rows(tmp_path / "in.jsonl", rows)
        arguments = ["run", "in.jsonl", "-o", "out.jsonl", "--model", model, *options]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code in (0, 3), done.output
        return json_lines((tmp_path / "out.jsonl").read_text())

    run.starts = []
    monkeypatch.setattr(service, "LocalRay", partial(RigService, run.starts))
    return run


def test_a_finished_run_is_written_again_without_starting_a_model(run):
    rows = [*numbered(100), row("same"), row("same"), "{broken"]
    first, second = run(rows), run(rows)
    assert as_computed(second[:-1]) == first[:-1] and reused(second) == [True] * 102 + [False]
    assert len(run.starts) == 1


def test_only_changed_and_new_rows_run(run):
    run([row("a"), row("b", custom_id="b"), "{broken", row("long " * 3000)])
    second = run([row("new"), row("a"), row("B", custom_id="b"), row("a"), row("long " * 3000)])
    assert reused(second) == [False, True, False, False, False]
    assert (second[1]["custom_id"], second[1]["batchmill"]["line"]) == ("line-2", 2)
    assert second[4]["response"]["body"]["error"]["message"].startswith("line 5: ")


def test_a_run_on_part_of_the_input_does_not_forfeit_the_rest(run):
    whole = run(numbered(5))
    run(numbered(2))
    assert as_computed(run(numbered(5))) == whole


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--set", "temperature=0.5"], False),
        (["--engine-args", '{"dtype": "float32"}'], False),
        (["--engine-args", '{"max_num_seqs": 3, "kv_cache_memory_bytes": 1000000}'], True),
        (["--engine-args", '{"watermark": 0, "hf_token": "another"}'], True),
    ],
)
def test_sampling_and_numerics_change_results_but_capacity_does_not(run, options, kept):
    run(numbered(2))
    assert reused(run(numbered(2), *options)) == [kept, kept]


def test_a_longer_context_reruns_only_the_rows_that_the_shorter_one_spoilt(run):
    rows = [row("short"), row("cut " * 40), row("refused " * 200)]
    first = run(rows, "--engine-args", json.dumps({"max_model_len": 100}))
    assert [line["response"]["status_code"] for line in first] == [200, 200, 400]
    assert reused(run(rows, "--engine-args", json.dumps({"max_model_len": 100}))) == [
        True,
        True,
        False,
    ]
    assert reused(run(rows)) == [True, False, False]


def test_new_weights_in_the_same_folder_are_another_model(run, tmp_path):
    shutil.copytree(locate(MODEL), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "m/model.safetensors").write_text("epoch 1")
    run(numbered(1), model="./m")
    shutil.copytree(tmp_path / "m", tmp_path / "moved")
    (moved,) = run(numbered(1), model="./moved")
    assert reused([moved]) == [True] and moved["response"]["body"]["model"] == "./moved"
    (tmp_path / "m/model.safetensors").write_text("epoch 22")
    assert reused(run(numbered(1), model="./m")) == [False]


def test_the_same_run_twice_at_once_is_refused(run, tmp_path):
    run(numbered(1))
    (note,) = tmp_path.glob("*.batchmill/outputs/*.json")
    with note.open("a") as held, pytest.raises(ServiceError, match="another Batchmill process"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run(numbered(1))


def test_runs_that_overlap_share_their_answers(run, tmp_path):
    state = ("--state-dir", "state")
    first = run(numbered(3), *state)
    with local_service(
        ServiceConfig({}, storage=str(run.starts[0] / "storage")),
        run.starts[0],
        storage_id="state folder",
    ):
        second = run(numbered(5), *state)
    assert reused(second) == [True] * 3 + [False] * 2 and as_computed(second[:3]) == first
    with local_service(
        ServiceConfig({}, storage=str(run.starts[1] / "storage")),
        run.starts[1],
        storage_id="state folder",
    ):
        assert as_computed(run(numbered(5), *state)) == as_computed(second)
    assert as_computed(run(numbered(5), *state)) == as_computed(second)
    assert [folder.name for folder in run.starts] == ["queue-1", "queue-2"]


def test_the_input_may_have_any_path_and_any_ids(run, cli, tmp_path):
    first = run(numbered(3))
    write_rows(tmp_path / "other.jsonl", [row(f"row {n}", metadata={"n": n}) for n in (2, 0, 1)])
    assert cli("run", "other.jsonl", "-o", "out.jsonl", "--model", MODEL).exit_code == 0
    second = json_lines((tmp_path / "out.jsonl").read_text())
    assert [line["response"] for line in second] == [first[n]["response"] for n in (2, 0, 1)]
    assert [line["batchmill"]["metadata"] for line in second] == [{"n": n} for n in (2, 0, 1)]
    assert len(run.starts) == 1


def test_check_says_how_many_rows_a_run_knows_and_what_has_changed(run, cli, tmp_path):
    def check(*options):
        done = cli("check", "in.jsonl", "--model", MODEL, "-o", "out.jsonl", *options)
        return next(line for line in done.stdout.splitlines() if line.startswith("cache"))

    write_rows(tmp_path / "in.jsonl", numbered(5))
    assert check() == "cache    0 of them are known"
    assert not list(tmp_path.glob("*.batchmill"))
    run(numbered(4))
    write_rows(tmp_path / "in.jsonl", numbered(5))
    assert check() == "cache    4 of them are known"
    changed = check("--set", "top_p=0.5", "--engine-args", '{"dtype": "float32"}')
    assert "0 of them" in changed and changed.endswith("the engine's arguments, `top_p`")
    assert len(run(numbered(4), "--retry", "failed")) == 4


def test_retry_changes_only_flagged_rows_and_a_later_resume_keeps_them(run):
    rows = [row("one"), row("one two three four")]
    first = run(rows, "--set", "max_tokens=3")
    second = run(rows, "--retry", "truncated", "--set", "max_tokens=9")
    assert (second[0], second[1]["id"] == first[1]["id"]) == (first[0], False)
    assert [line["batchmill"]["flags"] for line in first + second] == [[], ["truncated"], [], []]
    assert as_computed(run(rows, "--set", "max_tokens=3")) == second


def test_a_run_resumes_after_its_folder_has_moved(run, tmp_path):
    first = run(numbered(100), "--state-dir", "here")
    (tmp_path / "here").rename(tmp_path / "there")
    assert as_computed(run(numbered(100), "--state-dir", "there")) == first


def test_a_refusal_is_not_kept_and_says_how_to_lift_the_cap_on_the_context(run):
    rows = [row("short"), row("long " * 3000)]
    first = run(rows)
    message = first[1]["response"]["body"]["error"]["message"]
    assert "`max_model_len`" in message and "raise that engine argument" in message
    assert reused(run(rows)) == [True, False] and len(run.starts) == 2


def test_mending_a_row_does_not_keep_another_copy_of_the_run(run, tmp_path):
    for text in "abc":
        run([*numbered(50), row(text)])
    assert len(list(tmp_path.glob("*.batchmill/*/storage/batch_*"))) == 1


def test_retry_finds_the_last_run_of_its_output_and_model(run, tmp_path):
    (tmp_path / "c.yaml").write_text(f"models: {{a: {{source: {MODEL}, aliases: [b]}}}}")
    first = run(numbered(1), "--config", "c.yaml", model="a")
    assert run(numbered(1), "--config", "c.yaml", "--retry", "failed", model="a") == first
    with pytest.raises(InvalidInput, match="no run of this input and model to retry"):
        run(numbered(1), "--config", "c.yaml", "--retry", "failed", model="b")


def test_a_run_that_pauses_writes_what_it_has_and_says_how_to_go_on(run, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RESTARTS", 0)
    with pytest.raises(ServiceError, match=r"service\.log.*the same command resumes"):
        run([row("die")])
    (line,) = json_lines((tmp_path / "out.jsonl").read_text())
    assert line["error"]["code"] == "batch_cancelled"


@pytest.mark.parametrize("kind", ["0", "index"])
def test_a_damaged_cache_costs_only_the_rows_that_it_touches(run, tmp_path, kind):
    for count in (30, 50, 50):
        run(numbered(count))
    # A router that was stopped while it wrote an object leaves an unused copy beside it.
    for struck in tmp_path.glob(f"*.batchmill/*/storage/segment_*/{kind}-*"):
        struck.write_bytes(struck.read_bytes()[:-1])
    second = run(numbered(50))
    assert reused(second) == [False] * 30 + [kind == "0"] * 20
    assert [line["response"]["status_code"] for line in second] == [200] * 50
    assert all(reused(run(numbered(50))))


def test_repeats_resume_whatever_the_order_of_their_keys_and_without_dedupe(run):
    rows = [row("a", seed=1), {"seed": 1} | row("a")]
    assert [reused(run(rows, *more)) for more in ([], [], ["--no-dedupe"])] == [
        [False] * 2,
        [True] * 2,
        [True] * 2,
    ]
    assert len(run.starts) == 1


def test_a_batch_from_the_runs_console_is_left_alone(run):
    run(numbered(1))
    config = ServiceConfig({}, storage=str(run.starts[0] / "storage"))
    opened = partial(local_service, config, run.starts[0], storage_id="state folder")
    with opened() as (url, _), Client(url) as client:
        other = client.submit(numbered(1), model="another").id
    run(numbered(1))
    with opened() as (url, _), Client(url) as client:
        assert client.batch(other).status().state == "queued"


def test_a_run_that_queued_nothing_is_not_the_last_run(run, cli, tmp_path):
    first = run([row("from a")])
    write_rows(tmp_path / "b.jsonl", [row("from b"), "{broken"])
    other = partial(cli, "run", "b.jsonl", "-o", "out.jsonl", "--model", MODEL)
    with pytest.raises(InvalidInput, match="nothing was queued"):
        other("--strict")
    with pytest.raises(InvalidInput, match="no run of this input and model"):
        other("--retry", "failed")
    assert run([row("from a")], "--retry", "failed") == first


def test_a_retry_stays_with_its_input_or_its_output_and_no_other_job_gets_it(run, cli, tmp_path):
    def answer(source, output):
        cli("run", source, "-o", output, "--model", MODEL, "--state-dir", "out.jsonl.batchmill")
        (line,) = json_lines((tmp_path / output).read_text())
        assert reused([line]) == [True]
        return line["response"]["body"]["choices"][0]["message"]["content"]

    run(rows := [row("a b c", max_tokens=1)])
    run(rows, "--retry", "truncated", "--set", 'logit_bias={"99999999": 1}')  # which is refused
    assert answer("in.jsonl", "out.jsonl") == "a"
    run(rows, "--retry", "truncated", "--set", "max_tokens=9")
    write_rows(tmp_path / "other.jsonl", rows)
    assert answer("in.jsonl", "converted.jsonl") == answer("other.jsonl", "out.jsonl") == "a b c"
    assert answer("other.jsonl", "unrelated.jsonl") == "a"


def test_a_retry_waits_for_the_run_that_is_using_its_queue(run, monkeypatch):
    first = run(numbered(1))
    with ExitStack() as other_run:
        other_run.enter_context(locked(run.starts[0]))
        monkeypatch.setattr(runners, "tell_of_wait", other_run.close)
        assert run(numbered(1), "--retry", "failed") == first
