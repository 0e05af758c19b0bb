"""Speculative sampling: whether a drafted token stands, and which token takes its place if not.

It sees only the likeliest tokens of a position. Where the others matter, it leaves that position
to the engine.
"""

import math
import random
from collections.abc import Collection
from itertools import accumulate

import numpy as np

from batchmill_workers.engines import Candidates, Sampling
from batchmill_workers.prompt import RowDraft

NEGLIGIBLE = 0.001  # the share of a position's probability that may go undrawn
_GREEDY = 1e-5  # vLLM takes a lower temperature for 0
_ALTERNATIVES, _MOST_ALTERNATIVES = 20, 64


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY


class Judge:
    def __init__(self, draft: RowDraft, sampling: Sampling, vocab_size: int) -> None:
        self._draft = draft
        self._sampling = sampling
        self._vocab_size = vocab_size
        self._random = random.Random(sampling.seed)

    @property
    def alternatives(self) -> int:
        """How many of a position's likeliest tokens `verdict` needs."""
        sampling = self._sampling
        count = sampling.top_k if 0 < sampling.top_k <= _MOST_ALTERNATIVES else _ALTERNATIVES
        count = 2 if is_greedy(sampling) else count
        count += len(sampling.stop_token_ids) if sampling.min_tokens else 0
        return min(max(count, sampling.logprobs or 0), self._vocab_size)

    def verdict(self, at: int, seen: Candidates, barred: Collection[int]) -> int | None:
        """The token to write where the draft has its token number `at`, or None if it is unsure."""
        drafted, threshold = self._draft.ids[at], self._draft.threshold
        target, is_whole = self._target(seen, barred)
        if not is_whole and threshold is None:
            return None
        guessed = self._guessed(at, [drafted, *target])
        bar = self._random.random() if threshold is None else threshold
        if drafted in target and target[drafted] >= bar * guessed[drafted]:
            return drafted
        if not is_whole:
            return None
        left = [max(share - guessed[token], 0) for token, share in target.items()]
        return self._random.choices([*target], left if any(left) else [*target.values()])[0]

    def _guessed(self, at: int, tokens: list[int]) -> dict[int, float]:
        """The draft's own probabilities. Without logits, it was certain."""
        if self._draft.logits is None:
            return {token: float(token == self._draft.ids[at]) for token in tokens}
        weights = np.exp((row := self._draft.logits[at]) - row.max())
        return dict(zip(tokens, (weights[tokens] / weights.sum()).tolist(), strict=True))

    def _target(self, seen: Candidates, barred: Collection[int]) -> tuple[dict[int, float], bool]:
        """The probabilities with which the engine would sample, and whether those are all."""
        sampling = self._sampling
        ranked = sorted((c for c in seen if c[0] not in barred), key=lambda c: (-c[1], c[0]))
        if is_greedy(sampling):
            return {ranked[0][0]: 1.0}, True
        best = ranked[0][1]
        weights = {c[0]: math.exp((c[1] - best) / sampling.temperature) for c in ranked}
        # The drafted token is seen whatever its rank, so unseen ones can be likelier than it.
        known = [c for c in ranked if c[2] <= self.alternatives]
        unseen = self._unseen_weight(seen, known[-1][1], best)
        if 0 < sampling.top_k <= len(known):
            weights, unseen = {c[0]: weights[c[0]] for c in known[: sampling.top_k]}, 0
        elif weights[known[-1][0]] < sampling.min_p:
            unseen = 0
        weights = {token: w for token, w in weights.items() if w >= sampling.min_p and w > 0}
        total = sum(weights.values())
        if sampling.top_p < 1:
            sums = list(accumulate(weights.values()))
            least, most = (
                1 + sum(reached < sampling.top_p * whole for reached in sums)
                for whole in (total, total + unseen)
            )
            if most <= len(known) and (least == most or unseen <= NEGLIGIBLE * total):
                weights, unseen = dict([*weights.items()][:least]), 0
                total = sum(weights.values())
        shares = {token: weight / (total + unseen) for token, weight in weights.items()}
        return shares, unseen <= NEGLIGIBLE * total

    def _unseen_weight(self, seen: Candidates, lowest: float, best: float) -> float:
        """The most that the other tokens can weigh at this temperature, if the best weighs 1."""
        if (mass := 1 - sum(math.exp(c[1]) for c in seen)) <= 0:
            return 0
        # Below 1 they weigh most if they are few, and above 1 if they are spread over all tokens.
        temperature = self._sampling.temperature
        each = lowest if temperature <= 1 else min(lowest, math.log(mass / self._vocab_size))
        return math.exp(min(math.log(mass) - each + (each - best) / temperature, 100))
