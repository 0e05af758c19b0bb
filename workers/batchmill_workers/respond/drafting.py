"""Generates with a draft: checks many of its tokens in one pass, and rejoins it after a mistake."""

import bisect
import contextlib
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from batchmill_workers.engines import (
    MAX_SCORED_TOKENS,
    Candidates,
    Engine,
    Output,
    Sampling,
    next_token,
    unfinished,
)
from batchmill_workers.prompt import REJOINING_TOKENS, RowDraft
from batchmill_workers.respond.acceptance import Judge, is_greedy
from batchmill_workers.respond.draft_window import (
    Costs,
    DraftProgress,
    costs_of,
    could_pay,
    window_for,
)


class Follower:
    """Keeps the output's place in the draft. It only moves forwards."""

    def __init__(self, draft: RowDraft) -> None:
        self._draft, self._ends = draft.ids, draft.ends
        self._passed = 0  # the draft's tokens up to its last accepted one
        self._may_skip = True
        self.written: list[int] = []
        self.at: int | None = 0  # None while the output has left the draft
        self.hits = self.misses = 0

    def guess(self, most: int) -> list[int]:
        return [] if self.at is None else self._draft[self.at : self.at + most]

    @property
    def ahead(self) -> int:
        return 0 if self.at is None else max(len(self._draft) - self.at, 0)

    @property
    def is_used_up(self) -> bool:
        return len(self._draft) - self._passed <= (REJOINING_TOKENS if self.at is None else 0)

    def take(self, token: int) -> bool:
        """Returns whether it is the draft's next token."""
        self.written.append(token)
        if self.at is not None and self.guess(1) == [token]:
            self._passed = self.at = self.at + 1
            self._may_skip = True
            self.hits += 1
            return True
        self.misses += self.at is not None
        if self.at is not None and self._may_skip:  # most likely it replaces one token
            self.at, self._may_skip = self.at + 1, False
        else:
            ends = self._ends.get(tuple(self.written[-REJOINING_TOKENS:]), [])
            ahead = bisect.bisect_left(ends, self._passed + REJOINING_TOKENS)
            self.at = ends[ahead] if ahead < len(ends) else None
        return False

    def leave(self) -> None:
        self.at, self._passed = None, len(self._draft)


