"""The pieces from which grammars are built, as xgrammar's structural tags write them.

Delimiters are given as text. xgrammar can also name a token by its id, but it then confuses the
cached masks of grammars that differ only in those ids.
"""

import json
from typing import Any

from batchmill.protocol import Function
from batchmill_workers.json_grammar import MAX_WHITE_SPACE

Format = dict[str, Any]

# Bounded, because a model that may write white space for ever sometimes does.
SPACE: Format = {"type": "regex", "pattern": r"[ \n]{0,4}"}
NEWLINES: Format = {"type": "regex", "pattern": r"\n{0,2}"}
_OF_NO_PARAMETERS = {"type", "properties", "required", "title", "description"}


def structural_tag(whole: Format) -> dict[str, str]:
    """A format as vLLM's `structured_outputs` takes it."""
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": whole})}


def text_without(*spellings: str) -> Format:
    return {"type": "any_text", "excludes": list(spellings)}


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def series(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def repeated(content: Format, separator: Format) -> Format:
    return series(content, {"type": "star", "content": series(separator, content)})


def json_of(schema: Any) -> Format:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": MAX_WHITE_SPACE}


def schema_of(tool: Function) -> dict[str, Any]:
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    takes_none = schema.get("properties") == {} and schema.keys() <= _OF_NO_PARAMETERS
    return (
        schema | {"additionalProperties": False}
        if takes_none and not schema.get("required")
        else schema
    )


def arguments_of(tool: Function) -> Format:
    return json_of(schema_of(tool))
