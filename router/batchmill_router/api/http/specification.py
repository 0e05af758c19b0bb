"""/openapi.json. Routes read their own bodies, so each says here what it takes."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

Schema = dict[str, Any]

_OPEN_PATHS = ("/health", "/ready")
_TEXT, _OR_NULL = {"type": "string"}, {"type": ["string", "null"]}
_ERROR = {"message": _TEXT, "type": _TEXT, "param": _OR_NULL, "code": _OR_NULL}
_FAILURE = {"type": "object", "properties": {"error": {"type": "object", "properties": _ERROR}}}

_components: dict[str, Schema] = {}


def takes_json(*kinds: type, one_or_many: str | None = None) -> Schema:
    """A body with the fields of all these structs. One that is a list may also be its only item."""
    _, found = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    first, *others = (found.pop(kind.__name__) for kind in kinds)
    _components.update(found)
    for other in others:
        first["properties"] |= other["properties"]
    if one_or_many:
        many = first["properties"][one_or_many]
        first["properties"][one_or_many] = {"anyOf": [many, many["items"]]}
    return _body("application/json", first)


def takes_form(file: str, *fields: str) -> Schema:
    properties = {file: _TEXT | {"format": "binary"}} | dict.fromkeys(fields, _TEXT)
    return _body(
        "multipart/form-data", {"type": "object", "properties": properties, "required": [file]}
    )


def _body(media_type: str, schema: Schema) -> Schema:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def specification_of(app: FastAPI) -> Schema:
    document = get_openapi(title="Batchmill", version="1", routes=app.routes)
    bearer = {"key": {"type": "http", "scheme": "bearer"}}
    document["components"] = {"schemas": _components, "securitySchemes": bearer}
    failure = {"description": "An error", "content": {"application/json": {"schema": _FAILURE}}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # a bad parameter gets 400
            operation["responses"]["default"] = failure
            operation["security"] = [] if path in _OPEN_PATHS else [{"key": []}]
    return document
