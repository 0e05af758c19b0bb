"""Tool calls in the syntax that the model's own template gives them."""

import json
import re
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from batchmill.protocol import WHOLE_ANSWER, Function, SchemaWalk
from batchmill_workers.engines import Format, tags
from batchmill_workers.profile import DelimiterPair
from batchmill_workers.text import Spellings
from batchmill_workers.toolcalls.arguments import (
    Arguments,
    TagReader,
    kinds_of,
    part_of,
    python_arguments,
    quoted_arguments,
)
from batchmill_workers.toolcalls.calls import DECODER, MAX_FAILURES, Block, Call, as_arguments
from batchmill_workers.toolcalls.json_calls import JsonFormat
from batchmill_workers.toolcalls.learn_format import (
    ANY_NAME,
    ID,
    NAME,
    NUMBER,
    PIECE,
    PLAIN_NAME,
    SLOT_KEY,
    TYPE,
    CallSyntax,
    QuotedArguments,
    TaggedArguments,
    pattern_of,
    unnamed,
)

_SPACE = re.compile(r"\s*+")
_SLOTS = re.compile(f"([{NAME}{ID}{NUMBER}])")
_LEAD = re.compile(rf"\s*([^\s{NAME}{ID}{NUMBER}]*)")
_FIRST_WORD = re.compile(rf"\s*+(?:{ANY_NAME}[ :@&+]*+)?\s*+(?:\Z|[<{{\[(])")
_REFERENCE_TO_ROOT = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')


