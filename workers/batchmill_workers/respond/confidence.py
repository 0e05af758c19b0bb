"""The probability that a model, held to a field's allowed values, writes the one that it wrote.

The engine reports log probabilities after the grammar has ruled tokens out. So each token of the
value shares the probability out among the values that are still possible.
"""

import asyncio
import bisect
import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import WHOLE_ANSWER, Refusal
from batchmill_workers.engines import Candidates, Engine, next_token, tags
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.prompt import END, ClosedSet, Plan
from batchmill_workers.text import MESSAGE

# A token that was not written, and could still lead to several values, is followed if it has so
# much of the probability. Otherwise it is left out, and the others share its part.
WORTH_FOLLOWING = 0.005
MAX_FOLLOWED = 16  # for one choice; each is a sequence of one token
_MAX_ENDINGS = 256

_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*', re.DOTALL)
_AFTER_VALUE = {"type": "regex", "pattern": r"([ \n\r\t,}][\s\S]*)?"}
_skip_value = json.JSONDecoder(strict=False, parse_int=str, parse_float=str).raw_decode


class _Fork(Struct, frozen=True):
    """A position on the way to a value."""

    values: ClosedSet
    chosen: int  # its place among the spellings
    ids: list[int]  # the choice's tokens so far
    lead: bytes  # what the next token must have before the value may start
    before: bytes  # the text so far, from where the value may start
    weight: float  # the probability of getting here


class ConfidenceMeter:
    """For one choice, from its tokens and their `logprobs`."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        plan: Plan,
        ids: list[int],
        logprobs: list[Candidates],
    ) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._plan = plan
        self._ids = ids
        self._logprobs = logprobs
        pieces = list(map(self._bytes_of, ids))
        self._text = b"".join(pieces)
        self._starts = [0, *itertools.accumulate(map(len, pieces))]
        self._followed = 0

    async def measure(self, model: Model) -> dict[str, float | None]:
        """A field that a whole answer leaves out is left out here. One that was cut off is None."""
        closed = self._plan.closed
        assert closed
        start = _answer_start(model, self._plan, self._text)
        places = dict(_keys_in(self._text, start)) if closed.in_object else {WHOLE_ANSWER: start}
        is_whole = closed.in_object and bool(places) and self._text.endswith(END)
        return {
            name: await self._of_value(values, places[name]) if name in places else None
            for name, values in closed.sets.items()
            if name in places or not is_whole
        }

    async def _of_value(self, values: ClosedSet, start: int) -> float | None:
        # A stop string or the limit can end an answer just after its value, with no EOS.
        begun = values.starting_with(values.spelled(self._text[start:]))
        if len(begun) != 1 or start >= len(self._text):
            return None
        chosen, total, weight = begun[0], 0.0, 1.0
        first = max(bisect.bisect_right(self._starts, start - 1) - 1, 0)
        for at in range(first, len(self._ids)):
            lead = self._text[self._starts[at] : start]
            before = self._text[start : self._starts[at]]
            written = values.spelled(self._text[start : self._starts[at + 1]])
            step = _Fork(values, chosen, self._ids[:at], lead, before, weight)
            gained, going_on = await self._shares(step, self._logprobs[at], written)
            total, weight = total + weight * gained, weight * going_on
            if not weight:
                break
        return round(min(total + weight, 1.0), 6)

    async def _shares(
        self, step: _Fork, candidates: Candidates, written: bytes | None
    ) -> tuple[float, float]:
        """The probability that a position gives to the chosen value, and to going on as `written`.

        Tokens that are too unlikely to be among the candidates count for other values.
        """
        values, gained, going_on, left_out = step.values, 0.0, 0.0, 0.0
        for token, logprob, _ in candidates:
            share, piece = math.exp(logprob), self._bytes_of(token)
            text = step.before + piece[len(step.lead) :]
            spelled = values.spelled(text)
            possible = values.starting_with(spelled)
            if not possible or not piece.startswith(step.lead):
                left_out += share  # it writes another field, or what only comes before this one
            elif step.chosen not in possible:
                continue
            elif len(possible) == 1:
                gained += share
            elif spelled == written:
                going_on += share
            elif (found := await self._follow(step, token, text, step.weight * share)) is None:
                left_out += share
            else:
                gained += share * found
        rest = max(1 - left_out, gained + going_on, 1e-30)
        return gained / rest, going_on / rest

    async def _follow(self, step: _Fork, token: int, text: bytes, weight: float) -> float | None:
        """The chosen value's probability after another token than the one that was written."""
        values, plan, info = step.values, self._plan, self._engine.info
        spelled, ids = values.spelled(text), [*step.ids, token]
        possible = values.starting_with(spelled)
        length = plan.prompt_tokens + len(ids)
        if (
            weight < WORTH_FOLLOWING
            or self._followed == MAX_FOLLOWED
            or len(possible) > min(_MAX_ENDINGS, len(values.spellings) - 1)  # it decides nothing
            or length >= info.max_model_len
        ):
            return None
        self._followed += 1
        with suppress(UnicodeError, Refusal):  # the token may end inside a character
            endings = [values.spellings[at][len(spelled) : -1].decode() for at in possible]
            rest = tags.either(*(tags.text(ending) for ending in endings if ending))
            rest = rest if all(endings) else tags.optional(rest)
            rest = tags.series(rest, _AFTER_VALUE) if values.is_json else rest
            sampling = replace(
                plan.sampling.after(len(ids), 1), structure=tags.structural_tag(rest)
            )
            if info.admit:
                sampling = await asyncio.to_thread(info.admit, sampling, "return_confidence")
            output = await next_token(self._engine, plan.prompt + ids, sampling)
            further = _Fork(values, step.chosen, ids, b"", text, weight)
            return (await self._shares(further, output.logprobs[0], None))[0]
        return None

    def _bytes_of(self, token: int) -> bytes:
        is_stop = token in self._plan.sampling.stop_token_ids
        return END if is_stop else self._tokenizer.token_bytes(token)


def _answer_start(model: Model, plan: Plan, text: bytes) -> int:
    """Past any reasoning, as the row's grammar has it. The text's length if that never closes."""
    pair = model.profile.reasoning
    if not (plan.guided and pair and pair.close):
        return 0
    if model.profile.channels:
        mark = f"final{MESSAGE}".encode()
    elif plan.reasoning_open or text.lstrip().startswith(pair.open.encode()):
        mark = pair.close.encode()
    else:
        return 0
    return len(text) - len(text.partition(mark)[2])


def _keys_in(text: bytes, at: int) -> Iterator[tuple[str, int]]:
    """The top-level keys of a JSON object that may be cut short, each with the place of its end."""
    same_places = text.decode("latin-1")
    with suppress(ValueError, RecursionError):
        while key := _KEY.match(same_places, at):
            yield json.loads(key[1].encode("latin-1")), key.end(1)
            at = _skip_value(same_places, key.end())[1]
