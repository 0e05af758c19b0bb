"""A stored completion as the body that its endpoint returns."""

import base64
import struct
from typing import Any

import msgspec

from batchmill.protocol.results.response_object import response_of
from batchmill.protocol.stored import StoredResult, Vectors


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


def numbers_of(vectors: Vectors) -> list[list[float]]:
    return [numbers_in(each) for each in vectors.each]


def numbers_in(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))