class LearnedFormat:
    name = "template"

    def __init__(self, syntax: CallSyntax, markers: Spellings, pair: DelimiterPair | None) -> None:
        """`markers` are those of calls, which plain text does not have."""
        self._syntax = syntax
        self._markers = markers
        self._pair = pair
        head, between = syntax.head, syntax.separator or ""
        self._head = re.compile(_head_pattern(head, pair))
        self._unmarked_call = re.compile(rf'{unnamed(head)}(?:\s*+{{"|\(\w+=)')
        self._tail = re.compile(_tail_pattern(syntax, pair))
        self._close, self._separator = (
            re.compile(rf"\s*+{pattern_of(text)}" if text.strip() else "")
            for text in (syntax.close, between)
        )
        self._last, self._last_close = _at_the_end(syntax.tail), _at_the_end(syntax.close)
        self._tags = None
        if isinstance(syntax.arguments, TaggedArguments):
            self._tags = TagReader(syntax.arguments, _LEAD.findall(syntax.tail or syntax.close)[0])
        # What can stand before a first call's head. A comma is too common to say that one follows.
        leads = [syntax.open, *[between] * (len(between.strip()) > 1)]
        self._is_marked = bool(markers.pattern.search(syntax.open + head))
        if markers.pattern.search(head):
            leads.append("")
        leads = [lead for lead in leads if (lead + head.partition(NAME)[0]).strip()]
        starts = [
            rf"{unnamed(lead)}\s*+(?={unnamed(head)})".removeprefix(r"\s*+") for lead in leads
        ]
        self._start = re.compile("|".join(starts) or "(?!)")
        self._first_pieces = Spellings(_LEAD.findall(lead + head)[0] for lead in leads)
        # A prompt can end with all that comes before the name.
        from_name = head[head.index(NAME) :]
        is_bare = not (syntax.open + head.partition(NAME)[0]).strip()
        marked = markers.pattern.search(from_name) and from_name.count(NAME) > 1
        self._from_name = re.compile(pattern_of(from_name)) if is_bare or marked else None

    def read(self, answer: str, tools: list[Function], cut: bool) -> list[Block]:
        schemas = {tool.name: tool.parameters or {} for tool in tools}
        blocks: list[Block] = []
        if self._from_name:
            blocks = self._section(
                answer, 0, _after_space(answer, 0), self._from_name, schemas, cut
            )
        done = at = blocks[-1].end if blocks else 0
        failures = 0
        while failures < MAX_FAILURES and (start := self._start.search(answer, at)):
            found = self._section(answer, start.start(), start.end(), self._head, schemas, cut)
            failures += not found
            if found:
                blocks += [*self._malformed(answer, done, start.start()), *found]
                done = found[-1].end
            at = max(done, start.start() + 1)
        return [*blocks, *self._malformed(answer, done, len(answer))]

    def settled(self, answer: str) -> int:
        if self._from_name and _FIRST_WORD.match(answer):
            return 0
        found = self._first_pieces.pattern.search(answer)
        return found.start() if found else self._first_pieces.unfinished_from(answer)

    def grammar(self, tools: list[Function], several: bool) -> Format | None:
        syntax = self._syntax
        begins = self._pair and (syntax.open + syntax.head).lstrip().startswith(self._pair.open)
        is_flat = (
            isinstance(syntax.arguments, TaggedArguments) and SLOT_KEY not in syntax.arguments.after
        )
        if not (begins and (syntax.arguments == "json" or is_flat)):
            return None
        if not all(re.fullmatch(ANY_NAME, tool.name) for tool in tools):
            return None
        if is_flat and not all(_lists_its_fields(tags.schema_of(tool)) for tool in tools):
            return None
        call = tags.either(
            *(
                tags.series(
                    *_filled(syntax.head.lstrip(), tool.name),
                    tags.arguments_of(tool) if syntax.arguments == "json" else self._tagged(tool),
                    *_filled(syntax.tail, tool.name),
                )
                for tool in tools
            )
        )
        if several and syntax.separator is not None:
            call = tags.repeated(call, tags.series(*_filled(syntax.separator, ""), tags.SPACE))
        return tags.series(*_filled(syntax.open.lstrip(), ""), call, *_filled(syntax.close, ""))

    def _tagged(self, tool: Function) -> Format:
        """The arguments in their schema's order. What a text must be like is only checked."""
        form, schema = self._syntax.arguments, tags.schema_of(tool)
        assert isinstance(form, TaggedArguments)
        walk, arguments = SchemaWalk(schema), [tags.SPACE]
        opener = form.before.partition(SLOT_KEY)[0].strip() or form.after.strip()
        needed = [
            part["required"]
            for part in walk.parts(schema)
            if isinstance(part.get("required"), list)
        ]
        for key in walk.fields(schema):
            part = part_of(schema, key)
            listed = SchemaWalk(part).closed_sets().get(WHOLE_ANSWER, ())
            options = [(tags.json_of(part), form.other_type)]
            if "string" in kinds_of(part):
                texts = [tags.text(text) for text in listed if isinstance(text, str) and text]
                others = [tags.text(json.dumps(v)) for v in listed if not isinstance(v, str)]
                free = tags.text_without(form.after.strip(), opener)
                options = [(tags.either(*texts) if texts else free, form.text_type)]
                options += [(tags.either(*others), form.other_type)] if texts and others else []
            before = form.before.lstrip().replace(SLOT_KEY, key)
            values = (tags.series(tags.text(before.replace(TYPE, kind)), v) for v, kind in options)
            whole = tags.series(tags.either(*values), tags.text(form.after.rstrip()), tags.SPACE)
            arguments.append(whole if any(key in keys for keys in needed) else tags.optional(whole))
        return tags.series(*arguments)

    def _section(
        self,
        answer: str,
        start: int,
        at: int,
        head: re.Pattern[str],
        schemas: dict[str, Any],
        cut: bool,
    ) -> list[Block]:
        """The calls that follow each other from `at`. A bad one does not cost those before."""
        blocks: list[Block] = []
        while found := self._call(answer, at, head, schemas, cut):
            blocks.append(Block(start, found[1], [found[0]]))
            start, head = found[1], self._head
            if not (separator := self._separator.match(answer, start)):
                break
            at = _after_space(answer, separator.end())
        if not blocks:
            return []
        # With no marker to flag it later, a separator that no call follows is flagged here.
        is_broken = not self._is_marked and at > _after_space(answer, start)
        closed = self._close.match(answer, start) or (
            not cut and self._last_close.match(answer, start)
        )
        if closed and not is_broken:
            return [*blocks[:-1], replace(blocks[-1], end=closed.end())]
        is_last = cut or _after_space(answer, start) == len(answer)
        return blocks if is_last else [*blocks, Block(start, start)]

    def _call(
        self, answer: str, at: int, head: re.Pattern[str], schemas: dict[str, Any], cut: bool
    ) -> tuple[Call, int] | None:
        if not (begun := head.match(answer, at)):
            return None
        name = begun["name"]
        if not (name in schemas or (self._is_marked and re.fullmatch(PLAIN_NAME, name))):
            return None
        if not (found := self._arguments(answer, begun.end(), schemas.get(name))):
            return None
        arguments, end = found
        if as_arguments(arguments) is None:  # they are nested too deeply
            return None
        tail = self._tail.match(answer, end) or (not cut and self._last.match(answer, end))
        return (Call(name, arguments, begun.groupdict().get("id")), tail.end()) if tail else None

    def _arguments(self, answer: str, at: int, schema: Any) -> tuple[Arguments, int] | None:
        if self._tags:
            return self._tags.read(answer, at, schema)
        if self._syntax.arguments == "python":
            return python_arguments(answer, at, schema)
        if isinstance(form := self._syntax.arguments, QuotedArguments):
            return quoted_arguments(answer, at, form.quote, schema)
        if self._syntax.tail.strip() and self._tail.match(answer, at):
            return {}, at
        with suppress(ValueError, RecursionError):
            value, end = DECODER.raw_decode(answer, _after_space(answer, at))
            arguments = as_arguments(value) if isinstance(value, dict | str) else None
            return None if arguments is None else (arguments, end)
        return None

    def _malformed(self, answer: str, start: int, end: int) -> list[Block]:
        """Text that was no call, but has a call's markers or begins like one."""
        found = self._markers.pattern.search(answer, start, end)
        if not found and self._syntax.arguments == "python":
            found = re.compile(rf"^[ \t]*+{unnamed(self._syntax.open)}[\w.]++\(\w+=", re.M).search(
                answer, start, end
            )
        if not found and start:  # after a call, this is no prose about one
            found = self._unmarked_call.search(answer, start, end)
        if not found:
            return []
        # Models of every format sometimes write plain JSON between their delimiters.
        at, pair = found.start(), self._pair
        read = JsonFormat(pair).read(answer[at:end], [], True) if pair and pair.close else []
        blocks = [Block(at + block.start, at + block.end, block.calls) for block in read]
        return blocks if any(block.calls for block in blocks) else [Block(at, end)]