class Drafting:
    """One choice."""

    def __init__(
        self, engine: Engine, prompt: list[int], sampling: Sampling, draft: RowDraft
    ) -> None:
        self._engine = engine
        self._prompt = prompt
        self._sampling = sampling
        self._follower = Follower(draft)
        self._judge = Judge(draft, sampling, engine.info.vocab_size)
        # Logits and a threshold are about the draft as it stands, so it ends at its first mistake.
        self._rejoins = draft.logits is None and draft.threshold is None
        self._has_threshold = draft.threshold is not None
        self._is_hint, self._length = draft.is_hint, len(draft.ids)
        self._must_check = not draft.is_hint  # until a pass falls short
        # A pass draws other random numbers than the engine, so a seed's answer would vary by load.
        is_seeded = sampling.seed is not None and not is_greedy(sampling)
        self._may_check = self._must_check or (
            not is_seeded and could_pay(engine.info, engine.load.sequences + 1, self._length)
        )
        self._unsure = 0  # passes that left a token to the engine
        self._saved = 0.0
        self._guess: list[int] = []  # for the next pass
        self._costs: Costs | None = None  # of that pass, unless the row has asked for it

    async def generate(self) -> AsyncGenerator[Output, None]:
        """As `Engine.generate`."""
        if self._must_check and len(self._prompt) > MAX_SCORED_TOKENS:  # cached, it is not scored
            warming = await next_token(self._engine, self._prompt, self._sampling.after(0, 1))
            yield Output([], cached_tokens=warming.cached_tokens)
        self._choose_pass(interrupts=False)
        while True:
            guess = self._guess
            async with contextlib.aclosing(self._check(guess) if guess else self._write()) as part:
                async for output in part:
                    yield output
                    if output.ended_by:
                        return

    def _choose_pass(self, interrupts: bool) -> None:
        """`interrupts` is whether the engine is writing this choice now."""
        follower, engine = self._follower, self._engine
        written = len(follower.written)
        most = min(follower.ahead, self._sampling.max_tokens - written - 1, MAX_SCORED_TOKENS)
        self._guess, self._costs = [], None
        if self._must_check:
            self._guess = follower.guess(most)
        elif most and self._may_check:
            # Only a hint goes by the load, so that any other draft gives a seed one answer.
            sequences = engine.load.sequences + (not interrupts) if self._is_hint else 1
            length = self._sampling.num_virtual_tokens + len(self._prompt) + written
            if costs := costs_of(engine.info, sequences, length, interrupts):
                misses = follower.misses + self._unsure
                progress = DraftProgress(self._length, follower.hits, misses, self._saved)
                self._guess, self._costs = follower.guess(window_for(costs, progress, most)), costs

    async def _check(self, guess: list[int]) -> AsyncGenerator[Output, None]:
        follower, sampling = self._follower, self._sampling
        before = len(follower.written)
        checking = replace(
            sampling.after(before + len(guess), 1),
            written=before,
            prompt_logprobs=self._judge.alternatives,
            scored_tail=len(guess),
        )
        output = await next_token(self._engine, self._prompt + follower.written + guess, checking)
        yield Output([], cached_tokens=output.cached_tokens)
        accepted, token = 0, None
        for seen in output.prompt_logprobs:
            assert follower.at is not None
            barred = sampling.stop_token_ids if before + accepted < sampling.min_tokens else ()
            if (token := self._judge.verdict(follower.at, seen, barred)) is None:
                break
            yield (taken := self._take(token, [sorted(seen, key=lambda c: c[0] != token)]))
            if not taken.drafted:
                break
            accepted += 1
        if accepted == len(guess):
            yield self._take(output.token_ids[0], output.logprobs)
        else:
            self._must_check = False
            if self._has_threshold:
                follower.leave()
        if self._costs:
            gained = accepted - (token is None)  # where it is unsure, it gives no token
            cached = output.cached_tokens if self._is_hint else None
            self._saved += self._costs.saved_by(len(guess), gained, cached)
        if token is None:
            self._guess, self._unsure = [], self._unsure + 1
        else:
            self._choose_pass(interrupts=False)

    async def _write(self) -> AsyncGenerator[Output, None]:
        """Let the engine write, until the draft is worth a pass."""
        follower = self._follower
        streams = self._sampling.stream or (self._may_check and not follower.is_used_up)
        sampling = replace(self._sampling.after(len(follower.written)), stream=streams)
        plain = self._engine.generate(self._prompt + follower.written, sampling)
        async with contextlib.aclosing(plain) as outputs:
            async for output in outputs:
                if not streams:
                    yield replace(output, drafted=sum(map(self._follow, output.token_ids)))
                    continue
                yield Output([], cached_tokens=output.cached_tokens)
                for at, token in enumerate(output.token_ids, start=1):
                    yield self._take(token, output.logprobs[at - 1 : at])
                    # A seed's answer must not depend on how many tokens come together.
                    if at == len(output.token_ids) or not self._is_hint:
                        self._choose_pass(interrupts=True)
                        if self._guess:
                            return
        raise unfinished(self._engine)

    def _follow(self, token: int) -> bool:
        if not ((drafted := self._follower.take(token)) or self._rejoins):
            self._follower.leave()
        return drafted

    def _take(self, token: int, logprobs: list[Candidates]) -> Output:
        output, sampling = Output([token], drafted=self._follow(token)), self._sampling
        if sampling.logprobs is not None:
            output = replace(output, logprobs=logprobs)
        if token in sampling.stop_token_ids:
            return replace(output, ended_by="stop")
        if len(self._follower.written) == sampling.max_tokens:
            return replace(output, ended_by="length")
        return output
