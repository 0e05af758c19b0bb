"""Reading arguments that are not JSON: those of a Python call, in tokens for quotes, or in tags."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from batchmill.protocol import SchemaWalk
from batchmill_workers.toolcalls.calls import DECODER, as_arguments, object_of
from batchmill_workers.toolcalls.learn_format import SLOT_KEY, TaggedArguments, pattern_of, unnamed

Arguments = dict[str, Any]

_MAX_NESTING = 32
_JSON_NAMES = {"true": True, "false": False, "null": None}
_KINDS = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    type(None): {"null"},
}
_BREAKS = {"\n": r"\n", "\r": r"\r"}
_BREAK_OR_ESCAPE = re.compile(r"\\.|[\r\n]", re.DOTALL)
_PYTHON_PIECE = re.compile(
    r'''"""(?:[^\\]|\\.)*?"""|\'\'\'(?:[^\\]|\\.)*?\'\'\'|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[()"']''',
    re.DOTALL,
)


def python_arguments(text: str, at: int, schema: Any) -> tuple[Arguments, int] | None:
    """From the parenthesis at `at`. Also where they end."""
    depth = 0
    for piece in _PYTHON_PIECE.finditer(text, at) if text.startswith("(", at) else ():
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if piece[0] in "\"'" or depth > _MAX_NESTING:
            break
        if depth == 0:
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                return _keywords(text[at : piece.end()], schema), piece.end()
            break
    return None


def _keywords(source: str, schema: Any) -> Arguments:
    """A key may be one of Python's own words, such as `from`."""
    source = _outside_strings(source)
    call = _parsed(f"f{source}")
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError("only keywords name an argument")
    pairs = []
    for keyword in call.keywords:
        if keyword.arg is None:
            raise ValueError("`**` names no argument")
        key, value = keyword.arg[1:].partition("_")[2], _value_of(keyword.value)
        pairs.append((key, _unquoted(value, part_of(schema, key))))
    return object_of(pairs)


def _outside_strings(source: str) -> str:
    """Each key gets a prefix of its own, and a raw line break in a string an escape."""
    key = re.compile(rf"{_PYTHON_PIECE.pattern}|(?P<key>\b[^\W\d]\w*+)(?=\s*+=)", re.DOTALL)

    def mended(found: re.Match[str]) -> str:
        if found["key"]:
            return f"k{found.start()}_{found[0]}"
        if source.endswith(("r", "R"), 0, found.start()):  # there an escape stands for itself
            return found[0]
        return _BREAK_OR_ESCAPE.sub(lambda each: _BREAKS.get(each[0], each[0]), found[0])

    return key.sub(mended, source)


