import itertools
import random
from collections import Counter

import pytest

from batchmill.quality import certify, sample_size
from benchmarks import cascades


def outcome(agreements, sample, agree):
    """The first row is the surest. Gives the share that ends up agreeing, and the bound."""
    rows = len(agreements)
    found = certify(rows, [((1 - at / rows, 0), agreements[at]) for at in sample], agree)
    kept = (at for at in range(rows) if found.cut is None or (1 - at / rows, 0) > found.cut)
    return 1 - sum(not agreements[at] for at in set(kept) - set(sample)) / rows, found.agreement


@pytest.mark.parametrize("size", range(0, 13, 2))
@pytest.mark.parametrize("wrong", [3, 4, 6, 12])
def test_over_every_possible_sample_the_bound_fails_for_at_most_one_in_twenty(size, wrong):
    agreements = [at >= wrong for at in range(12)]  # it is surest where it is wrong
    ends = [outcome(agreements, each, 0.8) for each in itertools.combinations(range(12), size)]
    assert min(bound for _, bound in ends) >= 0.8
    assert sum(reached < bound - 1e-9 for reached, bound in ends) <= len(ends) / 20


def test_little_of_the_risk_goes_unused():
    draw = random.Random(0)
    agreements = [draw.random() > at / 4000 for at in range(2000)]
    ends = [outcome(agreements, draw.sample(range(2000), 300), 0.95)[0] for _ in range(500)]
    assert 5 <= sum(reached < 0.95 for reached in ends) <= 35


def test_a_model_that_always_agrees_keeps_every_row_after_a_small_sample():
    size = sample_size(Counter({1.0: 1_000_000}), 0.95)
    assert 59 <= size <= 300  # 0.95 ** 59 is the first power below 0.05
    assert certify(1_000_000, [((1.0, at), True) for at in range(size)], 0.95).cut is None


@pytest.mark.parametrize("name", cascades.SETS)
def test_over_a_thousand_replays_agreement_falls_short_in_about_one_in_twenty_at_most(name):
    found = cascades.replays(cascades.SETS[name](1000), 1000)
    assert sum(agreement < 0.95 - 1e-9 for _, agreement in found) <= 50 + 3 * 6.9
