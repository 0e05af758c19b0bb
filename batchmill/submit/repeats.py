"""Telling which rows ask for the same thing, however their JSON is spelled."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec

# The model is shown what these keys hold as it is written, or must answer in its order.
_AS_WRITTEN = frozenset({"arguments", "json", "parameters", "schema"})
_HOLDERS = ("response_format", "structured_outputs", "tools")

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def request_hash(request: dict[str, Any]) -> bytes:
    """The same for two requests only if they differ at most in an order of keys that is unseen.

    The model's name is left out. Caches store this, so it must not change.
    """
    found = hashlib.sha256(_encode_sorted(request | {"model": None}))
    holders = [request[name] for name in _HOLDERS if name in request]
    for message in request.get("messages") or ():
        if "tool_calls" in message:
            holders.append(message["tool_calls"])
    if holders:
        found.update(_encode(list(_as_written(holders))))
    if arguments := request.get("chat_template_kwargs"):
        found.update(_encode([arguments[name] for name in sorted(arguments)]))
    return found.digest()[:16]


def _as_written(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for each in value:
            yield from _as_written(each)
    elif isinstance(value, dict):
        for name in sorted(value):
            yield from [value[name]] if name in _AS_WRITTEN else _as_written(value[name])
