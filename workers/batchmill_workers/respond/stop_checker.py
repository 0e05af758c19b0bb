"""Ends a generation early, at a stop string or in a loop."""

import bisect

from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.profile import find_stop, spans_of
from batchmill_workers.prompt import Plan
from batchmill_workers.text import is_looping

_LOOP_CHECK_TOKENS = 32
_LOOP_WINDOW_TOKENS = 4096


def floor_of(tokenizer: Tokenizer, plan: Plan, said: list[int]) -> int:
    """The characters of the first `min_tokens`."""
    least = said[: plan.request.min_tokens]
    return len(tokenizer.decode_escaped(least, plan.guided)[0]) if least else 0


class StopChecker:
    """Reads along with one generation. Where it stops does not depend on how the tokens arrive."""

    def __init__(self, model: Model, tokenizer: Tokenizer, plan: Plan) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._plan = plan
        self._request = request = plan.request
        self._stops = [*request.stops, *model.profile.stop]
        self._ends = [] if request.ignore_eos else model.profile.eos_without_id
        # Stop strings sleep during reasoning, so only its end is worth a closer look.
        self._awaited = [*self._stops, *self._ends]
        self._seen = 0

    @property
    def needed(self) -> bool:
        return bool(self._awaited) or self._request.stop_on_repetition

    def stop_point(self, ids: list[int]) -> tuple[int, str] | None:
        """How many tokens to keep and why, once the generation should end."""
        seen, self._seen = self._seen, len(ids)
        stop_point = None
        reach = max((len(text.encode()) for text in self._awaited), default=0)
        recent = self._tokenizer.decode(ids[max(0, seen - reach) :]) if reach else ""
        if any(text in recent for text in self._awaited) and self._stopped(ids):
            counts = range(seen + 1, len(ids))
            early = bisect.bisect_left(counts, True, key=lambda count: self._stopped(ids[:count]))
            stop_point = seen + 1 + early, "stop"
        if self._request.stop_on_repetition:
            first = max(seen, self._request.min_tokens - 1) // _LOOP_CHECK_TOKENS + 1
            last = stop_point[0] - 1 if stop_point else len(ids)
            for count in range(first * _LOOP_CHECK_TOKENS, last + 1, _LOOP_CHECK_TOKENS):
                window = ids[max(0, count - _LOOP_WINDOW_TOKENS) : count]
                if is_looping(self._tokenizer.decode(window)):
                    return count, "repetition"
        return stop_point

    def _stopped(self, ids: list[int]) -> bool:
        if len(ids) <= self._request.min_tokens:
            return False
        profile = self._model.profile
        text, _ = self._tokenizer.decode_escaped(ids, self._plan.guided)
        floor = floor_of(self._tokenizer, self._plan, ids)
        if any(end in text[floor:] for end in self._ends):
            return True
        spans = spans_of(profile, self._request, text, self._plan.reasoning_open)
        self._awaited = [*self._stops, *self._ends]
        if (pair := profile.reasoning) and pair.close and not self._request.is_completion:
            if spans and not spans[-1].closed:
                calls = [profile.tool_call.open] if profile.tool_call else []
                self._awaited = [pair.close, *calls, *self._ends]
            elif pair.open.startswith(text.lstrip()):
                return False  # this may yet turn out to be the start of reasoning
        return find_stop(text, spans, self._stops, self._model.unbroken, floor) is not None
