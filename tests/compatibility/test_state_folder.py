"""A state folder of format 1 becomes a cache."""

import tarfile
from functools import partial
from pathlib import Path

import pytest

from batchmill.cli import options, run_job, runners
from batchmill_router.local import service
from tests.compatibility.expected import SAMPLES
from tests.compatibility.stored_data import RUN
from tests.support.queue import RigService, as_computed, json_lines, reused

pytestmark = pytest.mark.slow

STORED = [True] * 20 + [False] * 4 + [True, False]


@pytest.fixture
def run(cli, monkeypatch):
    def run(*words):
        assert cli(*words).exit_code == 3
        return json_lines(Path("out.jsonl").read_text())

    with tarfile.open(SAMPLES / "71d24f1/sample.tar.xz") as archive:
        archive.extractall(filter="data")
    Path("go").touch()
    monkeypatch.setattr(service, "LocalRay", partial(RigService, []))
    return run


def test_its_answers_are_then_known_from_any_path_and_its_queue_goes(run):
    first = run(*RUN)
    assert reused(first) == STORED and not list(Path().glob("*.batchmill/*run-*"))
    Path("in.jsonl").rename("moved.jsonl")
    second = run("run", "moved.jsonl", *RUN[2:])
    assert reused(second) == [True] * 21 + [False] * 2 + [True] * 3
    assert as_computed(second[:21] + second[23:]) == as_computed(first[:21] + first[23:])


def test_its_last_batch_can_be_retried_first_also_after_a_check(run):
    name, model = options.model_from(None, Path("run.yaml"), None, {})
    job = run_job.Job(["in.jsonl"], "out.jsonl", name, {"max_tokens": 40})
    rows = Path("in.jsonl").read_text().splitlines()
    for _ in range(2):  # as `check -o` does, which could not load this model
        found = runners.known_on_this_machine(job, name, model, job.state_folder(), rows)
        assert found.known == sum(STORED)
    retried = run(*RUN, "--retry", "failed")
    again = run(*RUN)
    assert as_computed(again[:21] + again[23:]) == retried[:21] + retried[23:]


def test_it_is_left_as_it_is_for_another_model(run):
    assert not any(reused(run(*RUN, "--engine-args", '{"dtype": "float16"}')))
    assert reused(run(*RUN)) == STORED
