import pytest

from tests.chaos import harness


@pytest.mark.ray
def test_every_row_comes_back_once_whatever_is_killed_or_frozen(tmp_path):
    """Finding a killing row takes minutes here, so those have tests of their own."""
    kinds = [kind for kind in harness.KINDS if "killing" not in kind[1]]
    report = harness.run(tmp_path, 400 * len(kinds), len(kinds), 1, longest_freeze=8, kinds=kinds)
    assert len(report["faults"]) == len(kinds)
    assert report["errors"]["row_damaged"] and report["damaged_results_rerun"]
    assert report["rows_of_killed_retries"] == 200
    assert report["replies_dropped"] > 0
    assert max(report["rows_by_attempts"]) > 1
