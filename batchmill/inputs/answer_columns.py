"""The columns that a batch's answers give a table. A batch stores them among its labels."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.inputs.column_types import types_in
from batchmill.protocol import EMBEDDINGS_URL, MAX_DEPTH, RERANK_URL, WHOLE_ANSWER, SchemaWalk

COLUMNS_LABEL = "columns"  # an `AnswerColumns`, as JSON
FIELDS_LABEL = "fields"  # what the oldest stored batches have instead: each name, and a type or ""

# A column's type: the name of a plain one, [the items' type], or {a field: its type}. None is open.
Kind = str | list[Any] | dict[str, Any] | None

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean"}
_FORMATS = ("date", "date-time")
_MAX_TYPES = 2000  # those beyond are text


class AnswerColumns(Struct, frozen=True, omit_defaults=True):
    kinds: dict[str, Kind] = {}  # none if the answers have no form
    in_object: bool = False  # whether they are an object's fields, or one is the whole answer
    is_json: bool = True
    measured: list[str] = []  # those that have a confidence
    embeds: bool = False  # whether some rows are known to be for embeddings
    reranks: bool = False
    generates: bool = True
    shares: bool = False  # whether identical rows are known to be allowed one answer
    escalated: bool = False  # from the batch's state
    input_types: bytes = b""  # from a label of their own


def labels_for(
    overrides: Mapping[str, Any], urls: Collection[str | None] = (), dedupe: bool = False
) -> dict[str, str]:
    """What a batch must store for its columns to be known, whatever its answers are."""
    pooling, known = {EMBEDDINGS_URL, RERANK_URL}, {*urls} - {None}
    columns = replace(
        _columns_of(overrides),
        embeds=EMBEDDINGS_URL in known,
        reranks=RERANK_URL in known,
        generates=not known or not known <= pooling,
        shares=dedupe,
    )
    is_usual = columns == AnswerColumns()
    return {} if is_usual else {COLUMNS_LABEL: msgspec.json.encode(columns).decode()}


def _columns_of(overrides: Mapping[str, Any]) -> AnswerColumns:
    measures = overrides.get("return_confidence")
    if (overrides.get("structured_outputs") or {}).get("choice") and measures:
        return AnswerColumns({WHOLE_ANSWER: "string"}, is_json=False, measured=[WHOLE_ANSWER])
    schema = ((overrides.get("response_format") or {}).get("json_schema") or {}).get("schema")
    if schema is None:
        return AnswerColumns()
    types = _Types(walk := SchemaWalk(schema))
    fields = walk.fields(schema)
    measured = list(SchemaWalk(schema).closed_sets()) if measures else []
    kinds = {name: types.of(node) for name, node in (fields or {WHOLE_ANSWER: schema}).items()}
    return AnswerColumns(kinds, bool(fields), True, measured)


def columns_in(labels: Mapping[str, Any], escalated: bool = False) -> AnswerColumns:
    if COLUMNS_LABEL in labels or FIELDS_LABEL not in labels:
        columns = msgspec.json.decode(labels.get(COLUMNS_LABEL, "{}"), type=AnswerColumns)
        return replace(columns, input_types=types_in(labels), escalated=escalated)
    fields = msgspec.json.decode(labels[FIELDS_LABEL], type=dict[str, str])
    kinds: dict[str, Kind] = {n: k if k in _PLAIN.values() else None for n, k in fields.items()}
    return AnswerColumns(kinds or {WHOLE_ANSWER: None}, in_object=bool(fields))


class _Types:
    def __init__(self, walk: SchemaWalk) -> None:
        self._walk = walk
        self._left = _MAX_TYPES

    def of(self, node: object, outer: tuple[int, ...] = ()) -> Kind:
        """`outer` are the objects around it, so that a schema that holds itself ends there."""
        self._left -= 1
        parts = list(self._walk.parts(node)) if self._left > 0 and len(outer) < MAX_DEPTH else []
        nested = [id(part) for part in parts if "properties" in part or "items" in part]
        names = {name for part in parts for name in _type_names(part)} - {"null"}
        if names == {"integer", "number"}:
            return "number"
        if len(names) != 1 or not set(nested).isdisjoint(outer):
            return None
        within = (*outer, *nested[:1])
        if (name := names.pop()) == "array":
            listed = [part.get(word) for part in parts for word in ("prefixItems", "items")]
            items = [
                n for each in listed for n in (each if isinstance(each, list) else [each]) if n
            ]
            return [self.of({"anyOf": items}, within) if items else None]
        if name == "object" and not self._walk.has_other_fields(node):
            return {key: self.of(field, within) for key, field in self._walk.fields(node).items()}
        return name if name in (*_PLAIN.values(), *_FORMATS) else None


def _type_names(part: dict[str, Any]) -> list[str]:
    if (given := part.get("type")) is None:
        values = part["enum"] if isinstance(part.get("enum"), list) else [part.get("const")]
        names = [_PLAIN.get(type(value), "") for value in values if value is not None]
        return ["object"] if "properties" in part else names
    text = str(part["format"]) if part.get("format") in _FORMATS else "string"
    return [
        text if n == "string" else str(n) for n in (given if isinstance(given, list) else [given])
    ]
