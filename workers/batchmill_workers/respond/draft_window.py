"""Decides how many of a draft's tokens the next pass checks, which is none unless it should pay.

A cost is in tokens: 1 is the arithmetic of one token that the engine writes. A pass saves no
arithmetic. It saves the row's share of each step's fixed cost, which falls as the engine fills.
"""

from msgspec import Struct

from batchmill_workers.engines import MAX_SCORED_TOKENS, EngineInfo

_SCORING = 0.25  # what it adds to a token's cost to take its logprobs
# A row's passes may lose the time of this many written tokens, and of this share of its draft.
_RISKED_TOKENS, _RISKED_SHARE = 2, 0.03
_RUN_AHEAD = 4  # tokens that an engine may compute before it hears of an abort


class Costs(Struct, frozen=True):
    token: float  # of one that the engine writes, with its share of the step
    fixed: float  # of a pass, beside its window and the one token that it is sure to give
    cached: int  # how many of the sequence's tokens the pass should find in the prefix cache

    def saved_by(self, window: int, accepted: float, cached: int | None = None) -> float:
        """`cached` is what the pass did find there."""
        missed = 0 if cached is None else max(self.cached - cached, 0)
        return accepted * self.token - (window + missed) * (1 + _SCORING) - self.fixed


class DraftProgress(Struct, frozen=True):
    """What a row's draft has yielded so far."""

    length: int  # of the draft
    hits: int = 0  # tokens that it foretold, whether a pass or the engine gave them
    misses: int = 0
    saved: float = 0  # by its passes


def costs_of(info: EngineInfo, sequences: int, length: int, interrupts: bool) -> Costs | None:
    """For one of the engine's `sequences`, which has `length` tokens. None if it can have no pass.

    A pass `interrupts` if the engine is writing the sequence, and so wastes the step under way.
    The sequence that later goes on from it computes half a block again, on average.
    """
    block, sequences = info.block_tokens, max(sequences, 1)
    uncached = (length - 1) % block + 1
    # If the engine fills the block first, the cache holds the window's start, and none is scored.
    if uncached > MAX_SCORED_TOKENS or (interrupts and 0 <= block - uncached < _RUN_AHEAD < block):
        return None
    token = 1 + info.step_tokens / sequences
    # On a GPU, vLLM scores all the tokens of a step if one sequence asks.
    fixed = (uncached - 1) * (1 + _SCORING) + sequences * _SCORING
    return Costs(token, fixed + interrupts * (token + block / 2), length - uncached)


def window_for(costs: Costs, progress: DraftProgress, most: int) -> int:
    """Up to `most` tokens, or 0 if the engine had better write."""
    hits, worth = progress.hits, costs.token / (1 + _SCORING)
    if not hits or worth <= 1:
        return 0
    # With Jeffreys' prior on the rate of mistakes, n more tokens all stand with the chance
    # (1 + n / hits) ** -shape. The window ends where a further token would cost more than it gives.
    shape = progress.misses + 0.5
    best = hits * (worth ** (1 / shape) - 1)
    risked = (_RISKED_TOKENS + _RISKED_SHARE * progress.length) * costs.token + progress.saved
    # Half is kept back, so that one early mistake does not end a good draft.
    affordable = (risked - costs.fixed) / (1 + _SCORING) / 2
    window = int(min(best, affordable, most, MAX_SCORED_TOKENS))
    if window < 1:
        return 0
    expected = hits * ((1 + window / hits) ** (1 - shape) - 1) / (1 - shape)
    return window if costs.saved_by(window, expected) > 0 else 0


def could_pay(info: EngineInfo, sequences: int, length: int) -> bool:
    """Whether a faultless draft of this length would get a pass at the best moment."""
    costs = costs_of(info, sequences, 1, interrupts=True)
    return costs is not None and window_for(costs, DraftProgress(length, hits=length), length) > 0
