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
from batchmill_workers.respond.acceptance import Judge

_WINDOW = 12  # tokens to check after a mistake; those after the next one are computed in vain
_LONGEST_PAUSE = 256


class Follower:
    """Keeps the output's place in the draft. It only moves forwards."""

    def __init__(self, draft: RowDraft) -> None:
        self._draft, self._ends = draft.ids, draft.ends
        self._passed = 0  # the draft's tokens up to its last accepted one
        self._may_skip = True
        self.written: list[int] = []
        self.at: int | None = 0  # None while the output has left the draft

    def guess(self, most: int) -> list[int]:
        return [] if self.at is None else self._draft[self.at : self.at + most]

    @property
    def is_used_up(self) -> bool:
        return len(self._draft) - self._passed <= (REJOINING_TOKENS if self.at is None else 0)

    def take(self, token: int) -> bool:
        """Returns whether it is the draft's next token."""
        self.written.append(token)
        if self.at is not None and self.guess(1) == [token]:
            self._passed = self.at = self.at + 1
            self._may_skip = True
            return True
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
        self._window = MAX_SCORED_TOKENS
        self._pause = 0  # tokens for the engine to write by itself before the next pass
        self._poor_passes = 0

    async def generate(self) -> AsyncGenerator[Output, None]:
        """As `Engine.generate`."""
        if len(self._prompt) > MAX_SCORED_TOKENS:  # then it is cached first, and so not scored
            warming = await next_token(self._engine, self._prompt, self._sampling.after(0, 1))
            yield Output([], cached_tokens=warming.cached_tokens)
        while True:
            room = self._sampling.max_tokens - len(self._follower.written) - 1
            guess = [] if self._pause else self._follower.guess(min(self._window, room))
            async with contextlib.aclosing(self._check(guess) if guess else self._write()) as part:
                async for output in part:
                    yield output
                    if output.ended_by:
                        return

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
            self._window = min(4 * self._window, MAX_SCORED_TOKENS)
            yield self._take(output.token_ids[0], output.logprobs)
        else:
            self._window = _WINDOW
        self._poor_passes = 0 if accepted > 1 else self._poor_passes + 1
        self._pause = max(min(2**self._poor_passes - 2, _LONGEST_PAUSE), token is None)
        if self._has_threshold and accepted < len(guess):
            follower.leave()

    async def _write(self) -> AsyncGenerator[Output, None]:
        """Let the engine write, until the draft is worth another pass."""
        follower = self._follower
        streams = self._sampling.stream or not follower.is_used_up
        sampling = replace(self._sampling.after(len(follower.written)), stream=streams)
        plain = self._engine.generate(self._prompt + follower.written, sampling)
        async with contextlib.aclosing(plain) as outputs:
            async for output in outputs:
                yield Output([], cached_tokens=output.cached_tokens)
                for at, token in enumerate(output.token_ids):
                    yield self._take(token, output.logprobs[at : at + 1])
                    self._pause = max(self._pause - 1, 0)
                    if not self._pause and len(follower.guess(2)) == 2:
                        return
        raise unfinished(self._engine)

    def _take(self, token: int, logprobs: list[Candidates]) -> Output:
        drafted, sampling = self._follower.take(token), self._sampling
        if not (drafted or self._rejoins):
            self._follower.leave()
        output = Output([token], drafted=drafted)
        if sampling.logprobs is not None:
            output = replace(output, logprobs=logprobs)
        if token in sampling.stop_token_ids:
            return replace(output, ended_by="stop")
        if len(self._follower.written) == sampling.max_tokens:
            return replace(output, ended_by="length")
        return output
