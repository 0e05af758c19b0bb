"""Results as a flat table: a line for each choice, beside the input's columns."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal

import msgspec
from msgspec import Struct

from batchmill.inputs import cells
from batchmill.protocol import Record, result_of

Kind = Literal["string", "integer", "number", "boolean"]
Key = tuple[str, str]  # where a column comes from, and its name there

OWN, INPUT, ANSWER = "own", "input", "answer"
FIRST = {"line": "integer", "file": "string", "custom_id": "string"}
LAST = {
    "choice": "integer",
    "content": "string",
    "reasoning": "string",
    "tool_calls": "string",
    "raw": "string",
    "finish_reason": "string",
    "flags": "string",
    "error": "string",
    "error_code": "string",
    "prompt_tokens": "integer",
    "cached_tokens": "integer",
    "completion_tokens": "integer",
    "reasoning_tokens": "integer",
    "shared_answer": "boolean",
}
OPTIONAL = {"file": "string", "raw": "string", "shared_answer": "boolean"}
PAGE_BYTES = 1 << 19

# A row's input columns, and for each of its lines the answer's columns and our own.
RowLines = tuple[dict[str, Any], list[tuple[dict[str, Any], dict[str, Any]]]]
Shape = list[tuple[str, str, str | None]]  # the keys that a row adds to a table, with their kinds

_split = msgspec.msgpack.Decoder(tuple[bytes, bytes]).decode


class TableLayout(Struct, frozen=True):
    columns: dict[str, Kind]
    keys: list[Key]
    spellings: dict[str, str]

    def lines(self, page: list[bytes]) -> Iterator[list[Any]]:
        origins = {origin: at for at, origin in enumerate((INPUT, ANSWER, OWN))}
        places = [(origins[origin], name) for origin, name in self.keys]
        for packed in page:
            given, lines = pickle.loads(packed)
            given = _respelled(given, self.spellings)
            for line in lines:
                parts = (given, *line)
                yield [parts[at].get(name) for at, name in places]


class Table(Struct, frozen=True):
    layout: TableLayout
    pages: Iterator[list[bytes]]  # each for `layout.lines`


def packed_lines(fields: dict[str, str] | None, raw: bool, record: Record) -> bytes:
    """A row's lines, after their shape, which is all that `table_of` has to read."""
    given, lines = row = _lines_of(record, fields, raw)
    shape: Shape = [(INPUT, name, _kind_of(cell)) for name, cell in given.items()]
    for answer, own in lines:
        shape += [(ANSWER, name, _kind_of(cell)) for name, cell in answer.items()]
        shape += [(OWN, name, kind) for name, kind in OPTIONAL.items() if name in own]
    return msgspec.msgpack.encode((msgspec.msgpack.encode(shape), pickle.dumps(row)))


@contextmanager
def table_of(pages: Iterable[list[bytes]], fields: dict[str, str] | None) -> Iterator[Table]:
    """The columns are known only after the last row, so the lines wait on scratch disk."""
    kinds = {(ANSWER, name): {kind} - {""} for name, kind in (fields or {}).items()}
    with tempfile.TemporaryFile() as scratch:
        count = 0
        spellings: dict[str, str] = {}
        for shapes, rows in _evenly(pages):
            for shape in shapes:
                _add_shape(msgspec.msgpack.decode(shape), kinds, spellings)
            pickle.dump(rows, scratch)
            count += 1
        own = {(OWN, n): {kind} for n, kind in (FIRST | LAST).items() if n not in OPTIONAL}
        kinds |= own
        keys = [
            *(key for name in FIRST if (key := (OWN, name)) in kinds),
            *(key for origin in (INPUT, ANSWER) for key in kinds if key[0] == origin),
            *(key for name in LAST if (key := (OWN, name)) in kinds),
        ]
        columns = dict(zip(_names(keys), (_common(kinds[key]) for key in keys), strict=True))
        scratch.seek(0)
        layout = TableLayout(columns, keys, spellings)
        yield Table(layout, (pickle.load(scratch) for _ in range(count)))


