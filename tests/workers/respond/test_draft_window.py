import itertools

import pytest
from msgspec.structs import replace

from batchmill_workers.engines import MAX_SCORED_TOKENS, EngineInfo
from batchmill_workers.respond.draft_window import DraftProgress, costs_of, could_pay, window_for

GPU = EngineInfo(1024, 8192, 1000, "", step_tokens=100, block_tokens=64)
HYBRID = replace(GPU, block_tokens=528)


def window(sequences=1, length=100, info=GPU, most=1000, **progress):
    costs = costs_of(info, sequences, length, interrupts=True)
    return window_for(costs, DraftProgress(1000, **progress), most) if costs else 0


def test_a_draft_that_has_foretold_nothing_gets_no_pass():
    assert window(hits=0) == 0 < window(hits=1)


def test_a_window_shrinks_as_the_engine_fills_and_is_gone_on_a_full_one():
    windows = [window(sequences, hits=50) for sequences in (1, 4, 8, 16, 256, 1024)]
    assert windows == sorted(windows, reverse=True)
    assert windows[0] == MAX_SCORED_TOKENS > windows[3] > windows[4] == 0


def test_a_window_shrinks_as_mistakes_mount():
    windows = [window(8, hits=100, misses=misses) for misses in (0, 5, 10, 100)]
    assert windows[0] > windows[1] > windows[2] > windows[3] == 0


def test_a_window_ends_with_the_draft_and_is_not_opened_for_its_last_token():
    assert (window(hits=50, most=30), window(hits=50, most=1)) == (30, 0)


def test_gains_widen_the_window_and_losses_close_it():
    windows = [window(16, hits=50, saved=saved) for saved in (300, 0, -220)]
    assert windows[0] > windows[1] > windows[2] == 0


@pytest.mark.parametrize("info", [GPU, HYBRID, replace(GPU, step_tokens=16, block_tokens=32)])
@pytest.mark.parametrize("sequences", [1, 2, 4])
def test_passes_that_all_fail_lose_under_three_hundredths_of_the_draft_and_two_tokens(
    info, sequences
):
    costs = costs_of(info, sequences, info.block_tokens + 2, interrupts=True)
    progress = DraftProgress(2000, hits=500)
    while size := window_for(costs, progress, 2000):
        progress = replace(progress, saved=progress.saved + costs.saved_by(size, 0))
    assert 0 < -progress.saved / costs.token <= 62


def test_a_hybrids_pass_waits_until_it_has_little_to_compute_again():
    late, early = (window(8, length, HYBRID, hits=50) for length in (500, 530))
    assert late == 0 < early


def test_no_pass_scores_a_long_sequence_that_the_engine_does_not_cache():
    uncached = replace(GPU, block_tokens=GPU.max_model_len)
    assert costs_of(uncached, 1, MAX_SCORED_TOKENS + 1, interrupts=False) is None


def test_the_engine_is_not_interrupted_as_it_fills_a_block():
    assert [length for length in range(65, 129) if not window(1, length, hits=50)] == [
        *range(125, 129)
    ]
    assert all(costs_of(GPU, 1, length, interrupts=False) for length in range(65, 129))


def test_a_pass_is_charged_for_what_the_cache_did_not_hold():
    costs = costs_of(GPU, 1, 400, interrupts=False)
    assert costs.saved_by(10, 2, cached=0) < 0 < costs.saved_by(10, 2, cached=384)


def test_a_row_is_not_watched_where_it_could_get_no_first_pass():
    loads = range(1, 300)
    watched = [sequences for sequences in loads if could_pay(GPU, sequences, 1000)]
    assert watched == [*loads[: len(watched)]] and 16 < len(watched) < 128
    for hits, length in itertools.product((1, 30, 1000), range(16, 32)):
        assert window(len(watched) + 1, length, hits=hits) == 0
