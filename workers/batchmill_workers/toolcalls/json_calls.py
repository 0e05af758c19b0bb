"""Tool calls written as JSON, between delimiters or bare."""

import json
import re
from typing import Any

from msgspec import Struct

from batchmill.protocol import Function
from batchmill_workers.engines import tags
from batchmill_workers.profile import DelimiterPair
from batchmill_workers.toolcalls.calls import (
    DECODER,
    MAX_FAILURES,
    Block,
    Call,
    Repeating,
    as_arguments,
)

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_ID_KEYS = ("id", "tool_call_id")
_OTHER_KEYS = (*_ID_KEYS, "type")
_GAP = re.compile(r"[\s,;]*")
_NAMED = re.compile(r'\{\s*+"name"\s*+:\s*+"([^"]*+)"')
_BARE_START = re.compile(
    r'^[ \t]*(?:(```)|(?=\[?\s{0,16}\{\s{0,16}"))|(?<=[.!?:])(?=\{")', re.MULTILINE
)
_BARE_SO_FAR = re.compile(
    r"^[ \t]*(?:\[\s{0,16}|\[?\s{0,16}\{\s{0,16})\Z|(?<=[.!?:])\{\Z", re.MULTILINE
)


class JsonFormat(Struct, frozen=True):
    pair: DelimiterPair | None
    bare: bool = False  # whether a call may come without delimiters
    listed: bool = False  # whether one block holds a list of calls
    arguments_key: str = "arguments"
    padding: str = ""  # what stands between a delimiter and the JSON
    name = "json"

    def read(self, answer: str, tools: list[Function], cut: bool) -> list[Block]:
        blocks = _delimited(self.pair, answer, cut) if self.pair else []
        return blocks if blocks or not self.bare else _bare(answer, tools)

    def settled(self, answer: str) -> int:
        """A bare call never is, because a later one between delimiters would void it."""
        pair, end = self.pair, len(answer)
        blocks = _delimited(pair, answer, cut=True) if pair else []
        for block in blocks:
            if not (block.calls and pair and answer.endswith(pair.close or "\0", 0, block.end)):
                end = block.start
                break
        if self.bare and not (blocks and end > blocks[0].start):
            fenced = False
            for found in _BARE_START.finditer(answer, 0, end):
                if not (found[1] or fenced):
                    return found.start()
                fenced ^= bool(found[1])
            if not fenced and (opening := _BARE_SO_FAR.search(answer, max(0, end - 256), end)):
                return opening.start()
        return end

    def write(self, calls: list[Call]) -> str:
        objects = [{"name": call.name, self.arguments_key: call.arguments} for call in calls]
        bodies = [objects] if self.listed else objects
        texts = [json.dumps(body, ensure_ascii=False) for body in bodies]
        if self.pair is None or self.bare:
            return "\n".join(texts)
        end = self.padding + self.pair.close if self.pair.close else ""
        return "\n".join(self.pair.open + self.padding + text + end for text in texts)

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any]:
        call = tags.either(
            *(
                tags.series(
                    tags.text(
                        f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, '
                        f'"{self.arguments_key}": '
                    ),
                    tags.arguments_of(tool),
                    tags.text("}"),
                )
                for tool in tools
            )
        )
        if self.listed:
            listing = tags.repeated(call, tags.text(", ")) if several else call
            call = tags.series(tags.text("["), listing, tags.text("]"))
        if self.pair is None or self.bare:
            return call  # templates that write a bare call take one in a message
        parts = [tags.text(self.pair.open), tags.SPACE, call]
        if self.pair.close:
            parts += [tags.SPACE, tags.text(self.pair.close)]
        block = tags.series(*parts)
        return tags.repeated(block, tags.SPACE) if several and not self.listed else block


# What a forced call looks like in a format that has no grammar of its own.
FORCED_CALLS = JsonFormat(None, bare=True, listed=True)
FORCED_START = '[{"name"'


