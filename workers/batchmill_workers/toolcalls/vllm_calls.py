"""Tool calls in a format that one of vLLM's parsers reads.

Those parsers accept cut calls and drop the text around calls, so each gets one whole block at a
time, and its result counts only if every word of the block is accounted for.
"""

import itertools
import json
import re
from collections import Counter
from functools import cached_property
from typing import Any, Protocol

from msgspec.structs import replace

from batchmill.protocol import Function
from batchmill_workers.profile import FUNCTION, TOOLS, DelimiterPair
from batchmill_workers.text import MARKER, Spellings, closer_among
from batchmill_workers.toolcalls.calls import MAX_FAILURES, Block, Call, as_arguments
from batchmill_workers.toolcalls.json_calls import JsonFormat

MAX_OPEN_BRACES = 1000  # a parser may read all that is inside a brace once for each around it
_BRACE = re.compile(r"[{}]")
_TYPE_WORDS = "true false null none string integer number boolean array object functions json"
_MIN_LEAD = 4
_WORD = re.compile(r"[^\W\d_]{2,}")
_TERM = re.compile(r"\w+")
_BACKSLASH = re.compile(r"\\(?:u([0-9a-fA-F]{4})|.)")


class Parser(Protocol):
    name: str

    def parse(self, text: str, tools: list[Function]) -> list[tuple[str, str]]:
        """Each call's name and its arguments as JSON. Never raises."""

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any] | None: ...

    def allows(self, text: str, tools: list[Function]) -> bool:
        """Whether it has a grammar, and the text is in it."""


