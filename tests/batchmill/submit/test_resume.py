"""What `run` reuses. Redis is real; the simulated engine stands in to keep these quick."""

import json
import shutil
from contextlib import closing
from functools import partial

import pytest
from typer.testing import CliRunner

from batchmill import ServiceError
from batchmill.cli import app
from batchmill.store import leases
from batchmill.store.packed import unpack
from batchmill.submit import EarlierResults
from batchmill_router.local import service
from batchmill_router.local.state_dir import locked
from batchmill_workers.profile.source import locate
from tests.support.queue import MODEL, RigService, json_lines, numbered, reused, row, write_rows
from tests.support.store import queued, status

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs rows and returns the results. A result's `id` tells whether it was reused."""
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
    rows = [*numbered(100), row("same"), row("same"), row("long " * 3000)]
    assert run(rows) == run(rows)
    assert len(run.starts) == 1


def test_only_changed_and_new_rows_run(run):
    first = run([row("a"), row("b", custom_id="b"), "{broken", row("long " * 3000)])
    second = run([row("new"), row("a"), row("B", custom_id="b"), row("a"), row("long " * 3000)])
    assert reused(first, second) == [False, True, False, False, True]
    assert (second[1]["custom_id"], second[1]["batchmill"]["line"]) == ("line-2", 2)
    assert second[4]["response"]["body"]["error"]["message"].startswith("line 5: ")


def test_a_run_on_part_of_the_input_does_not_forfeit_the_rest(run):
    whole = run(numbered(5))
    run(numbered(2))
    assert run(numbered(5)) == whole


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--set", "temperature=0.5"], False),
        (["--engine-args", '{"dtype": "float32"}'], False),
        (["--engine-args", '{"max_num_seqs": 3, "kv_cache_memory_bytes": 1000000}'], True),
    ],
)
def test_sampling_and_numerics_change_results_but_capacity_does_not(run, options, kept):
    assert reused(run(numbered(2)), run(numbered(2), *options)) == [kept, kept]


def test_a_longer_context_reruns_only_the_rows_that_the_shorter_one_spoilt(run):
    rows = [row("short"), row("cut " * 40), row("refused " * 200)]
    first = run(rows, "--engine-args", json.dumps({"max_model_len": 100}))
    assert [line["response"]["status_code"] for line in first] == [200, 200, 400]
    assert reused(first, run(rows)) == [True, False, False]


def test_new_weights_in_the_same_folder_are_another_model(run, tmp_path):
    shutil.copytree(locate(MODEL), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "m/model.safetensors").write_text("epoch 1")
    first = run(numbered(1), model="./m")
    (tmp_path / "m/model.safetensors").write_text("epoch 22")
    assert reused(first, run(numbered(1), model="./m")) == [False]


def test_the_same_run_twice_at_once_is_refused(run):
    run(numbered(1))
    with locked(run.starts[0]), pytest.raises(ServiceError, match="another Batchmill process"):
        run(numbered(1))


def test_retry_changes_only_flagged_rows_and_a_later_resume_keeps_them(run):
    rows = [row("one"), row("one two three four")]
    first = run(rows, "--set", "max_tokens=3")
    second = run(rows, "--retry", "truncated", "--set", "max_tokens=9")
    assert reused(first, second) == [True, False]
    assert [line["batchmill"]["flags"] for line in first + second] == [[], ["truncated"], [], []]
    assert run(rows, "--set", "max_tokens=3") == second


def test_a_run_resumes_after_its_folder_has_moved(run, tmp_path):
    first = run(numbered(100), "--state-dir", "here")
    (tmp_path / "here").rename(tmp_path / "there")
    assert run(numbered(100), "--state-dir", "there") == first


def test_more_memory_reruns_what_the_context_refused(run):
    rows = [row("short"), row("long " * 3000)]
    bigger = ["--engine-args", '{"kv_cache_memory_bytes": 9000000}']
    assert reused(run(rows), run(rows, *bigger)) == [True, False]


def test_lifting_the_cap_on_the_context_reruns_what_it_refused_and_the_refusal_says_how(run):
    rows = [row("short"), row("long " * 3000)]
    first = run(rows)
    message = first[1]["response"]["body"]["error"]["message"]
    assert "`max_model_len`" in message and "raise that engine argument" in message
    assert reused(first, run(rows, "--engine-args", '{"max_model_len": -1}')) == [True, False]


def test_mending_a_row_does_not_keep_another_copy_of_the_run(run, tmp_path):
    for text in "abc":
        run([*numbered(50), row(text)])
    assert len(list(tmp_path.glob("*.batchmill/*/storage/*"))) == 1


def test_retry_finds_the_run_of_the_name_that_it_was_given(run, tmp_path):
    (tmp_path / "c.yaml").write_text(f"models: {{a: {{source: {MODEL}, aliases: [b]}}}}")
    first = run(numbered(1), "--config", "c.yaml", model="a")
    run(numbered(1), "--config", "c.yaml", model="b")
    assert run(numbered(1), "--config", "c.yaml", "--retry", "failed", model="a") == first


def test_a_run_that_pauses_writes_what_it_has_and_says_how_to_go_on(run, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RESTARTS", 0)
    with pytest.raises(ServiceError, match=r"service\.log.*the same command resumes"):
        run([row("die")])
    (line,) = json_lines((tmp_path / "out.jsonl").read_text())
    assert line["error"]["code"] == "batch_cancelled"


@pytest.mark.parametrize("kind", ["rows", "results"])
def test_a_damaged_state_folder_costs_only_the_rows_that_it_touches(run, tmp_path, kind):
    first = run(numbered(300))
    struck = min(tmp_path.glob(f"*.batchmill/*/storage/*/{kind}-*"))
    lost = len(unpack(struck.read_bytes(), list))
    struck.write_bytes(struck.read_bytes()[:-1])
    second = run(numbered(300))
    assert reused(first, second).count(False) == lost
    assert [line["response"]["status_code"] for line in second] == [200] * 300


def test_repeats_resume_whatever_the_order_of_their_keys_and_without_dedupe(run):
    rows = [row("a", seed=1), {"seed": 1} | row("a")]
    assert run(rows) == run(rows) == run(rows, "--no-dedupe")
    assert len(run.starts) == 1


async def test_a_batch_from_the_runs_console_is_left_alone(connection):
    other = await queued(connection, [2])
    with closing(EarlierResults(connection, {})) as earlier:
        await earlier.load()
        await earlier.retire()
    assert (await status(connection, other)).state == "queued"
