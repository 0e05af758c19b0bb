"""The pieces from which grammars are built, as xgrammar's structural tags write them."""

import json
from typing import Any

from batchmill.messages import Function

Format = dict[str, Any]

# Bounded, because a model that may write white space for ever sometimes does.
SPACE: Format = {"type": "regex", "pattern": r"[ \n]{0,4}"}
NEWLINES: Format = {"type": "regex", "pattern": r"\n{0,2}"}
_MAX_INDENT = 64
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def structural_tag(whole: Format) -> dict[str, str]:
    """A format as vLLM's `structured_outputs` takes it."""
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": whole})}


def text_without(*spellings: str) -> Format:
    return {"type": "any_text", "excludes": list(spellings)}


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def token(spelling: str, token_id: int | None) -> Format:
    """The token itself if it is one, so that the model cannot spell it out instead."""
    return text(spelling) if token_id is None else {"type": "token", "token": token_id}


def until(spelling: str, token_id: int | None) -> Format:
    """Anything, and then this delimiter."""
    if token_id is None:
        return series(text_without(spelling), text(spelling))
    return series({"type": "any_tokens", "exclude_tokens": [token_id]}, token(spelling, token_id))


def series(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def repeated(content: Format, separator: Format) -> Format:
    return series(content, {"type": "star", "content": series(separator, content)})


def json_of(schema: Any) -> Format:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": _MAX_INDENT}


def bounded(node: Any) -> Any:
    """A format from elsewhere, with a bound on the white space in its JSON."""
    if isinstance(node, list):
        return [bounded(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "json_schema":
        return node | {"max_whitespace_cnt": _MAX_INDENT}
    return {key: bounded(value) for key, value in node.items()}


def schema_of(tool: Function) -> dict[str, Any]:
    return {"type": "object"} | (tool.parameters or _NO_PARAMETERS)


def arguments_of(tool: Function) -> Format:
    return json_of(schema_of(tool))
