"""How large a row may be. Each check runs before the work that it bounds."""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from batchmill.protocol.errors import Refusal

MAX_ROW_CHARACTERS = 32 << 20  # several times the longest context there is
MAX_DEPTH = 128
MAX_VALUES = 2_000_000  # twice the token ids of a very long prompt
# Strings, keys, lists and objects cost far more time and memory than numbers do.
MAX_OBJECTS = 500_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NOT_BRACKETS = _NOT_STRUCTURE + b'",'
_UP_OR_DOWN = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NESTS = (dict, list, tuple)


def check_counts(characters: int = 0, values: int = 0, objects: int = 0, depth: int = 0) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise Refusal(f"the row is over {MAX_ROW_CHARACTERS:,} characters", status=413)
    if objects > MAX_OBJECTS:
        raise Refusal(f"the row has over {MAX_OBJECTS:,} strings, lists and objects", status=413)
    if values > MAX_VALUES:
        raise Refusal(f"the row has over {MAX_VALUES:,} values", status=413)
    if depth > MAX_DEPTH:
        raise Refusal(f"the row is nested more than {MAX_DEPTH} levels deep")


def detached(refusal: Refusal) -> Refusal:
    """A refusal that can be kept: its traceback and its cause would keep the whole row too."""
    refusal.__context__ = refusal.__cause__ = None
    return refusal.with_traceback(None)


def check_json(text: str) -> None:
    """Refuse JSON that is past a limit, without decoding it."""
    if len(text) <= MAX_OBJECTS and text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    check_counts(characters=len(text))
    marks = text.encode(errors="ignore")
    if b"\\" in marks:
        marks = marks.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = marks.translate(None, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    check_counts(objects=strings)
    marks = b"".join(marks.split(b'"')[::2])
    nests = marks.count(b"[") + marks.count(b"{")
    check_counts(values=marks.count(b",") + nests, objects=strings + nests)
    # Brackets that close more than was opened are malformed, so decoding stops there.
    brackets = marks.translate(None, b",")[: 2 * nests]
    check_counts(depth=max(depths_of(brackets, 0), default=0))


def check_value(value: object) -> None:
    """Refuse a program's own row before it is written as JSON, if that would be far too large."""
    characters = values = objects = depth = 0
    level: list[Any] = [value] if isinstance(value, _NESTS) else []
    while level:
        values += sum(map(len, level))
        objects += len(level)
        depth += 1
        check_counts(characters, values, objects, depth)
        nests, level = level, []
        for nest in nests:
            for each in nest.values() if isinstance(nest, dict) else nest:
                if isinstance(each, str):
                    characters += len(each)
                elif isinstance(each, _NESTS):
                    level.append(each)
    check_counts(characters)


def depths_of(outside_strings: bytes, start: int) -> Iterator[int]:
    """How deeply JSON is nested after each of its brackets."""
    steps = accumulate(
        array("b", outside_strings.translate(_UP_OR_DOWN, _NOT_BRACKETS)), initial=start
    )
    next(steps)
    return steps
