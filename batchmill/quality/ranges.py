"""Figures from a sample, each with the range that has the true one about 95 times in 100."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

Z = 1.959964
MIN_CORRELATION = 0.7  # a weaker predictor adds more error than it takes away
MIN_POINTS = 8


class Range(Struct, frozen=True):
    value: float
    low: float
    high: float

    def __add__(self, other: "Range") -> "Range":
        return Range(self.value + other.value, self.low + other.low, self.high + other.high)

    def __mul__(self, factor: float) -> "Range":
        return Range(self.value * factor, self.low * factor, self.high * factor)

    def widened(self, share: float) -> "Range":
        """By an independent error of this share of its value."""
        return around(self.value, math.hypot(self.high - self.value, self.value * share))


def exactly(value: float) -> Range:
    return Range(value, value, value)


def around(value: float, error: float) -> Range:
    return Range(value, max(value - error, 0), value + error)


def wilson(share: float, rows: float) -> Range:
    """Unlike the usual interval, it holds near 0 and 1."""
    pull = Z * Z / rows
    middle = (share + pull / 2) / (1 + pull)
    error = math.sqrt(pull * share * (1 - share) + pull * pull / 4) / (1 + pull)
    return Range(share, max(min(middle - error, share), 0), min(max(middle + error, share), 1))


def slope_of(causes: Sequence[float], values: Sequence[float], least: float) -> float:
    """0 unless they have the `least` correlation."""
    if len(values) < MIN_POINTS or len(set(causes)) < 2 or len(set(values)) < 2:
        return 0.0
    is_close = statistics.correlation(causes, values) >= least
    return statistics.linear_regression(causes, values).slope if is_close else 0.0


def total_of(
    values: Sequence[float],
    clusters: Sequence[int],
    rows: int,
    predictors: Sequence[tuple[Sequence[float], float]],
) -> Range:
    """Over all `rows`, from those of some clusters, by the regression estimator.

    A predictor is something that is known of every row: its values in the sample, and its total.
    """
    size, mean = len(values), statistics.fmean(values)

    def by(causes: Sequence[float], total: float) -> Range:
        slope, middle = slope_of(causes, values, MIN_CORRELATION), statistics.fmean(causes)
        residuals: defaultdict[int, float] = defaultdict(float)
        for cluster, cause, value in zip(clusters, causes, values, strict=True):
            residuals[cluster] += value - mean - slope * (cause - middle)
        gap, freedom = total / rows - middle, max(len(residuals) - 2, 1)
        leverage = 1 + gap * gap / statistics.pvariance(causes) if slope else 1
        squares = sum(each * each for each in residuals.values()) * len(residuals) / freedom
        error = math.sqrt(squares * leverage * (1 - size / rows)) / size
        student = Z + 2.4 / freedom + 3 / freedom**2
        return around(max(mean + slope * gap, 0) * rows, student * error * rows)

    return min((by(*each) for each in predictors), key=lambda found: found.high - found.value)
