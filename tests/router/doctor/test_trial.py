"""With a simulated engine. The example in docs/cli.md runs a trial on real vLLM."""

import tempfile
from functools import partial

import pytest

from batchmill import ServiceError
from batchmill.cli.progress import watch
from batchmill.config import ModelConfig
from batchmill_router.doctor import run_trial, trial
from batchmill_router.local import service
from tests.support.machine import statuses
from tests.support.queue import MODEL, RigService

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def simulated(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(service, "LocalRay", partial(RigService, []))


def test_batches_grow_until_one_is_long_enough_to_time(monkeypatch):
    monkeypatch.setattr(trial, "SPEED_ROUNDS", (2, 5))
    for enough, rows in ((0, 2), (float("inf"), 5)):
        monkeypatch.setattr(trial, "LONG_ENOUGH_SECONDS", enough)
        *_, speed = run_trial("m", ModelConfig(MODEL), watch)
        assert (speed.status, speed.figures["rows"]) == ("ok", rows)


def test_a_model_that_does_not_load_keeps_its_log(monkeypatch, tmp_path):
    def fail(ray):
        ray.log.write_text("the cause")
        raise ServiceError("a process died")

    monkeypatch.setattr(RigService, "__enter__", fail)
    findings = list(run_trial("m", ModelConfig(MODEL), watch))
    assert statuses(findings) == [("load", "failed")]
    (log,) = tmp_path.glob("*/service.log")
    assert findings[0].message == f"a process died (log: {log})"


def test_an_interrupted_trial_leaves_nothing(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(run_trial("m", ModelConfig(MODEL), interrupt))
    assert list(tmp_path.iterdir()) == []
