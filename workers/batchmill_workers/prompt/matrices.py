"""The two fields that hold rows of numbers: virtual tokens, and a draft's logits."""

from typing import Any

import numpy as np

from batchmill.protocol import ChatRequest, Matrix, PackedMatrix, Refusal
from batchmill_workers.engines import MAX_VECTOR_NUMBERS, EngineInfo

# A larger value can overflow half precision, and what is not a number would stay in the KV cache.
_MAX_EMBEDDING = 10_000


def virtual_tokens_for(request: ChatRequest, info: EngineInfo, adapter: str | None) -> Any:
    """See `Sampling.virtual_tokens`."""
    vectors, param = info.virtual_tokens.get(adapter or ""), "model"
    if vectors is not None and (request.prompt_embedding_table or request.images):
        other = "an image" if request.images else "`prompt_embedding_table`"
        message = f"`model` names an adapter for prompt tuning, which cannot go with {other}"
        raise Refusal(message, param=param, code="unsupported_parameter")
    if request.prompt_embedding_table:
        vectors = array_of(request.prompt_embedding_table, param := "prompt_embedding_table")
    if vectors is None:
        return None
    if vectors.shape[1] != info.hidden_size:
        raise Refusal(
            f"`{param}` has vectors of {vectors.shape[1]:,} numbers, and the model's hidden size is"
            f" {info.hidden_size:,}",
            param=param,
        )
    if not (len(vectors) and np.abs(vectors).max() <= _MAX_EMBEDDING):
        raise Refusal(f"`{param}` must hold numbers within ±{_MAX_EMBEDDING:,}", param=param)
    return vectors


def check_tuned_length(request: ChatRequest, vectors: Any, tokens: int) -> None:
    if len(vectors) + tokens > (most := MAX_VECTOR_NUMBERS // vectors.shape[1]):
        raise Refusal(
            f"with prompt tuning, a prompt of this model can have {most:,} tokens",
            param="prompt_embedding_table" if request.prompt_embedding_table else "model",
            code="context_length_exceeded",
        )


def array_of(matrix: Matrix, param: str) -> Any:
    if isinstance(matrix, PackedMatrix):
        return np.frombuffer(matrix.data, "<f4").reshape(matrix.shape)
    if len(set(map(len, matrix))) > 1:
        raise Refusal(f"the rows of `{param}` differ in length", param=param)
    with np.errstate(over="ignore"):
        return np.array(matrix, np.float32)
