"""Divides generated text into reasoning and answer, and finds where a stop ends it."""

import re
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from batchmill.protocol import ChatRequest
from batchmill_workers.profile.profile import THINK, Profile
from batchmill_workers.text import (
    CHANNEL,
    END,
    ESCAPE,
    MESSAGE,
    START,
    Spellings,
    opens_answer,
    unescape,
)

_SPACE = re.compile(r"\s*")
_NEWLINES = re.compile(r"[\r\n]*")
_MARKUP = re.compile("|".join(map(re.escape, (CHANNEL, MESSAGE, START, END))))
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_HEADER = re.compile(
    r"(?s)(?!.{200})\s*\w*(?:\s+to?|\s*to=[^\s<]*)?(?:\s*<\|constrain\|>\s*\w*|\s+json|\s+code)?\s*"
)
_ADDRESS = re.compile(r"\s*+(?:to=[^\s<]*\s*)?")
_ADDRESS_SO_FAR = re.compile(r"\s*+(?:to?|to=[^\s<]*\s*)?")
_LONGEST_HEADER = 200


class Span(Struct, frozen=True):
    """A stretch of the text. Whatever lies between spans is markup."""

    kind: Literal["reasoning", "answer"]
    start: int
    end: int
    closed: bool = True  # False for reasoning that nothing has ended
    recipient: str | None = None  # the function that a channel's message is addressed to
    wrapped: bool = False  # whether markup may end it, and take the line breaks before with it


def opens_reasoning(profile: Profile, ending: str) -> bool:
    """Whether the assistant's turn, as far as a prompt holds it, stops inside reasoning."""
    pair = profile.reasoning
    if pair is None or pair.close is None:
        return False
    return (
        ending.rfind(pair.open) > ending.rfind(pair.close)
        if pair.open
        else pair.close not in ending
    )


def split(
    profile: Profile, text: str, reasoning_open: bool, request: ChatRequest | None = None
) -> list[Span]:
    if profile.channels:
        return _channels(text, reasoning_open)
    pair, start = profile.reasoning, _skip(_SPACE, text, 0)
    is_unshown = profile.unshown_reasoning and text.startswith(profile.unshown_reasoning, start)
    if is_unshown and not asks_for(request, THINK.open):
        pair = THINK
    if pair is None or pair.close is None:
        return [_answer(profile, text, 0, request)]
    if pair.open and text.startswith(pair.open, start):
        start += len(pair.open)
        label = re.compile(rf"\s*{re.escape(profile.reasoning_label)}(?:\n|\Z)").match(text, start)
        start = label.end() if label and profile.reasoning_label else start
    elif reasoning_open:
        start = 0
    elif pair.is_matched and text.startswith(pair.close, start):  # so it says that it has none
        return [_answer(profile, text, _skip(_NEWLINES, text, start + len(pair.close)), request)]
    else:
        return [_answer(profile, text, 0, request)]
    end = text.find(pair.close, start)
    if profile.tool_call and opens_answer(pair.close):  # which a turn of calls need not have
        call = text.find(profile.tool_call.open, start, None if end < 0 else end)
        if call >= 0:
            return [Span("reasoning", start, call), _answer(profile, text, call, request)]
    if end < 0:
        return [Span("reasoning", start, len(text), closed=False)]
    answer = _skip(_NEWLINES, text, end + len(pair.close))
    return [Span("reasoning", start, end), _answer(profile, text, answer, request)]


def spans_of(profile: Profile, request: ChatRequest, text: str, reasoning_open: bool) -> list[Span]:
    """A text completion is no turn of a chat, so all of it is the answer."""
    if request.is_completion:
        return [Span("answer", 0, len(text))]
    return split(profile, text, reasoning_open, request)


def asks_for(request: ChatRequest | None, tag: str) -> bool:
    """Whether the row's own text or form has this tag, so that in its answer it is no markup."""
    if request is None:
        return False
    if (wanted := request.structure) and wanted.json is None and not wanted.json_object:
        return True
    spellings = (tag.replace("/", "", 1), tag[:1] + "/" + tag[1:].lstrip("/"))
    # An earlier answer may hold the model's own delimiters, but a wrapper only as an example.
    is_wrapper = opens_answer(spellings[0])
    texts = [m.text for m in request.messages if is_wrapper or m.role != "assistant"]
    named = [f"{spellings[0].strip('<>')} tag"] * is_wrapper
    return any(each in text for text in [*texts, *request.stops] for each in (*spellings, *named))


