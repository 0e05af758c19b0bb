"""What an engine's steps cost, so that a sample that leaves it half empty can price a full run.

A step with few tokens takes as long as reading the weights, plus a time for each token of its
sequences' contexts. Such light steps give that slope. The others are taken to be full, and what is
left of their time is the price of a token.
"""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from batchmill.protocol import EngineSpeed

LIGHT_TOKENS = 128  # a GPU computes more than these while it reads the weights once
KEPT_STEPS = 4096
SMOOTHED = 8  # the median of so many steps leaves out the pauses of this process
MIN_POINTS = 8


class StepTotals(NamedTuple):
    tokens: int = 0
    full_tokens: int = 0
    full_context: int = 0
    full_seconds: float = 0


class StepCosts:
    def __init__(self) -> None:
        self.sequences = 0  # running or waiting; vLLM's own count is 0 after a step that ended all
        self._context = 0  # of those that run
        self._is_counted = True  # not after an abort that left a context unknown, until it idles
        self._was_full = False
        self._at = 0.0
        self._totals = StepTotals()
        self._light: deque[tuple[int, int, float]] = deque(maxlen=KEPT_STEPS)

    def begin(self) -> None:
        if not self.sequences:
            self._at, self._context, self._is_counted = time.monotonic(), 0, True
        self.sequences += 1

    def end(self, context: int | None) -> None:
        self.sequences -= 1
        self._context -= context or 0
        self._is_counted &= context is not None

    def step(self, prompts: int, computed: int, written: int, running: int) -> None:
        """`prompts` are the tokens of those that it began, of which it `computed` some."""
        seconds, self._at = (now := time.monotonic()) - self._at, now
        if not self.sequences:
            return
        self._context += prompts + written
        tokens, before = computed + written, self._totals
        is_full = bool(prompts) or tokens > LIGHT_TOKENS or running < self.sequences
        # A step is prepared while the last one runs, so its time can show one step late.
        if is_full or self._was_full:
            self._totals = StepTotals(
                before.tokens + tokens,
                before.full_tokens + tokens,
                before.full_context + self._context,
                before.full_seconds + seconds,
            )
        else:
            self._totals = StepTotals(before.tokens + tokens, *before[1:])
            if self._is_counted:
                self._light.append((tokens, self._context, seconds))
        self._was_full = is_full

    def mark(self) -> StepTotals:
        return self._totals

    def speed_since(self, mark: StepTotals) -> EngineSpeed | None:
        tokens, full, context, seconds = (a - b for a, b in zip(self._totals, mark, strict=True))
        if not full:
            return None
        step, slope = self._fit() if self._is_counted else (0.0, 0.0)
        slope = min(slope, 0.8 * seconds / max(context, 1))  # light steps only hint at it
        return EngineSpeed((seconds - slope * context) / full, slope, step, full=full / tokens)

    def _fit(self) -> tuple[float, float]:
        """The time of a step of one sequence, and that of a token of context."""
        if (points := len(self._light) // SMOOTHED) < MIN_POINTS:
            return 0.0, 0.0
        steps = np.array(self._light)[-points * SMOOTHED :].reshape(points, SMOOTHED, 3)
        tokens, context, seconds = np.median(steps, axis=1).T
        causes = np.column_stack([np.ones(points), tokens - 1, context])
        step, _, slope = np.linalg.lstsq(causes, seconds, rcond=None)[0]
        return max(float(step), 0.0), max(float(slope), 0.0)
