"""The rules for JSON strings: of any text, of some lengths, or of a pattern."""

import json
import sys

from batchmill_workers.json_grammar.automata import Automaton, all_but, automaton_of, with_length
from batchmill_workers.json_grammar.patterns import Ranges, tree_of
from batchmill_workers.json_grammar.rules import Expression, Rules, either, literal, repeated

MAX_COUNTED = 256  # a greater length is enforced only up to a text's first escape
# In all of a string's states. Past it, a class such as `\w` takes every character beyond ASCII.
MAX_RANGES = 4000

_FEW_RANGES = 100
_QUOTE = literal('"')
_PLAIN = r'[^\x00-\x1f"\\]'
_HEX = "[0-9a-fA-F]"
_AFTER_BACKSLASH = (  # half of a surrogate pair is no text
    rf'["\\/bfnrt] | "u" ([0-9a-cefA-CEF] {_HEX} | [dD] [0-7]) {_HEX} {_HEX}'
    rf' | "u" [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F] {_HEX} {_HEX}'
)
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, sys.maxunicode))
_ESCAPED: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))


class StringRules:
    """Each rule reads one character and ends in the next rule, a form that xgrammar is fast at."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._escape = f'"\\\\" {rules.shared(_AFTER_BACKSLASH)}'
        self._rest = rules.reserve()
        rules.define(self._rest, f"{_QUOTE} | {self._one_more(self._rest)}")
        self.any = f"{_QUOTE} {self._rest}"

    def of_length(self, least: int, most: int | None) -> Expression:
        if most is not None and most < least:
            return None
        least = min(least, MAX_COUNTED)
        if most is None:
            rule = self._rest
        elif most > MAX_COUNTED:
            # With escapes within the repetition, or a second one beside it, each token is slow.
            ending = f"({_QUOTE} | {self._escape} {self._rest})"
            rule = self._rules.shared(f"{repeated(_PLAIN, 0, most - least)} {ending}")
        else:
            rule = _QUOTE
            for _ in range(most - least):
                rule = self._rules.shared(f"{_QUOTE} | {self._one_more(rule)}")
        for _ in range(least):
            rule = self._rules.shared(self._one_more(rule))
        return f"{_QUOTE} {rule}"

    def matching(self, pattern: str, least: int = 0, most: int | None = None) -> Expression:
        def build() -> Expression:
            if (automaton := automaton_of(tree_of(pattern))) is None:
                return self.of_length(least, most)
            bounded = with_length(automaton, least, most)
            return self._of_automaton(automaton if bounded is None else bounded)

        return self._rules.named(("pattern", pattern, least, most), build)

    def other_than(self, texts: list[str]) -> Expression:
        def build() -> Expression:
            automaton = all_but(texts) if texts else None
            return self.any if automaton is None else self._of_automaton(automaton)

        return self._rules.named(("other than", *texts), build)

    def _one_more(self, then: str) -> str:
        return f"{_PLAIN} {then} | {self._escape} {then}"

    def _of_automaton(self, automaton: Automaton) -> Expression:
        names = [self._rules.reserve() for _ in automaton]
        is_large = sum(len(ranges) for state in automaton for ranges, _ in state.edges) > MAX_RANGES
        for name, state in zip(names, automaton, strict=True):
            options = [_QUOTE] * state.accepts
            for ranges, to in _widened(state.edges) if is_large else state.edges:
                options += (f"{each} {names[to]}" for each in self._spellings(ranges))
            if options:  # or else its only characters are halves of a pair
                self._rules.define(name, " | ".join(options))
        return f"{_QUOTE} {names[0]}" if names else None

    def _spellings(self, ranges: Ranges) -> list[str]:
        """A character is escaped only if it must be, and then as JSON is usually written."""
        found = []
        if plain := _within(ranges, _UNESCAPED):
            found.append(f"[{''.join(f'{_code(first)}-{_code(last)}' for first, last in plain)}]")
        codes = [c for first, last in _within(ranges, _ESCAPED) for c in range(first, last + 1)]
        if escapes := either(literal(json.dumps(chr(code))[2:-1]) for code in codes):
            found.append(f'"\\\\" {self._rules.shared(escapes)}')
        return found


def _widened(edges: list[tuple[Ranges, int]]) -> list[tuple[Ranges, int]]:
    beyond = (0x80, sys.maxunicode)
    return [
        ((*_within(ranges, ((0, 0x7F),)), beyond) if len(ranges) > _FEW_RANGES else ranges, to)
        for ranges, to in edges
    ]


def _code(point: int) -> str:
    return f"\\U{point:08x}" if point > 0xFFFF else f"\\u{point:04x}"


def _within(ranges: Ranges, others: Ranges) -> list[tuple[int, int]]:
    overlaps = ((max(a, c), min(b, d)) for a, b in ranges for c, d in others)
    return [(first, last) for first, last in overlaps if first <= last]