def find_stop(
    text: str,
    spans: list[Span],
    stops: list[str],
    special: Spellings,
    floor: int = 0,
    included: Collection[str] = (),
) -> int | None:
    """Where the earliest stop string outside reasoning starts, if it ends after `floor`.

    A stop can hold a token of markup, but does not match a part of one. For a stop that is
    `included` in the text, this is where it ends.
    """
    for span in spans:
        if not stops or span.kind != "answer" or span.end <= floor:
            continue
        escaped = text[span.start : span.end]
        answer, inside = unescape(escaped), _inside_tokens(escaped, special)
        least = len(unescape(text[span.start : floor]))
        hits = []
        for stop in stops:
            at = answer.find(stop, max(0, least - len(stop) + 1))
            while at >= 0 and (at in inside or at + len(stop) in inside):
                at = answer.find(stop, at + 1)
            if at >= 0:
                hits.append((at, at + len(stop) if stop in included else at))
        if hits:
            return span.start + _with_escapes(escaped, min(hits)[1])
    return None


def stop_may_start(text: str, spans: list[Span], stops: list[str]) -> int | None:
    """Where the answer ends in the start of a stop string."""
    if not stops or not spans or (span := spans[-1]).kind != "answer":
        return None
    escaped = text[span.start : span.end]
    answer = unescape(escaped)
    first = len(answer)
    for stop in stops:
        at = answer.find(stop[0], max(0, len(answer) - len(stop) + 1), first)
        while at >= 0 and not stop.startswith(answer[at:]):
            at = answer.find(stop[0], at + 1, first)
        first = at if at >= 0 else first
    return span.start + _with_escapes(escaped, first) if first < len(answer) else None


def settled_spans(profile: Profile, text: str, spans: list[Span]) -> list[Span]:
    """Without a last span that more text could show to be a label or a header."""
    if not spans or (last := spans[-1]).end < len(text):
        return spans
    tail = text[last.start :]
    if profile.channels:
        before = text[: last.start]
        in_header = before.endswith((START, CHANNEL)) and len(tail) < _LONGEST_HEADER
        in_body = last.kind == "reasoning" or before.endswith(MESSAGE)
        return (
            spans[:-1] if in_header or (not in_body and _ADDRESS_SO_FAR.fullmatch(tail)) else spans
        )
    is_label = last.kind == "reasoning" and profile.reasoning_label.startswith(tail.lstrip())
    return spans[:-1] if is_label else spans


def _inside_tokens(escaped: str, special: Spellings) -> set[int]:
    """The offsets in the plain text that would cut a token in two."""
    inside: set[int] = set()
    start = 0
    for piece in escaped.split(ESCAPE):
        for token in special.pattern.finditer(piece):
            inside.update(range(start + token.start() + 1, start + token.end()))
        start += len(piece)
    return inside


def _answer(profile: Profile, text: str, start: int, request: ChatRequest | None) -> Span:
    """The rest of the text, without the markup that an answer is wrapped in."""
    wrapping, end = profile.wrapping, len(text)
    ends = [wrapping.end] if wrapping.end else []
    for markup in wrapping.starts:
        if text.startswith(markup, at := _skip(_SPACE, text, start)):
            start = _skip(_NEWLINES, text, at + len(markup))
            break
    for opener, closer in wrapping.wrappers:
        if text.startswith(opener, at := _skip(_SPACE, text, start)) and not asks_for(
            request, opener
        ):
            start = _skip(_NEWLINES, text, at + len(opener))
            ends.append(closer)
            break
    for markup in ends:
        if (rest := text[start:end].rstrip()).endswith(markup):
            end = start + len(rest.removesuffix(markup).rstrip("\n"))
    return Span("answer", start, end, wrapped=bool(ends))


def _with_escapes(escaped: str, offset: int) -> int:
    """Translate an offset in the plain text."""
    at = escaped.find(ESCAPE)
    while 0 <= at < offset:
        offset += len(ESCAPE)
        at = escaped.find(ESCAPE, at + len(ESCAPE))
    return offset


def _channels(text: str, reasoning_open: bool) -> list[Span]:
    """Each message is a header, MESSAGE, a body and END. The prompt holds the first START."""
    spans = []
    header: str | None = "analysis" if reasoning_open else None  # set while in a body
    pending: str | None = None  # set while in a header
    at = 0
    for mark in [*_MARKUP.finditer(text), None]:
        end = mark.start() if mark else len(text)
        if header is not None:
            recipient = _RECIPIENT.search(header)
            if recipient:
                spans.append(Span("answer", at, end, recipient=recipient[1]))
            elif "analysis" in header.split():
                spans.append(Span("reasoning", at, end, closed=mark is not None))
            else:
                spans.append(Span("answer", at, end))
            header = None
        elif (
            pending is not None
            and _HEADER.fullmatch(text, at, end)
            and not (mark and mark[0] == END)
        ):
            pending += f" {text[at:end]}"
        elif _ADDRESS.fullmatch(text, at, end):
            pending = text[at:end]
        else:
            spans.append(Span("answer", at, end))  # text with no header is still the model's
        if mark is None:
            break
        if mark[0] == MESSAGE:
            header, pending = pending or "", None
        else:
            pending = {END: None, START: "", CHANNEL: pending or ""}[mark[0]]
        at = mark.end()
    return spans


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