def _parsed(source: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # an unknown escape stands for itself
        return ast.parse(source, mode="eval").body


def _value_of(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Name) and node.id in _JSON_NAMES:
        return _JSON_NAMES[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return [_value_of(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        items = zip(node.keys, node.values, strict=True)
        return object_of([(str(_value_of(key)), _value_of(item)) for key, item in items])
    value = ast.literal_eval(node) if node else ...
    # This raises for what JSON cannot hold, and joins the escaped halves of a character.
    return json.loads(json.dumps(value, allow_nan=False))


def quoted_arguments(text: str, at: int, quote: str, schema: Any) -> tuple[Arguments, int] | None:
    """From the brace at `at`. Also where they end."""
    mark, depth, as_json = re.escape(quote), 0, list[str]()
    key, of_json = r"([^{}\[\],:<]{1,200}+)(?=:)", r'"(?:[^"\\]|\\.)*+"'
    piece = re.compile(rf"\s*+(?:{mark}(.*?){mark}|{of_json}|{key}|[\w.+-]++|[{{}}\[\],:])", re.S)
    while found := piece.match(text, at):
        at, word = found.end(), found[0].strip()
        if word in ("}", "]") and as_json[-1:] == [","]:
            as_json.pop()
        text_in = word if found[2] else found[1]
        as_json.append(word if text_in is None else json.dumps(text_in))
        if (depth := depth + {"{": 1, "}": -1}.get(word, 0)) == 0:
            if (given := as_arguments(" ".join(as_json))) is None:
                return None
            given.update(
                {key: _unquoted(value, part_of(schema, key)) for key, value in given.items()}
            )
            return given, at
    return None


def _unquoted(value: Any, schema: Any) -> Any:
    """Some templates put every value in quotes, whatever its type."""
    is_other = isinstance(value, str) and (kinds := kinds_of(schema)) and "string" not in kinds
    return typed(value, schema) if is_other else value


def typed(text: str, schema: Any) -> Any:
    """Text that stands for a value, as the tool's schema has it.

    If it may be text, it is something else only where the schema allows that too.
    """
    kinds = kinds_of(schema)
    value = text if kinds == {"string"} else _literal(text, kinds)
    fitting = {"object"} if isinstance(value, dict) else _KINDS.get(type(value), set())
    return text if "string" in kinds and kinds.isdisjoint(fitting) else value


def _literal(text: str, kinds: set[str]) -> Any:
    with suppress(ValueError, RecursionError):
        return DECODER.decode(text)
    if "boolean" in kinds and (word := text.strip().lower()) in ("true", "false"):
        return _JSON_NAMES[word]
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return _value_of(_parsed(text.strip())) if kinds else text
    return text


def kinds_of(schema: Any) -> set[str]:
    kinds: set[str] = set()
    for part in SchemaWalk(schema).parts(schema):
        given, values = part.get("type"), part.get("enum") or [part.get("const")]
        kinds.update(map(str, given if isinstance(given, list) else filter(None, [given])))
        kinds.update("string" for value in values if isinstance(value, str))
    return kinds


def part_of(schema: Any, key: str) -> Any:
    """The schema of a field or an item. It keeps what its references need."""
    if not isinstance(schema, dict):
        return {}
    walk = SchemaWalk(schema)
    rest = ("items", "additionalProperties")
    items = [part[word] for part in walk.parts(schema) for word in rest if word in part]
    found = walk.fields(schema).get(key) or {"anyOf": items}
    return {name: schema[name] for name in ("$defs", "definitions") if name in schema} | found


class TagReader:
    def __init__(self, tags: TaggedArguments, tail: str) -> None:
        """`tail` is what follows the last argument."""
        self._tags = tags
        self._before = re.compile(rf"\s*+{pattern_of(tags.before)}")
        self._opener = re.compile(pattern_of(tags.before))
        self._tail = re.compile(unnamed(tail) or "(?!)")
        self._next = re.compile(rf"\s*+(?:{unnamed(tags.before)}|{unnamed(tail)}|\Z)")
        # The spacing that the template puts around a value is no part of it.
        self._left = tags.before[len(tags.before.rstrip()) :]
        self._right = tags.after[: -len(tags.after.lstrip())]
        self._nests = SLOT_KEY in tags.after  # since each closing tag says what it closes

    def read(self, text: str, at: int, schema: Any) -> tuple[Arguments, int] | None:
        """Also where they end."""
        found = self._pairs(text, at, schema, 0)
        return found and (object_of(found[0]), found[1])

    def _pairs(
        self, text: str, at: int, schema: Any, depth: int
    ) -> tuple[list[tuple[str, Any]], int] | None:
        pairs = []
        while (opened := self._before.match(text, at)) and not opened["key"].startswith("/"):
            key, part = opened["key"].strip(), part_of(schema, opened["key"].strip())
            inner = None
            if self._nests and depth < _MAX_NESTING:
                inner = self._pairs(text, opened.end(), part, depth + 1)
            start = inner[1] if inner else opened.end()
            if (end := self._end_of(text, start, key)) is None:
                return None
            value = text[start : end.start()]
            at = end.end()
            if following := self._opener.search(value):
                value, at = value[: following.start()], start + following.start()
                if not self._lacks_only_closer(value, following["key"], schema):
                    return None
            if self._is_closed_twice(value) or (inner and inner[0] and value.strip()):
                return None
            if inner and inner[0]:
                is_list = all(name == "item" for name, _ in inner[0]) and "object" not in kinds_of(
                    part
                )
                pairs.append((key, [v for _, v in inner[0]] if is_list else object_of(inner[0])))
            else:
                pairs.append((key, self._value(value, opened, part)))
        return pairs, at

    def _lacks_only_closer(self, value: str, next_key: str, schema: Any) -> bool:
        """Whether an argument that the tool has starts a line, with no markup before it."""
        return (
            not self._nests
            and value.endswith("\n")
            and next_key in SchemaWalk(schema).fields(schema)
            and self._tags.after.strip() not in value
            and not self._tail.search(value)
        )

    def _is_closed_twice(self, value: str) -> bool:
        """Then nothing tells whether the first closing tag is a part of the value."""
        closer = self._tags.after.strip()
        opener = closer.replace("/", "", 1).removesuffix(">")
        return value.rstrip().endswith(closer) and opener not in value

    def _end_of(self, text: str, at: int, key: str) -> re.Match[str] | None:
        """A value may hold its own closing tag, where no argument or end follows that."""
        before, _, after = self._tags.after.partition(SLOT_KEY)
        closing = re.compile(pattern_of(before) + re.escape(key) * self._nests + pattern_of(after))
        ends = closing.finditer(text, at)
        return next((e for e in ends if self._nests or self._next.match(text, e.end())), None)

    def _value(self, text: str, opened: re.Match[str], schema: Any) -> Any:
        text = text.removeprefix(self._left).removesuffix(self._right)
        if self._tags.has_cdata and text.startswith("<![CDATA[") and text.endswith("]]>"):
            text = text[len("<![CDATA[") : -len("]]>")]
        if self._tags.text_type:
            return text if opened["type"] == self._tags.text_type else typed(text, {"type": "any"})
        if self._nests and not text and (kinds := kinds_of(schema)) & {"array", "object"}:
            return [] if "array" in kinds else {}
        return typed(text, schema)
