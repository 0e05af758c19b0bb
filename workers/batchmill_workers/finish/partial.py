"""What can be told of a message while it is still being written.

However the text goes on, `finish` gives a content, a reasoning and calls that start with these.
"""

from msgspec import Struct

from batchmill.protocol import ChatRequest
from batchmill_workers.finish.message import (
    answer_of,
    cleaned_calls,
    finishing_budget,
    reasoning_of,
    removed_by,
)
from batchmill_workers.model import Model
from batchmill_workers.profile import Span, find_stop, settled_spans, spans_of, stop_may_start
from batchmill_workers.text import sanitize, settled_clean, unescape
from batchmill_workers.toolcalls import FORCED_START, Call


class Settled(Struct, frozen=True):
    content: str
    reasoning: str
    calls: list[Call]


def settled(
    model: Model, request: ChatRequest, text: str, reasoning_open: bool, floor: int = 0
) -> Settled:
    """The arguments are those of `finish`."""
    text, spans = _settled_text(model, request, text.rstrip("\ufffd"), reasoning_open, floor)
    special = removed_by(model, request)

    def clean(piece: str) -> str:
        return unescape(sanitize(piece, special) if request.sanitize else piece)

    def so_far(piece: str) -> str:
        cleaned = unescape(settled_clean(piece, special) if request.sanitize else piece)
        return cleaned if cleaned.strip() else ""  # white space alone may turn out to be nothing

    said = answer_of(model, request, text, spans, False, set(), finishing_budget())
    content = so_far(said.text)
    if said.starts_with_call:
        content = content.lstrip()
    if request.callable_tools:
        content = content.rstrip()
    elif spans and spans[-1].wrapped:
        content = content.rstrip("\n")
    calls = cleaned_calls(said.calls, clean)
    return Settled(content, so_far(reasoning_of(text, spans)), calls)


def _settled_text(
    model: Model, request: ChatRequest, text: str, reasoning_open: bool, floor: int
) -> tuple[str, list[Span]]:
    """The text up to the first place where a marker, a stop string or a call may be starting."""
    profile, stops = model.profile, [*request.stops, *model.profile.stop]
    if not request.ignore_eos and (eos := model.eos.pattern.search(text, floor)):
        text = text[: eos.start()]
    while True:
        while (end := model.awaited.unfinished_from(text)) < len(text):  # one may start another
            text = text[:end]
        spans = spans_of(profile, request, text, reasoning_open)
        stop = find_stop(text, spans, stops, model.unbroken, floor)
        if stop is None and (stop := stop_may_start(text, spans, stops)) is None:
            break
        text = text[:stop]
    if not request.is_completion:
        spans = settled_spans(profile, text, spans)
    if request.callable_tools and (tool_format := model.tool_format_for(request)) and spans:
        last = spans[-1]
        if last.kind == "answer" and (last.end == len(text) or not profile.channels):
            answer = text[last.start : last.end]
            is_forced = FORCED_START.startswith(answer[: len(FORCED_START)])
            held = last.recipient or ((request.must_call or request.structure) and is_forced)
            end = last.start + tool_format.settled(answer)
            spans = spans[:-1] if held else [*spans[:-1], Span("answer", last.start, end)]
    return text, spans
