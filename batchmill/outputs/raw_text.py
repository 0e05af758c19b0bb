"""What a model wrote, cut into the parts that its message has and those that it lacks."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from batchmill.protocol import Choice

MAX_GAPS = 200  # in one field; the search for each may cross the whole text
MAX_SKIPS = 8  # of markers, in that search
_ANCHORS = (64, 16, 4, 1)  # characters to look for after a gap
_MARKUP = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")
_MARKUP_CHARACTERS = 43


class RawPart(Struct, frozen=True):
    kind: Literal["reasoning", "content", "tool_calls", "removed", "unknown"]
    text: str


def parts_of(raw: str, choice: Choice) -> list[RawPart]:
    """Their texts add up to `raw`. They are found by comparing, so they are only a guide."""
    thought = list(_spans(raw, choice.reasoning or "", []))
    said = list(_spans(raw, choice.content or "", thought))
    found = sum(end - start for start, end in thought + said)
    if found < len(choice.reasoning or "") + len(choice.content or ""):
        return [RawPart("unknown", raw)]
    names = [call["function"]["name"] for call in choice.tool_calls]
    kept = sorted([(*s, True) for s in thought] + [(*s, False) for s in said])
    parts, at = [], 0
    for start, end, is_thought in [*kept, (len(raw), len(raw), False)]:
        between = raw[at:start]
        is_call = any(name in between for name in names)
        parts.append(RawPart("tool_calls" if is_call else "removed", between))
        parts.append(RawPart("reasoning" if is_thought else "content", raw[max(at, start) : end]))
        at = max(at, end)
    return [part for part in parts if part.text]


def _spans(raw: str, text: str, taken: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Where `text` lies in `raw`, of which it is what some removals have left."""
    for start, end in taken:
        raw = raw[:start] + "\udc00" * (end - start) + raw[end:]  # no stored text has a surrogate
    at = 0
    for _ in range(MAX_GAPS):
        places = (_find(raw, text[:size], at) for size in (len(text), *_ANCHORS))
        if not text or (start := next((place for place in places if place >= 0), -1)) < 0:
            return
        size = _shared_start(raw[start : start + len(text)], text)
        yield start, (at := start + size)
        text = text[size:]


def _find(raw: str, anchor: str, at: int) -> int:
    """A few letters are also found inside a marker such as </think>, which is the last resort."""
    first = place = raw.find(anchor, at)
    for _ in range(MAX_SKIPS):
        if place < 0:
            break
        near = (max(0, place - _MARKUP_CHARACTERS), place + _MARKUP_CHARACTERS)
        around = (m.end() for m in _MARKUP.finditer(raw, *near) if m.start() < place < m.end())
        if (end := next(around, None)) is None:
            return place
        place = raw.find(anchor, end)
    return first


def _shared_start(one: str, other: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))
