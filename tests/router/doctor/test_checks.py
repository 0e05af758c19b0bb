import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants
from structlog.testing import capture_logs

import batchmill
from batchmill import ServiceError
from batchmill.config import ModelConfig
from batchmill_router.doctor import check_machine, checks, quick_checks
from batchmill_router.local import service
from batchmill_workers.profile import Weights
from tests.support.machine import GIB, h100, statuses, with_disks, with_gpus
from tests.support.queue import MODEL, RigService, row, write_rows

MODELS = {"m": ModelConfig(MODEL)}


def warnings_of_quick_checks():
    with capture_logs() as logs:
        quick_checks(MODELS, Path())
    return [line["check"] for line in logs]


def test_a_sound_machine_starts_in_silence(monkeypatch):
    with_disks(monkeypatch, 50 * GIB)
    assert warnings_of_quick_checks() == []
    with_gpus(monkeypatch, h100(0))
    assert warnings_of_quick_checks() == []


def test_a_missing_compiler_stops_a_start_only_on_a_gpu_with_nothing_built(monkeypatch):
    with_disks(monkeypatch, 50 * GIB)
    monkeypatch.setenv("CC", "absent")
    monkeypatch.setenv("CXX", "absent")
    assert warnings_of_quick_checks() == ["compiler"]
    with_gpus(monkeypatch, h100(0))
    with pytest.raises(ServiceError, match="Triton cannot start; install gcc"):
        warnings_of_quick_checks()
    Path("triton/KEY").mkdir(parents=True)
    Path("triton/KEY/cuda_utils.cpython-311-x86_64-linux-gnu.so").touch()
    assert warnings_of_quick_checks() == ["compiler"]


def test_a_disk_stops_a_start_only_if_the_download_cannot_fit(monkeypatch):
    with_disks(monkeypatch, GIB // 2)
    assert set(warnings_of_quick_checks()) == {"disk"}
    monkeypatch.setattr(checks, "read_weights", lambda _: Weights(9 * GIB, 9 * GIB))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(ServiceError, match=r"at least 9\.0 GiB.*HF_HOME"):
        warnings_of_quick_checks()


def test_a_machine_with_a_busy_gpu_is_judged_by_the_models_own_share(monkeypatch):
    with_gpus(monkeypatch, h100(0, 50))
    assert ("gpu", "failed") in statuses(check_machine(MODELS))
    modest = {"m": ModelConfig(MODEL, {"gpu_memory_utilization": 0.5})}
    assert statuses(check_machine(modest))[1:3] == [("driver", "ok"), ("gpu", "ok")]


@pytest.mark.slow
def test_run_serve_and_local_stop_for_an_old_driver_unless_no_row_is_left(cli, monkeypatch):
    monkeypatch.setattr(service, "LocalRay", partial(RigService, []))
    rows = write_rows(Path("in.jsonl"), [row("hi")])
    run = partial(cli, "run", rows, "--model", MODEL, "-o")
    assert run("done.jsonl").exit_code == 0
    with_gpus(monkeypatch, h100(0), cuda=(12, 4))
    assert run("done.jsonl").exit_code == 0
    serve = partial(cli, "serve", "--model", MODEL, "--state-dir", "state")
    for start in (partial(run, "new.jsonl"), serve, partial(batchmill.local, MODEL)):
        with pytest.raises(ServiceError, match="install a driver for CUDA 13"):
            start()


@pytest.mark.slow
def test_the_quick_checks_import_nothing_that_takes_seconds():
    code = f"""
import pathlib, sys
from batchmill.config import ModelConfig
from batchmill_router.doctor import quick_checks
quick_checks({{"m": ModelConfig({MODEL!r})}}, pathlib.Path())
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"ray.serve", "vllm", "torch", "transformers"}.isdisjoint(loaded)
