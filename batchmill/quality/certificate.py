"""How far down a small model's confidences its labels can be kept, judged from one uniform sample.

Put the rows in order, the surest first, and keep those before the sample's disagreement number
`c + 1`. More than `budget` unsampled disagreements are then kept only if at most `c` of the first
`budget + c + 1` were sampled. That chance is hypergeometric, whatever the models, the labels and
the order of the input are, and it is one event however many thresholds there are to choose from.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from fractions import Fraction
from itertools import accumulate

from msgspec import Struct

RISK = 0.05
# A row's confidence, and a lot below 1 that breaks ties and has nothing to do with being sampled.
Rank = tuple[float, float]


class Certificate(Struct, frozen=True):
    """Rows above `cut` keep their labels, and with None all do."""

    cut: Rank | None
    agreement: float  # of all rows, once the others have the large model's: at least so much


def certify(rows: int, sample: Iterable[tuple[Rank, bool]], agree: float) -> Certificate:
    """`sample` says of each of its rows whether the models agree on every field."""
    sampled, budget = sorted(sample, reverse=True), _budget(rows, agree)
    disagreements = [rank for rank, agrees in sampled if not agrees]
    allowed = _allowed(rows, len(sampled), budget)
    if allowed < 0:
        return Certificate((1.0, 1.0), 1.0)
    if len(disagreements) > allowed:
        return Certificate(disagreements[allowed], 1 - budget / rows)

    def suffices(smaller: int) -> bool:
        return _chance(rows, len(sampled), smaller, len(disagreements)) <= RISK

    return Certificate(None, 1 - bisect_left(range(budget), True, key=suffices) / rows)


def rounded(confidence: float) -> float:
    """To two digits of its doubt, so that a count of each stays small."""
    return 1 - float(f"{1 - confidence:.1e}")


def sample_size(confidences: Mapping[float, int], agree: float) -> int:
    """The size at which the large model is likely to get the fewest rows. Any is as valid.

    `confidences` counts the rows that have each, `rounded`.
    """
    order = sorted(confidences.items(), reverse=True)
    places = list(accumulate((count for _, count in order), initial=0))
    rows, budget = places[-1], _budget(places[-1], agree)
    # Confidences are not calibrated, so the size must also suit far less doubt, and far more.
    expected = [
        list(accumulate((count * min(times * (1 - sure), 1) for sure, count in order), initial=0))
        for times in (0.1, 1, 5)
    ]

    def kept(size: int, allowed: int, disagreements: list[float]) -> float:
        """The count of sampled disagreements varies, by about its root."""
        spread = math.sqrt(allowed + 1)
        counts = (max(allowed + 1 + side * spread, 0) * rows / size for side in (-1, 0, 1))
        return sum(_place_of(count, disagreements, places) for count in counts) * (1 - size / rows)

    def saving(size: int) -> float:
        allowed = _allowed(rows, size, budget)
        return sum(kept(size, allowed, each) for each in expected) if allowed >= 0 else 0

    sizes = {
        min(math.ceil(1.15**step), rows) for step in range(math.ceil(math.log(rows, 1.15)) + 1)
    }
    return max(sorted(sizes, reverse=True), key=saving)


def _place_of(count: float, disagreements: list[float], places: list[int]) -> float:
    if (at := max(bisect_left(disagreements, count), 1)) == len(places):
        return places[-1]
    share = (count - disagreements[at - 1]) / (disagreements[at] - disagreements[at - 1] or 1)
    return places[at - 1] + share * (places[at] - places[at - 1])


def _budget(rows: int, agree: float) -> int:
    return math.floor(rows * (1 - Fraction(str(agree))))


def _allowed(rows: int, size: int, budget: int) -> int:
    """The most sampled disagreements that may be among the kept rows, or -1."""
    return (
        bisect_left(range(size + 1), True, key=lambda c: _chance(rows, size, budget, c) > RISK) - 1
    )


def _chance(rows: int, size: int, budget: int, allowed: int) -> float:
    """That a sample has at most `allowed` of `budget + allowed + 1` given rows."""
    if (given := budget + allowed + 1) > rows or allowed < (least := max(size + given - rows, 0)):
        return 0.0
    if allowed >= (mean := size * given / rows) + 1:
        return 1.0  # it is above a half, which is all that callers need to know
    least = max(least, math.floor(allowed - 12 * math.sqrt(mean) - 12))  # the rest add nothing
    whole = log_choose(rows, size)
    return sum(
        math.exp(log_choose(given, hits) + log_choose(rows - given, size - hits) - whole)
        for hits in range(least, min(allowed, size) + 1)
    )


def log_choose(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
