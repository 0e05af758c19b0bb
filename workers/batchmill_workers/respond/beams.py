"""Beam search. Each step asks the engine for the next tokens of each beam, whose start is cached.

It keeps, ends and ranks beams as TensorRT-LLM and `transformers` do.
"""

import asyncio
import copy
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from batchmill_workers.engines import Candidates, Engine, Output, next_token
from batchmill_workers.prompt import Plan
from batchmill_workers.respond.stop_checker import StopChecker
from batchmill_workers.respond.tasks import side_by_side

# Each candidate costs the replica time. A beam whose likeliest so many are all banned is dropped.
MAX_CANDIDATES = 1024
_SPARE_CANDIDATES = 8


class Beam(Struct, frozen=True):
    token_ids: list[int]
    logprobs: list[Candidates]
    total: float  # of its tokens' log probabilities
    checker: StopChecker
    ended_by: str = ""


class BeamSearch:
    def __init__(self, engine: Engine, plan: Plan, checker: StopChecker) -> None:
        self._engine = engine
        self._plan = plan
        self._request = plan.request
        self._width = plan.request.beam_width
        self._running = [Beam([], [], 0.0, checker)]
        self._followers: dict[int, set[int]] = {}
        self.ended: list[Beam] = []  # best first
        self.steps = 0
        self.first = Output([])  # which tells of the prompt

    async def run(self, spent: Callable[[int], None]) -> None:
        """`spent` is told after each step how many tokens have been computed."""
        if size := self._plan.sampling.ngram:
            self._followers = await asyncio.to_thread(_followers_in, self._plan.prompt, size)
        while self._running and not self._is_settled():
            barred = [self._barred(beam.token_ids) for beam in self._running]
            outputs = await side_by_side(map(self._next_tokens, self._running, barred))
            self.first = self.first if self.steps else outputs[0]
            self.steps += 1
            self._advance(outputs, barred)
            spent(self.steps * self._width)

    async def _next_tokens(self, beam: Beam, barred: set[int]) -> Output:
        sampling, width = self._plan.sampling, self._width
        # Enough to fill the next step from this beam alone, whichever of them end it.
        needed = width + max(width, len(sampling.stop_token_ids))
        most = min(needed + len(barred), MAX_CANDIDATES, self._engine.info.vocab_size)
        count = needed + _SPARE_CANDIDATES
        while True:
            asked = max(min(count, most), sampling.logprobs or 0)
            step = replace(sampling.after(self.steps, 1), logprobs=asked, banned=[], ngram=0)
            output = await next_token(self._engine, self._plan.prompt + beam.token_ids, step)
            if asked >= most or sum(c[0] not in barred for c in output.logprobs[0]) >= needed:
                return output
            count *= 4

    def _barred(self, written: list[int]) -> set[int]:
        sampling = self._plan.sampling
        barred = set(sampling.stop_token_ids if len(written) < sampling.min_tokens else ())
        barred.update(end for *lead, end in sampling.banned if _last(written, len(lead)) == lead)
        if size := sampling.ngram:
            recent = _last(self._plan.prompt, size - 1) + written
            barred.update(self._followers.get(_key(_last(recent, size - 1)), ()))
            barred.update(_repeating(recent, size))
        return barred

    def _advance(self, outputs: list[Output], barred: list[set[int]]) -> None:
        parents, rate = self._running, self._request.beam_search_diversity_rate
        ranked = sorted(
            (-(beam.total + candidate[1] + rate * place), place, candidate)
            for place, beam in enumerate(parents)
            for candidate in outputs[place].logprobs[0]
            if candidate[0] not in barred[place]
        )
        self._running = []
        is_last = self.steps == self._plan.sampling.max_tokens
        for rank, (_, place, candidate) in enumerate(ranked[: self._width if is_last else None]):
            beam = self._extended(parents[place], candidate, outputs[place].logprobs[0])
            if not beam.ended_by:
                self._running.append(beam)
            elif rank < self._width:
                self.ended.append(beam)
            if len(self._running) == self._width:
                break
        self.ended.sort(key=lambda beam: -self._score(beam.total, len(beam.token_ids)))
        del self.ended[self._width :]

    def _extended(self, parent: Beam, chosen: tuple[int, float, int], seen: Candidates) -> Beam:
        sampling, checker = self._plan.sampling, copy.copy(parent.checker)
        ids, ended_by = [*parent.token_ids, chosen[0]], ""
        if chosen[0] in sampling.stop_token_ids:
            ended_by = "stop"
        elif checker.needed and (stop_point := checker.stop_point(ids)):
            ended_by = stop_point[1]
        elif len(ids) == sampling.max_tokens:
            ended_by = "length"
        others = [c for c in seen if c is not chosen and c[2] <= (sampling.logprobs or 0)]
        logprobs = [*parent.logprobs, [chosen, *others]]
        return Beam(ids, logprobs, parent.total + chosen[1], checker, ended_by)

    def _is_settled(self) -> bool:
        request, ended = self._request, self.ended
        if len(ended) == self._width and request.early_stopping == 1:
            return True
        # Without a reward for length a score only falls, so the beams after the best `n` are moot.
        needed = request.n if request.length_penalty <= 0 else self._width
        if len(ended) < needed:
            return False
        to_the_limit = request.early_stopping in (2, "never") and request.length_penalty > 0
        length = self._plan.sampling.max_tokens if to_the_limit else self.steps
        best = self._score(max(beam.total for beam in self._running), length)
        return best <= self._score(ended[needed - 1].total, len(ended[needed - 1].token_ids))

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self._request.length_penalty)


def _last(ids: list[int], count: int) -> list[int]:
    return ids[-count:] if count else []


def _key(ids: list[int]) -> int:
    return hash(array("I", ids).tobytes())


def _followers_in(prompt: list[int], size: int) -> dict[int, set[int]]:
    """The last tokens of a prompt's n-grams, by the `_key` of the others."""
    followers = defaultdict(set)
    for end in range(size - 1, len(prompt)):
        followers[_key(prompt[end - size + 1 : end])].add(prompt[end])
    return followers


def _repeating(ids: list[int], size: int) -> Iterator[int]:
    """The tokens that would complete an n-gram which `ids` already has."""
    latest = ids[len(ids) - size + 1 :]
    for end in range(size - 1, len(ids)):
        if size == 1 or (ids[end - 1] == ids[-1] and ids[end - size + 1 : end] == latest):
            yield ids[end]
