"""A stored completion as the body that its endpoint returns."""

import base64
import re
import secrets
import struct
from typing import Any

import msgspec
from msgspec.structs import replace

from batchmill.protocol.results.response_object import response_of
from batchmill.protocol.stored import Completion, StoredResult, Vectors

# The random part of a completion's id or a tool call's. Within a text, the quotes are escaped.
_ID = re.compile(rb'(\{"id":"(?:[a-z]+[-_])?)([0-9a-f]{8,})(?=")')


def body_text(record: StoredResult) -> bytes:
    completion = record.completion
    assert completion
    if completion.vectors or completion.echo:
        return msgspec.json.encode(body_of(record, msgspec.json.decode(completion.body)))
    return completion.body


def body_of(record: StoredResult, stored: dict[str, Any]) -> dict[str, Any]:
    """`stored` is the completion's own `body`, decoded."""
    completion = record.completion
    assert completion
    if completion.echo:
        return response_of(stored, completion.echo, msgspec.json.decode(record.metadata))
    if not (vectors := completion.vectors):
        return stored
    written = (
        [base64.b64encode(each).decode() for each in vectors.each]
        if vectors.as_base64
        else numbers_of(vectors)
    )
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(written)]
    return stored | {"data": data}


def shared_copy(completion: Completion) -> Completion:
    """The same answer for an identical row, with ids of its own."""
    body = _ID.sub(lambda id: id[1] + secrets.token_hex()[: len(id[2])].encode(), completion.body)
    return replace(completion, body=body, shared=True)


def numbers_of(vectors: Vectors) -> list[list[float]]:
    return [numbers_in(each) for each in vectors.each]


def numbers_in(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))
