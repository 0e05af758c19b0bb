"""Writes the result of a row for embeddings or rerank."""

import secrets
import time
from typing import Any

import msgspec
import numpy as np

from batchmill.protocol import Completion, EmbeddingRequest, Refusal, RerankRequest, Usage, Vectors
from batchmill_workers.engines import Pooled, Pooler
from batchmill_workers.prompt import PoolingPlan

_FLOAT32 = "<f4"


def pooled_completion(
    pooler: Pooler, plan: PoolingPlan, outputs: list[Pooled], name: str, fingerprint: str
) -> Completion:
    """`name` is the model's."""
    request, numbers = plan.request, [np.frombuffer(each.data, _FLOAT32) for each in outputs]
    if not all(np.isfinite(each).all() for each in numbers):
        message = "the model's output is not a number; try the engine argument `dtype: float32`"
        raise Refusal(message, code="generation_failed", status=422)
    tokens = sum(len(given.ids) for given in plan.inputs)
    body: dict[str, Any] = {
        "id": f"{'embd' if pooler.task == 'embed' else 'rerank'}-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": request.model or name,
        "system_fingerprint": fingerprint,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    vectors = None
    if isinstance(request, RerankRequest):
        body["results"] = _ranked(request, [float(each[0]) for each in numbers])
    else:
        body["object"] = "list"
        shortened = [_shortened(each, request, pooler.normalizes) for each in numbers]
        vectors = Vectors(shortened, request.encoding_format == "base64")
    usage = Usage(tokens, sum(each.cached_tokens for each in outputs))
    flags = ("input_shortened", "truncated") if plan.shortened else ()
    return Completion(msgspec.json.encode(body), usage, flags, (), fingerprint, vectors=vectors)


def _shortened(vector: np.ndarray, request: EmbeddingRequest, normalizes: bool) -> bytes:
    kept = vector[: request.dimensions]
    if normalizes and len(kept) < len(vector):
        kept = kept / (np.linalg.norm(kept) or 1)
    return kept.astype(_FLOAT32, copy=False).tobytes()


def _ranked(request: RerankRequest, scores: list[float]) -> list[dict[str, Any]]:
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
    return [
        {"index": at, "document": {"text": request.documents[at]}, "relevance_score": scores[at]}
        for at in best
    ]