def _at_the_end(literal: str) -> re.Pattern[str]:
    """A turn that ends by itself may lack the last of its closing markers."""
    pieces = [*map(re.escape, PIECE.findall(literal))]
    some = "".join(rf"(?:\s*+{piece}" for piece in pieces) + ")?" * len(pieces)
    return re.compile(rf"{some}\s*+\Z")


def _inner_head(head: str, pair: DelimiterPair | None) -> str:
    """The head without the delimiter, if a tag of its own starts a call within that."""
    inner = head.lstrip().removeprefix(pair.open).lstrip() if pair else ""
    return inner if inner.startswith("<") and inner != head.lstrip() else ""


def _head_pattern(head: str, pair: DelimiterPair | None) -> str:
    """Several calls can share one pair of delimiters."""
    if pair and (inner := _inner_head(head, pair)):
        return rf"(?:{pattern_of(pair.open)}\s*+)?{pattern_of(inner)}"
    return pattern_of(head)


def _tail_pattern(syntax: CallSyntax, pair: DelimiterPair | None) -> str:
    """The closing delimiter may come twice, or be missing between two calls."""
    tail = syntax.tail.strip()
    if not (pair and pair.close and tail.endswith(pair.close) and not syntax.close.strip()):
        return rf"\s*+{pattern_of(tail)}" if tail else ""
    ending = rf"(?:\s*+{pattern_of(pair.close)})++"
    if not (own := tail.removesuffix(pair.close)):
        return ending
    heads = "|".join(map(unnamed, filter(None, (syntax.head, _inner_head(syntax.head, pair)))))
    return rf"\s*+{pattern_of(own)}(?:{ending}|(?=\s*+(?:{heads})))"


def _lists_its_fields(schema: dict[str, Any]) -> bool:
    """Whether a grammar can take a schema's fields one by one, and lose none."""
    walk = SchemaWalk(schema)
    return not (
        any("anyOf" in part or "oneOf" in part for part in walk.parts(schema))
        or schema.get(
            "additionalProperties", "properties" not in schema and not walk.fields(schema)
        )
        or "patternProperties" in schema
        or _REFERENCE_TO_ROOT.search(json.dumps(schema))
    )


def _after_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _filled(literal: str, name: str) -> list[Format]:
    slots = {
        NAME: tags.text(name),
        ID: {"type": "regex", "pattern": "[A-Za-z0-9]{9}"},
        NUMBER: {"type": "regex", "pattern": "[0-9]{1,4}"},
    }
    return [slots.get(part) or tags.text(part) for part in _SLOTS.split(literal) if part]
