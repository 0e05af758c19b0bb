"""`estimate` and `--escalate` on this machine. The simulated engine keeps these quick."""

import json
from functools import partial
from pathlib import Path

import pytest

from batchmill.cli import runners
from batchmill_router.local import service
from tests.support.files import read_csv
from tests.support.queue import MODEL, RigService, write_rows
from tests.support.votes import ASKED, votes

pytestmark = pytest.mark.slow
JOB = ("in.jsonl", "--prompt", ASKED["prompt"], "--choices", "yes,no", "--config", "two.yaml")
JOB += ("--model", "small", "--json")
ESCALATED = ("run", *JOB, "-o", "out.csv", "--escalate", "large")


def report(done):
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """The names of the models in each service that was started, with their engines."""
    started = []

    class Noted(RigService):
        def __enter__(self):
            super().__enter__()
            started.append((*self.config.models, *self.rig.engines.values()))

    monkeypatch.setattr(service, "LocalRay", partial(Noted, []))
    models = {"small": {"source": MODEL}, "large": {"source": MODEL, "engine": {"voter": 1}}}
    Path("two.yaml").write_text(json.dumps({"models": models}))
    write_rows(tmp_path / "in.jsonl", votes(400))
    return started


@pytest.mark.parametrize("output", [(), ("-o", "out.csv")])
def test_the_run_takes_the_answers_of_an_estimate(loads, cli, output):
    assert report(cli("estimate", *JOB, *output))["sampled"] == 200
    assert report(cli("run", *JOB, "-o", "out.csv"))["reused"] == 200
    known = report(cli("estimate", *JOB, "-o", "out.csv"))
    assert (known["reused"]["value"], known["gpu_hours"]["high"], len(loads)) == (400, 0, 2)
    assert report(cli("run", *JOB, "-o", "out.csv", "--retry", "failed"))["total"] == 400


def test_one_model_is_loaded_at_a_time_and_an_interrupted_run_pays_for_nothing_twice(
    loads, cli, monkeypatch
):
    escalate = runners.LocalRunner.escalate

    def interrupted(self, batch, *cascade):
        if batch.status().escalation:
            raise KeyboardInterrupt
        escalate(self, batch, *cascade)

    with monkeypatch.context() as patched:
        patched.setattr(runners.LocalRunner, "escalate", interrupted)
        assert cli(*ESCALATED).exit_code and not Path("out.csv").exists()
    found = report(cli(*ESCALATED))["escalation"]
    paid = [400, found["sampled"], found["escalated"] - found["sampled"]]
    assert [(name, engine.sequences) for name, engine in loads] == list(
        zip(["small", "large", "large"], paid, strict=True)
    )
    lines = read_csv("out.csv")
    assert all(line["answer"] == line[line["model"]] for line in lines)
    assert sum(line["answer"] == line["large"] for line in lines) >= 0.95 * 400


@pytest.mark.parametrize(
    "more", [("-o", "out/"), ("--retry", "failed"), ("--agree", 95), ("--escalate", "small")]
)
def test_what_cannot_be_escalated_is_refused_before_a_model_loads(loads, cli, more):
    assert cli(*ESCALATED, *more).exit_code == 2 and not loads
