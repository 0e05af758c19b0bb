"""Finds tokens by their spelling, and tells a token from text that only looks like one.

Text that merely spells a token is escaped: it gets `ESCAPE` after its first character. Nothing that
looks for the token finds it there, be it a template, a tokenizer or a parser. Unescaping is last.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any

# Digits pass unchanged through JSON, `repr` and changes of case. Nobody can guess these.
ESCAPE = str(10**29 + secrets.randbelow(9 * 10**29))

# A long text is worked on in pieces of this length, since a pattern stops all other threads.
PIECE = 1 << 16

_Trie = dict[str, "_Trie"]


class Spellings:
    """A set of spellings. Searching takes the same time for ten as for ten thousand."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self.all = frozenset(filter(None, spellings))
        self._longest = max(map(len, self.all), default=0)
        trie: _Trie = {}
        self._trie = trie
        for spelling in self.all:
            node = trie
            for character in spelling:
                node = node.setdefault(character, {})
            node[""] = {}
        self.pattern = re.compile(_expression(trie) if trie else "(?!)")
        starts = [
            f"{re.escape(first)}(?={_expression(rest)})"
            for first, rest in trie.items()
            if "" not in rest
        ]
        self._starts = re.compile("|".join(starts) or "(?!)")

    def escape(self, text: str) -> str:
        if len(text) <= PIECE:
            return self._starts.sub(_escaped, text)
        cuts = [
            found.end()
            for start in range(0, len(text), PIECE)
            for found in self._starts.finditer(text, start, start + PIECE + self._longest)
            if found.start() < start + PIECE
        ]
        return ESCAPE.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))

    def more_than(self, limit: int, text: str) -> bool:
        """Whether the text holds more spellings than this, bar a few that lie across two pieces."""
        pieces = range(0, len(text), PIECE)
        counts = (len(self._starts.findall(text, start, start + PIECE)) for start in pieces)
        return any(count > limit for count in accumulate(counts))

    def unfinished_from(self, text: str, end: int | None = None) -> int:
        """Where the text ends in the start of a spelling, or else its length."""
        end = len(text) if end is None else end
        for start in range(max(0, end - self._longest + 1), end):
            node: _Trie | None = self._trie
            for at in range(start, end):
                if not node or (node := node.get(text[at])) is None:
                    break
            if node and node.keys() != {""}:
                return start
        return end

    def escape_within(self, value: Any) -> Any:
        """Escape every string of a JSON value."""
        return map_strings(value, self.escape)


def _escaped(first: re.Match[str]) -> str:
    return first[0] + ESCAPE


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return value


def _expression(node: _Trie) -> str:
    """A pattern for the longest spelling below this node."""
    stem = ""
    while len(node) == 1 and "" not in node:
        ((character, node),) = node.items()
        stem += re.escape(character)
    branches = [re.escape(first) + _expression(rest) for first, rest in node.items() if first]
    if not branches:
        return stem
    return f"{stem}(?:{'|'.join(branches)}){'?' if '' in node else ''}"
