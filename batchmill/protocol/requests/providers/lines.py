"""Telling whose line a row is, by the key that holds its request."""

import re
from collections.abc import Callable
from contextlib import closing
from typing import Any

import msgspec
from msgspec import Raw

from batchmill.protocol.requests.providers import anthropic, bedrock, gemini, sharegpt
from batchmill.protocol.requests.providers.foreign import Foreign
from batchmill.protocol.requests.request import REQUEST_NAMES

ID_KEYS = ("recordId", "key", "id")

# The second argument gathers what belongs in the row's metadata.
Translator = Callable[[Foreign, dict[str, Any]], dict[str, Any]]


def _vertex(line: Foreign, kept: dict[str, Any]) -> dict[str, Any]:
    request = line.child("request")
    if "anthropic_version" in request:
        return anthropic.translate(request)
    return gemini.translate(request, kept)


WRAPPERS: dict[str, Translator] = {
    "params": lambda line, kept: anthropic.translate(line.child("params")),
    "modelInput": lambda line, kept: bedrock.translate(line.child("modelInput"), kept),
    "request": _vertex,
    "contents": gemini.translate,
    "conversations": sharegpt.translate,
}
# Vertex hands a line's other keys back with its result, and data sets have columns of their own.
_WITH_OWN_DATA = {"request": {"request"}, "conversations": sharegpt.KEYS}
_NESTED = re.compile(rb'"?(?: |\\[nrt])*+[\[{]')  # a list or an object, or JSON text of one


def wrapper_in(fields: dict[str, Raw]) -> str | None:
    """Plain text under one of these keys is a record's column, and no request."""
    return next((n for n in WRAPPERS if n in fields and _NESTED.match(fields[n])), None)


def translate(wrapper: str, fields: dict[str, Raw], kept: dict[str, Any]) -> dict[str, Any]:
    """The request, or a `Refusal`. Either way, `kept` gains what belongs in the metadata."""
    if read := _WITH_OWN_DATA.get(wrapper):
        kept |= {n: value for n, value in fields.items() if not (n in read or n in REQUEST_NAMES)}
    line = Foreign({n: msgspec.json.decode(value) for n, value in fields.items() if n not in kept})
    with closing(line):
        body = WRAPPERS[wrapper](line, kept)
        line.refuse_the_rest()
    return {name: value for name, value in body.items() if value is not None}
