import pytest

from batchmill_router.doctor import weights
from batchmill_workers.profile import Weights


@pytest.mark.parametrize(
    ("found", "is_offline", "status"),
    [
        (Weights(9, 0), True, "ok"),
        (Weights(9, 9), False, "ok"),
        (Weights(9, 9), True, "failed"),
        (Weights(0, 0), False, "failed"),
        (None, True, "skipped"),
    ],
)
def test_weights_must_be_here_or_within_reach(found, is_offline, status):
    assert weights.judge_weights("m", found, is_offline).status == status


def test_weights_that_are_too_large_are_only_a_warning():
    assert weights.judge_fit("m", Weights(9, 0), 10, on_cpu=False).status == "ok"
    finding = weights.judge_fit("m", Weights(9, 0), 8, on_cpu=False)
    assert finding.status == "warning"
    assert "tensor_parallel_size" in finding.remedy
