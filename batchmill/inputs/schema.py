"""The form that every answer of a batch must take: a JSON schema, a Python type, or choices."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from enum import Enum
from pathlib import Path
from typing import Any

import msgspec

from batchmill.protocol import AnswerType, InvalidInput, SchemaWalk

Schema = Mapping[str, Any] | str | os.PathLike[str] | Any  # or any type, such as `list[Model]`


def with_schema(
    overrides: Mapping[str, Any] | None,
    schema: Schema | None,
    choices: Sequence[str] | None = None,
    confidence: bool = False,
    show_schema: bool | None = None,
) -> dict[str, Any]:
    """The request fields that ask for these."""
    overrides = fields_in_overrides(overrides)
    if show_schema is not None:
        overrides["show_schema"] = show_schema
    if schema is not None or choices is not None:
        if schema is not None and choices is not None:
            raise InvalidInput("give a schema or choices, and not both")
        for name in ("response_format", "structured_outputs"):
            if overrides.get(name) is not None:
                given = "a schema" if choices is None else "choices"
                raise InvalidInput(f"{given} cannot go with `{name}`")
    if choices is not None:
        wanted = {"structured_outputs": {"choice": _checked(choices)}, "return_confidence": True}
        return (
            wanted | {"show_schema": True} | {n: v for n, v in overrides.items() if v is not None}
        )
    if schema is not None:
        named = _named(schema)
        overrides["response_format"] = {"type": "json_schema", "json_schema": named}
        if confidence and not SchemaWalk(named["schema"]).closed_sets():
            raise InvalidInput(
                "confidence needs a top-level field with a closed set of values, such as an enum,"
                " a boolean or a whole number between two bounds, and the schema has none"
            )
    return overrides | ({"return_confidence": True} if confidence else {})


def fields_in_overrides(overrides: object) -> dict[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise InvalidInput(
            '`overrides` must be a mapping of request fields, such as {"max_tokens": 64}, and '
            f"not a {type(overrides).__name__}"
        )
    return dict(overrides or {})


def type_in(schema: Schema | None) -> AnswerType | None:
    """The Python type that judges the answers, if the schema is one."""
    return None if isinstance(schema, Mapping | str | os.PathLike | None) else AnswerType(schema)


def _checked(choices: object) -> list[str]:
    given = [] if isinstance(choices, str) or not isinstance(choices, Iterable) else choices
    listed = [each.value if isinstance(each, Enum) else each for each in given]
    if not all(isinstance(each, str) and each for each in listed) or len(set(listed)) < 2:
        raise InvalidInput("choices are a list of two or more different texts, and none is empty")
    # A set has another order in each process, and a `key` needs the same request again.
    return [*map(str, sorted(listed) if isinstance(choices, Set) else dict.fromkeys(listed))]


def _named(schema: Schema) -> dict[str, Any]:
    if isinstance(schema, Mapping):
        wanted = dict(schema)
    else:
        wanted = judge.schema if (judge := type_in(schema)) else _load(Path(schema))
    # What is copied from a request to OpenAI comes in its wrappers, which allow any answer.
    for wrapper in ("response_format", "json_schema"):
        wanted = wanted[wrapper] if isinstance(wanted.get(wrapper), dict) else wanted
    if "schema" not in wanted:
        wanted = {"name": "answer", "schema": wanted}
    keywords = ("type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")
    if not isinstance(wanted["schema"], dict) or wanted["schema"].keys().isdisjoint(keywords):
        raise InvalidInput(
            "the schema allows any answer; a JSON schema looks like "
            '{"type": "object", "properties": {"label": {"type": "string"}}}'
        )
    return wanted


def _load(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidInput(f"{path} is not a JSON schema in UTF-8: {error}") from None
