"""Reading a schema's `pattern` into a tree that matches at least the texts that it does."""

import functools
import re
import sys
from typing import Any

import regex  # type: ignore[import-untyped]
from msgspec import Struct

from batchmill.protocol import excerpt
from batchmill_workers.json_grammar.rules import BadSchema

Ranges = tuple[tuple[int, int], ...]  # of code points, each with its first and its last

ANY: Ranges = ((0, sys.maxunicode),)

_CLASS = r"\[\^\]|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]"
_PIECE = re.compile(
    rf"""(?P<open>\((?:\?(?:[:=!>]|<[=!]|P?<\w+>)|(?![?*])))
    |(?P<close>\))|(?P<bar>\|)
    |(?P<count>(?:[*+?]|\{{(?:\d+,?\d*|,\d*)\}})[?+]?)
    |(?P<start>\^|\\A)|(?P<end>\$|\\[Zz])|(?P<edge>\\[bB])
    |(?P<one>{_CLASS}|\\[pPN]\{{[^}}]*\}}|\\[pP]\w|\\x\w\w|\\u\w{{4}}|\\U\w{{8}}
        |\\0[0-7]{{0,2}}|\\[dDsSwWafnrtv]|\\[\W_]|[^\\(\[])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_FLAGS = re.compile(r"\(\?[aisu]+\)")
_ESCAPE = re.compile(
    r"\\u\{(?P<braced>[0-9a-fA-F]{1,6})\}|\\k<(?P<group>\w+)>|\\c(?P<control>[A-Za-z])"
    r"|\\u(?P<high>[dD][89abAB][0-9a-fA-F]{2})\\u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})|\\.",
    re.DOTALL,
)
_OUTSIDE_CLASSES = re.compile(rf"\\.|{_CLASS}|\$", re.DOTALL)
_MULTILINE = re.compile(r"\(\?[a-zA-Z]*m")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class OneOf(Struct, frozen=True):
    ranges: Ranges


class Branches(Struct, frozen=True):
    each: list[list["Tree"]]  # every branch is a series


class Repeat(Struct, frozen=True):
    part: "Tree"
    least: int
    most: int | None


Tree = OneOf | Branches | Repeat | str  # a text is "start" or "end", for an anchor

ANY_TEXT = Repeat(OneOf(ANY), 0, None)
_NOTHING = Branches([[]])


@functools.lru_cache(256)
def python_pattern(pattern: str) -> str:
    """JSON Schema's patterns are JavaScript's, where `$` does not match before a last newline."""
    spelled = {"[^]": r"[\s\S]", "$": "$" if _MULTILINE.search(pattern) else r"\Z"}
    pattern = _ESCAPE.sub(_python_escape, pattern)
    return _OUTSIDE_CLASSES.sub(lambda found: spelled.get(found[0], found[0]), pattern)


def _python_escape(found: re.Match[str]) -> str:
    if found["group"]:
        return f"(?P={found['group']})"
    if found["braced"]:
        code = int(found["braced"], 16)
    elif found["control"]:
        code = ord(found["control"]) % 32
    elif found["high"]:
        code = ord(bytes.fromhex(found["high"] + found["low"]).decode("utf-16-be"))
    else:
        return found[0]
    return f"\\U{code:08x}"


def tree_of(pattern: str) -> Tree:
    """It may match anywhere in a text. What is not regular, such as a lookahead, is left open."""
    source = python_pattern(pattern)
    try:
        regex.compile(source, cache_pattern=False)
    except (regex.error, OverflowError) as error:
        raise BadSchema(f"the pattern {excerpt(pattern)!r} is malformed: {error}") from None
    flags = found[0] if (found := _FLAGS.match(source)) else ""
    at, groups = len(flags), list[tuple[str, list[list[Tree]]]]([("(", [[]])])
    while at < len(source):
        if (piece := _PIECE.match(source, at)) is None:
            return ANY_TEXT
        at, kind, branches = piece.end(), piece.lastgroup, groups[-1][1]
        if kind == "open":
            groups.append((piece[0], [[]]))
        elif kind == "close":
            looks_around = groups.pop()[0].endswith(("=", "!"))
            groups[-1][1][-1].append(_NOTHING if looks_around else Branches(branches))
        elif kind == "bar":
            branches.append([])
        elif kind == "count":
            branches[-1].append(Repeat(branches[-1].pop(), *_bounds(piece[0])))
        elif kind == "one":
            branches[-1].append(OneOf(_ranges_of(flags, piece[0])))
        else:
            branches[-1].append(_NOTHING if kind == "edge" else str(kind))
    return Branches([[ANY_TEXT, Branches(groups[0][1]), ANY_TEXT]])


def _bounds(count: str) -> tuple[int, int | None]:
    if count[0] in _COUNTS:
        return _COUNTS[count[0]]
    least, comma, most = count[1 : count.index("}")].partition(",")
    return int(least or 0), int(most) if most else None if comma else int(least)


@functools.lru_cache(1024)
def _ranges_of(flags: str, one: str) -> Ranges:
    """The library that will check the answer says which characters these are."""
    if not flags and one != "." and (len(one) == 1 or (len(one) == 2 and not one[1].isalnum())):
        return ((ord(one[-1]),) * 2,)
    runs: Any = regex.finditer(f"{flags}{one}+", _all_characters())
    return tuple((run.start(), run.end() - 1) for run in runs)


@functools.cache
def _all_characters() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))
