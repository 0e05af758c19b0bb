"""Closes a choice's reasoning once it has used its budget, and has the model answer from there."""

import contextlib
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from batchmill_workers.engines import Candidates, Engine, Output, Sampling
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.profile import split
from batchmill_workers.prompt import Plan
from batchmill_workers.text import MESSAGE

_CHARACTER_TOKENS = 4  # the most that one character takes


class ThinkingMeter:
    """Reads along with one generation. Where it cuts does not depend on how the tokens arrive."""

    def __init__(self, model: Model, tokenizer: Tokenizer, plan: Plan) -> None:
        assert model.profile.reasoning and model.profile.reasoning.close and plan.closing
        self._profile = profile = model.profile
        self._tokenizer = tokenizer
        self._plan = plan
        self._close = model.profile.reasoning.close
        self._after_close = plan.closing.text
        self._opener = MESSAGE if profile.channels else model.profile.reasoning.open
        self._next = self.budget = plan.request.thinking_token_budget  # the length to look at
        self.may_be_open = True

    def cut_point(self, ids: list[int]) -> int | None:
        """How many tokens to keep, once the reasoning has to end."""
        reach = len(self._opener.encode())
        while (count := self._next) <= len(ids):
            self._next += 1
            recent = ids[max(0, count - reach) : count]
            if not (self.may_be_open or self._opener in self._tokenizer.decode(recent)):
                continue
            if (used := self._used(ids[:count])) is None:
                continue
            if used >= self.budget:
                return count - (used - self.budget)
            self._next = count + self.budget - used
        return None

    def closing(self, ids: list[int]) -> list[int]:
        """The tokens that end the reasoning. The model may have begun to write them."""
        close, encode = self._close, self._tokenizer.encode
        recent = self._tokenizer.decode(ids[-len(close.encode()) :])
        for begun in range(len(close) - 1, 0, -1) if len(encode(close)) > 1 else ():
            if recent.endswith(close[:begun]):
                rest = encode(close[begun:] + self._after_close)
                if self._used(ids + rest) is None:
                    return rest
        return encode(close + self._after_close)

    def _used(self, ids: list[int]) -> int | None:
        """The tokens of reasoning so far, if it is under way and past its label."""
        text, tokens_before = self._tokenizer.decode_escaped(ids, self._plan.guided)
        spans = split(self._profile, text, self._plan.reasoning_open)
        self.may_be_open = bool(spans) and not spans[-1].closed
        label = self._profile.reasoning_label
        if not self.may_be_open or (label and label.startswith(text[spans[-1].start :].lstrip())):
            return None
        thoughts = [span for span in spans if span.kind == "reasoning"]
        edges = [tokens_before(at) for span in thoughts for at in (span.start, span.end)]
        return sum(edges[1::2]) - sum(edges[::2])


async def within_budget(
    engine: Engine, model: Model, tokenizer: Tokenizer, plan: Plan, sampling: Sampling
) -> AsyncGenerator[Output, None]:
    """As `Engine.generate`."""
    assert plan.closing
    meter = ThinkingMeter(model, tokenizer, plan)
    ids: list[int] = []
    logprobs: list[Candidates] = []
    sent, cut = 0, None
    thinking = engine.generate(plan.prompt, replace(sampling, stream=True))
    async with contextlib.aclosing(thinking) as outputs:
        async for output in outputs:
            ids += output.token_ids
            logprobs += output.logprobs
            end = len(ids)
            if (cut := meter.cut_point(ids[:-1] if output.ended_by else ids)) is not None:
                end = cut = _whole_characters(tokenizer, ids, sent, max(cut, sent))
            elif meter.may_be_open and not output.ended_by:
                end = max(sent, min(end, meter.budget - _CHARACTER_TOKENS), end - _CHARACTER_TOKENS)
            ended_by = output.ended_by if cut is None else None
            new = slice(sent, end)
            yield replace(output, token_ids=ids[new], logprobs=logprobs[new], ended_by=ended_by)
            sent = end
            if cut is not None:
                break
    if cut is None:
        return
    forced = meter.closing(ids[:cut])[: sampling.max_tokens - cut]
    written = ids[:cut] + forced
    is_full = len(written) == sampling.max_tokens
    certain = [] if sampling.logprobs is None else [[(token, 0.0, 1)] for token in forced]
    yield Output(forced, "length" if is_full else None, logprobs=certain)
    if not is_full:
        rest = replace(sampling.after(len(written)), structure=plan.closing.structure)
        async with contextlib.aclosing(engine.generate(plan.prompt + written, rest)) as outputs:
            async for output in outputs:
                yield output


def _whole_characters(tokenizer: Tokenizer, ids: list[int], least: int, cut: int) -> int:
    for end in range(cut, max(least, cut - _CHARACTER_TOKENS + 1) - 1, -1):
        if not tokenizer.decode(ids[:end]).endswith("\ufffd"):
            return end
    return cut
