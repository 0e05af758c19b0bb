import pytest

from batchmill.config import ModelConfig
from batchmill.config.model import Replicas
from batchmill_router.doctor.gpus import has_newer_cuda, judge_driver, judge_gpus, judge_unused
from batchmill_router.local import Driver, Gpu
from tests.support.machine import h100


@pytest.mark.parametrize(
    ("cuda", "environment", "status"),
    [
        ((13, 2), {}, "ok"),
        ((13, 0), {}, "warning"),
        ((13, 0), {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}, "ok"),
        ((14, 0), {}, "ok"),
        ((12, 9), {}, "failed"),
        ((12, 9), {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}, "warning"),
        ((12, 9), {"LD_LIBRARY_PATH": "/usr/local/cuda/compat"}, "warning"),
    ],
)
def test_the_driver_must_run_the_cuda_of_torch_and_vllm(cuda, environment, status):
    finding = judge_driver(Driver("1", cuda, []), "13.0", has_newer_cuda(environment))
    assert finding.status == status


@pytest.mark.parametrize(
    ("gpus", "parallel", "expected"),
    [
        ([h100(0), h100(1)], 2, ["ok", "ok"]),
        ([h100(0), h100(1, 40)], 1, ["ok", "warning"]),
        ([h100(0), h100(1, 40)], 2, ["ok", "warning", "failed"]),
        ([h100(0, 74)], 1, ["warning"]),
        ([h100(0, 40)], 1, ["warning", "failed"]),
        ([Gpu("0", "GB10", 0, 0)], 1, ["ok"]),
        ([], 1, ["failed"]),
    ],
)
def test_a_busy_gpu_fails_only_if_the_free_ones_are_too_few(gpus, parallel, expected):
    models = {"m": ModelConfig("m", {"tensor_parallel_size": parallel})}
    findings = list(judge_gpus(gpus, 0.92, models, scales=False))
    assert [finding.status for finding in findings] == expected
    assert all(finding.remedy for finding in findings if finding.status != "ok")


def test_a_busy_gpu_is_no_failure_for_models_that_wait_for_rows():
    models = {"m": ModelConfig("m", replicas=Replicas(min=0))}
    assert [f.status for f in judge_gpus([h100(0, 40)], 0.92, models, scales=True)] == ["warning"]


def test_the_advised_share_makes_a_busy_gpu_usable():
    busy, _ = judge_gpus([h100(0, 40)], 0.92, {}, scales=False)
    share = float(busy.remedy.rpartition(" to ")[2])
    assert [finding.status for finding in judge_gpus([h100(0, 40)], share, {}, False)] == ["ok"]
    full, _ = judge_gpus([h100(0, 1)], 0.92, {}, scales=False)
    assert "gpu_memory_utilization" not in full.remedy


def test_the_cpu_extra_beside_a_gpu_is_a_warning():
    assert [judge_unused(gpus).status for gpus in ([], [h100(0)])] == ["skipped", "warning"]
