"""Tool calls, and what every format of them can do."""

import json
import math
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from batchmill.protocol import Function, excerpt

# Each failed attempt may read to the end of the text, so their number is bounded.
MAX_FAILURES = 64
_MAX_DEPTH = 100
_SCALARS = (str, int, float, type(None))


class Call(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    id: str | None = None  # if the model wrote one
    lossy: bool = False  # whether the model wrote more than these hold


class Repeating(dict[str, Any]):
    """An object that was written with a key twice. It has the last value."""


class Block(Struct, frozen=True):
    """A stretch of the answer that is meant as calls. With none, it is cut or malformed."""

    start: int
    end: int
    calls: list[Call] = []


class ToolFormat(Protocol):
    @property
    def name(self) -> str: ...

    def read(self, answer: str, tools: list[Function], cut: bool) -> list[Block]:
        """The blocks in an answer, in order. `cut` says that the limit ended it."""

    def settled(self, answer: str) -> int:
        """How much of an unfinished answer will be read as it is now, whatever follows."""

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any] | None:
        """An xgrammar format for one call or several, if the format has one."""


@runtime_checkable
class WritesCalls(Protocol):
    def write(self, calls: list[Call]) -> str:
        """Calls as text, for a template that does not write them itself."""


def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    return found if len(found) == len(pairs) else Repeating(found)


def repeats_a_key(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Repeating) or any(map(repeats_a_key, inner))


def finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{excerpt(text)} is not a finite number")
    return number


# Not strict, because models put raw line breaks inside strings.
DECODER = json.JSONDecoder(
    strict=False, parse_constant=finite, parse_float=finite, object_pairs_hook=object_of
)


def as_arguments(value: Any) -> dict[str, Any] | None:
    """Arguments from an object, from JSON text or from nothing; None if they are malformed."""
    if isinstance(value, str):
        try:
            value = DECODER.decode(value) if value.strip() else {}
        except (ValueError, RecursionError):
            return None
    elif value is None:
        value = {}
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = (v.values() if isinstance(v, dict) else v for v in level)
        level = [v for values in nested if not isinstance(values, _SCALARS) for v in values]
        if not level:
            return value if isinstance(value, dict) else None
    return None