def _delimited(pair: DelimiterPair, answer: str, cut: bool) -> list[Block]:
    blocks = []
    failures = 0
    start = answer.find(pair.open)
    while start >= 0 and failures < MAX_FAILURES:
        body = start + len(pair.open)
        calls, end = _read_calls(answer, body)
        after = _after_gap(answer, end)
        if calls and pair.close:
            if answer.startswith(pair.close, after):
                end = after + len(pair.close)
            elif not answer.startswith(pair.open, after) and (cut or after < len(answer)):
                calls = []
        if not calls:
            failures += 1
            whole, rest = _start_of_list(answer, body)
            if whole:
                blocks.append(Block(start, rest, whole))
                start = body = rest
            closing = answer.find(pair.close, body) if pair.close else -1
            following = answer.find(pair.open, body)
            end = len(answer) if following < 0 else following
            if pair.close and 0 <= closing < end:
                end = closing + len(pair.close)
        blocks.append(Block(start, end, calls))
        start = answer.find(pair.open, end)
    return blocks


def _bare(answer: str, tools: list[Function]) -> list[Block]:
    """JSON is a call if it opens the answer, or if it names a declared tool and starts a line.

    A sentence's end counts as a line's, if not even a space follows it.
    """
    names = {tool.name for tool in tools}
    first = len(answer) - len(answer.lstrip())
    blocks: list[Block] = []
    fenced, failures, done = False, 0, 0
    for found in _BARE_START.finditer(answer):
        start = found.end()
        if start < done or failures >= MAX_FAILURES:
            continue
        if found[1] or fenced:
            fenced ^= bool(found[1])
            continue
        calls, end = _read_calls(answer, start)
        declared = all(call.name in names for call in calls)
        if calls and (declared or (start == first and all(call.arguments for call in calls))):
            blocks.append(Block(start, end, calls))
            done = end
            continue
        failures += 1
        named = _NAMED.search(answer, start) if start == first else None
        if named and named[1] in names and not answer[start : named.start()].strip("[ \t\r\n"):
            return [Block(start, len(answer))]
    # After a call, another in the middle of a line is not prose about one.
    later = _NAMED.finditer(answer, done) if blocks else ()
    return blocks + [Block(at.start(), len(answer)) for at in later if at[1] in names][:1]


def _read_calls(text: str, at: int) -> tuple[list[Call], int]:
    """Read JSON values for as long as they are calls, or lists of calls."""
    calls: list[Call] = []
    while text.startswith(("{", "["), start := _after_gap(text, at)):
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            break
        found = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
        if not found or None in found:
            break
        calls += filter(None, found)
        at = end
    return calls, at


def _start_of_list(text: str, at: int) -> tuple[list[Call], int]:
    """The whole calls at the start of a list that is cut or goes wrong, and where they end."""
    start = _after_gap(text, at)
    calls, end = _read_calls(text, start + 1) if text.startswith("[", start) else ([], at)
    return calls, _after_gap(text, end)


def _as_call(value: Any) -> Call | None:
    if not isinstance(value, dict):
        return None
    fields = {key: item for key, item in value.items() if key not in _OTHER_KEYS}
    ids = [value[key] for key in _ID_KEYS if value.get(key) is not None]
    own_id = str(ids[0]) if len(ids) == 1 and type(ids[0]) in (str, int) else None
    lossy = (bool(ids) and own_id is None) or value.get("type") not in (None, "function")
    lossy |= isinstance(value, Repeating) or isinstance(value.get("function"), Repeating)
    if list(fields) == ["function"] and isinstance(fields["function"], dict):
        fields = dict(fields["function"])
    name = next((fields.pop(key) for key in _NAME_KEYS if key in fields), None)
    arguments = as_arguments(next((fields.pop(k) for k in _ARGUMENT_KEYS if k in fields), None))
    if fields or not isinstance(name, str) or not name or arguments is None:
        return None
    return Call(name, arguments, own_id, lossy)


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at
