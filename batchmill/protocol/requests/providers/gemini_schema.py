"""Gemini's dialect of OpenAPI schemas, as JSON Schema."""

import re
from typing import Any

from batchmill.protocol.requests.providers.foreign import Foreign

_TYPES = {n: n for n in ("string", "number", "integer", "boolean", "array", "object", "null")}
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_SAME = {
    name: name
    for name in (
        *("title", "description", "format", "enum", "pattern", "minimum", "maximum", "default"),
        *("required", *_COUNTS),
    )
}


def json_schema_of(given: Foreign) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": given.pick("type", _TYPES)} if "type" in given else {}
    for name in ("properties", "defs", "$defs"):
        if name in given:
            members = {key: json_schema_of(each) for key, each in given.members(name)}
            schema["properties" if name == "properties" else "$defs"] = members
    if order := given.take("propertyOrdering", list):  # the model writes them in the schema's order
        members = schema.get("properties", {})
        schema["properties"] = {key: members[key] for key in map(str, order) if key in members}
        schema["properties"] |= members
    for name in ("items", "additionalProperties"):
        if name in given:
            is_flag = isinstance(given.peek(name), bool)
            schema[name] = given.take(name) if is_flag else json_schema_of(given.child(name))
    if "anyOf" in given:
        schema["anyOf"] = [json_schema_of(each) for each in given.children("anyOf")]
    if target := given.take("$ref", str) or given.take("ref", str):
        schema["$ref"] = target.replace("#/defs/", "#/$defs/")
    if "example" in given:
        schema["examples"] = [given.take("example")]
    schema |= given.renamed(_SAME)
    _restore_numbers(schema)
    return {"anyOf": [schema, {"type": "null"}]} if given.take("nullable", bool) else schema


def _restore_numbers(schema: dict[str, Any]) -> None:
    """Protocol buffers write 64-bit integers as text, and every `enum` as text too."""
    for name in schema.keys() & _COUNTS:
        schema[name] = _whole(schema[name])
    if schema.get("format") == "enum":
        del schema["format"]
    if schema.get("type") in ("integer", "number") and isinstance(schema.get("enum"), list):
        schema["enum"] = list(map(_whole, schema["enum"]))


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,19}", value) else value