def _evenly(pages: Iterable[list[bytes]]) -> Iterator[tuple[dict[bytes, None], list[bytes]]]:
    """Pages of about one size, each after the distinct shapes of its rows."""
    shapes: dict[bytes, None] = {}
    rows, size = [], 0
    for shape, row in map(_split, chain.from_iterable(pages)):
        shapes[shape] = None
        rows.append(row)
        if (size := size + len(row)) >= PAGE_BYTES:
            yield shapes, rows
            shapes, rows, size = {}, [], 0
    if rows:
        yield shapes, rows


def _add_shape(shape: Shape, kinds: dict[Key, set[str]], spellings: dict[str, str]) -> None:
    given = _respelled({name: kind for origin, name, kind in shape if origin == INPUT}, spellings)
    others = [each for each in shape if each[0] != INPUT]
    for origin, name, kind in [*((INPUT, *each) for each in given.items()), *others]:
        kinds.setdefault((origin, name), set()).update([kind] if kind else ())


def _respelled(given: dict[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """A column that shards spell in different letter cases keeps its first spelling."""
    columns = {}
    for name, cell in given.items():
        first = spellings.setdefault(name.casefold(), name)
        columns[name if first in given or first in columns else first] = cell
    return columns


def _lines_of(record: Record, fields: dict[str, str] | None, raw: bool) -> RowLines:
    given = cells.decode(record.metadata)
    if not isinstance(given, dict):
        given = {} if given is None else {"metadata": given}
    place: dict[str, Any] = {"line": record.line, "custom_id": record.custom_id}
    if record.file:
        place["file"] = record.file
    lines: list[tuple[dict[str, Any], dict[str, Any]]] = []
    if record.error:
        lines.append(({}, place | {"error": record.error.message, "error_code": record.error.code}))
    if not record.completion:
        return given, lines
    usage = record.completion.usage
    generated = record.completion.raw
    for number, choice in enumerate(result_of(record).choices):
        # The prompt is counted once, so that each column adds up to the batch's total.
        own: dict[str, Any] = {
            "choice": choice.index,
            "content": choice.content,
            "reasoning": choice.reasoning,
            "tool_calls": cells.text_of(choice.tool_calls) if choice.tool_calls else None,
            "finish_reason": choice.finish_reason,
            "flags": ",".join(choice.flags),
            "prompt_tokens": 0 if number else usage.prompt_tokens,
            "cached_tokens": 0 if number else usage.cached_tokens,
            "completion_tokens": len(generated[number].token_ids),
            "reasoning_tokens": generated[number].reasoning_tokens,
        }
        if raw:
            own["raw"] = generated[number].text
        if record.completion.shared:
            own["shared_answer"] = True
        lines.append((_answer(choice.content, fields), place | own))
    return given, lines


def _answer(content: str | None, fields: dict[str, str] | None) -> dict[str, Any]:
    if fields is None:
        return {}
    try:
        answer = cells.decode(content or "")
    except (ValueError, RecursionError):  # its flags say why
        answer = None
    if not fields:
        return {"answer": answer}
    return {name: answer.get(name) for name in fields} if isinstance(answer, dict) else {}


def _kind_of(cell: object) -> str | None:
    if cell is None:
        return None
    if isinstance(cell, bool):
        return "boolean"
    if isinstance(cell, int):
        return "integer" if abs(cell) <= 2**53 else "long" if abs(cell) < 2**63 else "string"
    return "number" if isinstance(cell, float) else "string"


def _common(kinds: set[str]) -> Kind:
    """The narrowest type that holds every cell of a column exactly."""
    if kinds == {"boolean"}:
        return "boolean"
    if kinds and kinds <= {"integer", "long"}:
        return "integer"
    return "number" if kinds and kinds <= {"integer", "number"} else "string"


def _names(keys: list[Key]) -> list[str]:
    """A name that two origins share gets the origin's prefix, in each but our own."""
    users: dict[str, set[str]] = {}
    for origin, name in keys:
        users.setdefault(name.casefold(), set()).add(origin)  # SQL ignores letter case
    taken = set(users)
    names = []
    for origin, name in keys:
        if origin != OWN and len(users[name.casefold()]) > 1:
            while name.casefold() in taken:
                name = f"{origin}_{name}"
            taken.add(name.casefold())
        names.append(name)
    return names