class ParsedFormat:
    def __init__(self, parser: Parser, pair: DelimiterPair | None, sample: str) -> None:
        self.name = parser.name
        self._parser = parser
        self._sample = sample
        self._pair = pair if pair and (not sample or pair.open in sample) else None
        lead = sample.partition(FUNCTION)[0].partition("\n")[0]
        if self._pair is None and len(lead) >= _MIN_LEAD:
            self._pair = DelimiterPair(
                lead, None, None, None
            )  # not a marker, but every call starts so
        self._markup = _words(f"{sample} {_TYPE_WORDS}") if sample else None
        self._inner: tuple[str, str] | None = None  # what encloses one call within a section
        if self._pair and (first := MARKER.match(sample.partition(self._pair.open)[2])):
            closer = closer_among(first[0], MARKER.findall(sample))
            self._inner = (first[0], closer) if closer and "call" in closer.lower() else None

    def read(self, answer: str, tools: list[Function], cut: bool) -> list[Block]:
        pair = self._pair
        if pair is None:
            calls = [] if cut else self.parse(answer, tools)
            return [Block(0, len(answer), calls)] if calls else []
        blocks: list[Block] = []
        failures = 0
        start = answer.find(pair.open)
        while start >= 0 and failures < MAX_FAILURES:
            found = self._read_from(pair, answer, start, tools, cut)
            failures += not all(block.calls for block in found)
            blocks += found
            start = answer.find(pair.open, found[-1].end)
        return blocks

    def settled(self, answer: str) -> int:
        """A block may run on until the next begins. With no delimiter, all of it may be a call."""
        if self._pair is None:
            return 0
        if (last := answer.rfind(self._pair.open)) >= 0:
            return last
        return Spellings([self._pair.open]).unfinished_from(answer)

    def parse(self, block: str, tools: list[Function]) -> list[Call]:
        if _is_too_deep(block):
            return []
        calls = []
        for name, text in self._parser.parse(block, tools):
            if (arguments := as_arguments(text)) is None or not name.strip():
                return []
            calls.append(Call(name.strip(), arguments))
        if self._markup is not None:
            kept = json.dumps([[call.name, call.arguments] for call in calls], ensure_ascii=False)
            if _words(block) - self._markup - _words(kept) - _words(kept.replace("\\\\", "\\")):
                return []
            # A parser keeps one value for a key that comes twice, and says nothing.
            counts = Counter(_TERM.findall(block))
            counts.subtract(_TERM.findall(kept))
            keys = (key for call in calls for key in call.arguments)
            if any(counts[key] > 0 and key.lower() not in self._markup for key in keys):
                return [replace(call, lossy=True) for call in calls]
        return calls

    def write(self, calls: list[Call]) -> str:
        pair = self._pair
        return pair.open + python_calls(calls) + (pair.close or "") if pair else python_calls(calls)

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any] | None:
        return self._parser.grammar(tools, several) if self.has_grammar else None

    @cached_property
    def has_grammar(self) -> bool:
        """A parser may read this model's calls and yet have a grammar for another model's."""
        return not self._sample or self._parser.allows(self._sample, TOOLS)

    def _read_from(
        self, pair: DelimiterPair, answer: str, start: int, tools: list[Function], cut: bool
    ) -> list[Block]:
        body = start + len(pair.open)
        following = answer.find(pair.open, body)
        limit = len(answer) if following < 0 else following
        closing = answer.find(pair.close, body, limit) if pair.close else -1
        end = limit if closing < 0 else closing + len(pair.close or "")
        if self._inner:
            return self._section(answer, start, end, tools)
        if closing < 0:
            # With no closing delimiter, only a turn that ended by itself shows a call to be whole.
            whole = (following >= 0 or not cut) and (
                not pair.close or self._ends_well(answer[start:end])
            )
            calls = self.parse(answer[start:end] + (pair.close or ""), tools) if whole else []
            return [Block(start, end, calls)]
        # A value may hold the closing delimiter, and then the block runs to a later one.
        last = answer.rfind(pair.close or "", body, limit) + len(pair.close or "")
        for candidate in dict.fromkeys((last, end)):
            if calls := self.parse(answer[start:candidate], tools):
                return [Block(start, candidate, calls)]
        # Models of every format sometimes write plain JSON between their delimiters.
        read = JsonFormat(pair).read(answer[start:end], tools, cut)
        return [Block(start, end, read[0].calls if len(read) == 1 else [])]

    def _ends_well(self, text: str) -> bool:
        """Whether a block lacks nothing but its closing delimiter."""
        close = self._pair.close if self._pair else None
        body = self._sample.rpartition(close or "\0")[0].rstrip()
        last = MARKER.findall(body)[-1:]
        ending = last[0] if last and body.endswith(last[0]) else body[-1:]
        return text[-200:].rstrip().endswith(ending)

    def _section(self, answer: str, start: int, end: int, tools: list[Function]) -> list[Block]:
        """Read a section call by call, so that a bad one does not cost the others."""
        pair, inner = self._pair, self._inner
        assert pair and inner
        blocks = []
        at = start
        while (closing := answer.find(inner[1], at, end)) >= 0:
            stop = closing + len(inner[1])
            call = answer[at:stop].removeprefix(pair.open).lstrip()
            calls = self.parse(pair.open + call + (pair.close or ""), tools)
            # Two calls that ran together for want of a delimiter are not one call.
            blocks.append(Block(at, stop, calls if call.count(inner[0]) == 1 else []))
            at = stop
        if blocks and answer[at:end].strip() in ("", pair.close):
            return [*blocks[:-1], Block(blocks[-1].start, end, blocks[-1].calls)]
        return [*blocks, Block(at, end)]


def python_calls(calls: list[Call]) -> str:
    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    written = (
        f"{call.name}({', '.join(f'{key}={literal(v)}' for key, v in call.arguments.items())})"
        for call in calls
    )
    return f"[{', '.join(written)}]"


def _is_too_deep(block: str) -> bool:
    if block.count("{") <= MAX_OPEN_BRACES:
        return False
    steps = (1 if brace[0] == "{" else -1 for brace in _BRACE.finditer(block))
    depths = itertools.accumulate(steps, lambda depth, step: max(0, depth + step))
    return any(depth > MAX_OPEN_BRACES for depth in depths)


def _words(text: str) -> set[str]:
    plain = _BACKSLASH.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)
    return set(_WORD.findall(plain.lower()))
