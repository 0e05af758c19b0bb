"""Learns how a template writes calls, by comparing its renderings of a few known ones.

Calls are `open head ARGUMENTS tail (separator head ARGUMENTS tail)* close`. Each part is literal
text, with slots for the function's name, the call's id and its number.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from batchmill_workers.profile import ARGUMENTS, COUNT_KEY, FUNCTION, KEY, VALUE, CallSamples
from batchmill_workers.toolcalls.calls import DECODER

# Slots, as characters that no template writes.
NAME, ID, NUMBER, SLOT_KEY, TYPE = map(chr, range(0xE000, 0xE005))
PIECE = re.compile(r"<[^<>\s\ue000-\ue004]+>|\[/?[A-Z_]+\]|[A-Za-z_]+(?:\.(?=\ue000))?|\S")
PLAIN_NAME = r"[\w./-]{1,200}+"
ANY_NAME = rf"{PLAIN_NAME}(?:[ :@&+]{{1,3}}+{PLAIN_NAME}){{0,12}}"

_PYTHON = re.compile(rf"(?<={FUNCTION})\({COUNT_KEY} ?=[^()]*\)")
_QUOTED = re.compile(rf"\{{{COUNT_KEY}:[^,]+,{KEY}:(<[^<>]+>){VALUE}\1\}}")
_DIGITS = re.compile(r"(?<![\w.])[0-9]+(?![\w.])")


class TaggedArguments(Struct, frozen=True):
    """Each argument is `before VALUE after`, with its key and perhaps its type in `before`."""

    before: str
    after: str
    text_type: str = ""  # what stands for a string in the slot `TYPE`
    other_type: str = ""  # and for a number; the reader takes any other word alike
    has_cdata: bool = False


class QuotedArguments(Struct, frozen=True):
    """Like JSON, with bare keys, and with a token on each side of a text that escapes nothing."""

    quote: str


ArgumentsForm = Literal["json", "python"] | TaggedArguments | QuotedArguments


class CallSyntax(Struct, frozen=True):
    open: str
    head: str
    arguments: ArgumentsForm
    tail: str
    separator: str | None  # None if the template writes only one call
    close: str


def learn_syntax(samples: CallSamples) -> CallSyntax | None:
    one, two = samples.one, samples.two
    arguments: ArgumentsForm
    if spans := _json_spans(one):
        arguments, (start, end), pair = "json", spans[0], _json_spans(two)
    elif found := _PYTHON.search(one):
        arguments, (start, end) = "python", found.span()
        pair = [each.span() for each in _PYTHON.finditer(two)]
    elif found := _QUOTED.search(one):
        arguments, (start, end) = QuotedArguments(found[1]), found.span()
        pair = [each.span() for each in _QUOTED.finditer(two)]
    elif tagged := _tagged(samples):
        arguments, start, end = tagged
        starts = [each.start() for each in re.finditer(re.escape(one[start:end]), two)]
        pair = [(at, at + end - start) for at in starts]
    else:
        return None
    before, after = (_with_slots(text, samples.ids) for text in (one[:start], one[end:]))
    if NAME not in before:
        return None
    if len(pair) != 2:
        return CallSyntax("", before, arguments, after, None, "")
    after = _with_slots(two[pair[1][1] :], samples.ids)  # some templates close only several calls
    between = _with_slots(two[pair[0][1] : pair[1][0]], samples.ids)
    tail, at_close = _common_start(between, after)
    head = _common_end(between[tail:], before)
    separator = between[tail : len(between) - head[0]]
    at_head = len(before) - head[1]
    return CallSyntax(
        before[:at_head], before[at_head:], arguments, after[:at_close], separator, after[at_close:]
    )


def _json_spans(text: str) -> list[tuple[int, int]]:
    spans = []
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = DECODER.raw_decode(text, brace.start())
            spans += [(brace.start(), end)] * (value == ARGUMENTS)
    return spans


def _tagged(samples: CallSamples) -> tuple[TaggedArguments, int, int] | None:
    """Also where the arguments lie. They are what a call with none lacks."""
    one = samples.one
    start, of_none = _common_start(one, samples.no_arguments)
    end = len(one) - _common_end(one[start:], samples.no_arguments[of_none:])[0]
    first, has_count, rest = one[start:end].partition(COUNT_KEY)
    of_count, _, rest = rest.partition(str(ARGUMENTS[COUNT_KEY]))
    of_text, has_value, after = rest.partition(KEY)[2].partition(VALUE)
    if not (has_count and has_value and after.strip()):
        return None
    text_type = other_type = ""
    if of_text != of_count:
        same, ending = _common_start(of_text, of_count)[0], _common_end(of_text, of_count)[0]
        text_type = of_text[same : len(of_text) - ending]
        other_type = of_count[same : len(of_count) - ending].strip()
        of_text = of_text[:same] + TYPE + of_text[len(of_text) - ending :]
    before, after = first + SLOT_KEY + of_text, after.replace(KEY, SLOT_KEY)
    # What starts every tag, a call with no arguments has too. It belongs to the tag that it starts.
    prefix, is_tag, _ = after.partition("</")
    if is_tag and prefix.strip() and after.endswith(prefix):
        before, after = prefix + before, after.removesuffix(prefix)
        start, end = start - len(prefix), end - len(prefix)
    return (
        TaggedArguments(before, after, text_type.strip(), other_type, samples.has_cdata),
        start,
        end,
    )


def _with_slots(text: str, ids: Sequence[str]) -> str:
    for each in ids:
        text = text if FUNCTION in each else text.replace(each, ID)
    return _DIGITS.sub(NUMBER, text.replace(FUNCTION, NAME))


def _common_start(one: str, other: str) -> tuple[int, int]:
    """Where it ends in each. They are compared piece by piece, whatever the spacing."""
    ends = 0, 0
    for a, b in zip(PIECE.finditer(one), PIECE.finditer(other), strict=False):
        if a[0] != b[0]:
            break
        ends = a.end(), b.end()
    return ends


def _common_end(one: str, other: str) -> tuple[int, int]:
    """How long it is in each."""
    lengths = 0, 0
    for a, b in zip([*PIECE.finditer(one)][::-1], [*PIECE.finditer(other)][::-1], strict=False):
        if a[0] != b[0]:
            break
        lengths = len(one) - a.start(), len(other) - b.start()
    return lengths


def pattern_of(literal: str) -> str:
    """Takes any spacing between its pieces. A slot that comes twice must agree with itself."""
    slots = {
        NAME: ANY_NAME,
        SLOT_KEY: r'[^<>"\n]{1,200}+',
        ID: r"[\w.:-]{1,200}+",
        NUMBER: "[0-9]{1,9}+",
        TYPE: r"\w{1,20}+",
    }
    groups = {NAME: "name", SLOT_KEY: "key", ID: "id", TYPE: "type"}
    parts, seen = [], set()
    for piece in PIECE.findall(literal):
        if piece in seen:
            parts.append(f"(?P={groups[piece]})")
        elif piece in groups:
            seen.add(piece)
            parts.append(f"(?P<{groups[piece]}>{slots[piece]})")
        elif piece.endswith(".") and piece != ".":  # a namespace, which models may leave out
            parts.append(f"(?:{re.escape(piece)})?+")
        else:
            parts.append(slots.get(piece) or re.escape(piece))
    return r"\s*+".join(parts)


def unnamed(literal: str) -> str:
    """A pattern that can stand beside others, since it has no groups."""
    return re.sub(r"\(\?P=\w+\)", r'[^<>"\\n]+?', re.sub(r"\(\?P<\w+>", "(?:", pattern_of(literal)))
