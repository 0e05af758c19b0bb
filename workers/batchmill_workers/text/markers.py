"""What the markers of chat formats look like: which spellings pair up, and what they mean."""

import re
from collections.abc import Iterable

from batchmill_workers.text.spelling import Spellings

# A word in angle brackets or triangles, or in square brackets with bars or in capitals.
MARKER = re.compile(
    r"<[^<>\s]{1,60}>|◁[^▷\s]{1,40}▷"
    r"|\[/?[A-Z][A-Z_]{1,40}\]|\[(?:BEGIN|END) [A-Z ]{1,40}\]|\[\|\w{1,40}\|\]"
)

# The markup of formats that write a turn as messages on named channels.
CHANNEL, MESSAGE, START, END = "<|channel|>", "<|message|>", "<|start|>", "<|end|>"
CONSTRAIN = "<|constrain|>"
ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
RECIPIENT = " to=functions."

_ENDS = (("begin", "end"), ("start", "end"), ("open", "close"), ("prefix", "suffix"))
_EDGE = r"(?:begin|start|open|prefix)"
# The likeliest first: a section of calls holds single calls.
_CALL_WORDS = (
    r"(?:tool|function)_?calls(?:_section)?",
    r"(?:tool|function)_?call",
    r"tool_use|action",
    r"python_tag",
)
_THOUGHT_WORDS = (r"think|thinking", r"thoughts?|reasoning|reason|inner")
_HTML = re.compile(
    r"</?(?:[abipsu]|h[1-6]|t[dhr]|[ou]l|li|br|hr|em|su[bp]|div|img|pre|code|span|html|body|table"
    r"|tbody|thead|tfoot|strong|caption|blockquote|head|title|meta|link|style|script|header|footer"
    r"|main|nav|section|article|aside|figure|figcaption|iframe|form|input|label|button|select"
    r"|option|textarea|details|summary|small|mark|del|ins|d[dlt]|col|colgroup|svg|canvas)>"
)
_ANSWER_WORDS = (r"(?:final_)?(?:answer|response)",)


class Markers:
    """Picks the markers out of rendered text: added tokens, and whatever looks like one."""

    def __init__(self, added: set[str], special: set[str]) -> None:
        tokens = Spellings(text for text in added if text in special or MARKER.fullmatch(text))
        self._pattern = re.compile(f"{tokens.pattern.pattern}|{MARKER.pattern}")

    def within(self, text: str) -> list[str]:
        return [marker for marker in self._pattern.findall(text) if marker.strip()]

    def leading(self, text: str) -> str | None:
        found = self._pattern.match(text.lstrip())
        return found[0] if found else None


def closers_of(opener: str) -> list[str]:
    """The spellings that could close a marker, by the conventions in use."""
    found = [
        opener.replace(case(start), case(end))
        for start, end in _ENDS
        for case in (str.lower, str.upper)
        if case(start) in opener
    ]
    if parts := re.fullmatch(r"([<\[◁][|\uff5c]?)([^/].*)", opener):
        found.append(f"{parts[1]}/{parts[2]}")
    if opener.startswith("<|"):
        found.append(f"<{opener[2:-1]}|>" if opener[-2] != "|" else f"</|{opener[2:]}")
    return found


def closer_among(opener: str, spellings: Iterable[str]) -> str | None:
    known = set(spellings)
    return next((closer for closer in closers_of(opener) if closer in known), None)


def call_openers(spellings: Iterable[str]) -> list[str]:
    """The spellings that name the start of a tool call, the likeliest first."""
    return _named(spellings, _CALL_WORDS)


def thought_openers(spellings: Iterable[str]) -> list[str]:
    return _named(spellings, _THOUGHT_WORDS)


def is_html(spelling: str) -> bool:
    """Some vocabularies have a token for each of these, and an answer may well hold them."""
    return bool(_HTML.fullmatch(spelling))


def opens_answer(spelling: str) -> bool:
    return bool(_named([spelling], _ANSWER_WORDS))


def _named(spellings: Iterable[str], words: tuple[str, ...]) -> list[str]:
    names = {
        # In `<|name>` and `<name|>`, the second closes the first.
        text: text.strip("<>[]|\uff5c◁▷")
        .rpartition(":")[2]
        .lower()
        .replace("▁", "_")
        .replace(" ", "_")
        for text in sorted(spellings)
        if MARKER.fullmatch(text) and "/" not in text and (text[1] == "|" or text[-2] != "|")
    }
    patterns = [re.compile(rf"(?:{_EDGE}_(?:of_)?)?(?:{word})(?:_{_EDGE})?") for word in words]
    return [text for pattern in patterns for text, name in names.items() if pattern.fullmatch(name)]
