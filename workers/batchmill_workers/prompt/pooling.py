"""The token ids of a row for embeddings or rerank. No engine is needed."""

from typing import Any

import tokenizers
from msgspec import Struct

from batchmill.protocol import (
    EMBEDDINGS_URL,
    RERANK_URL,
    EmbeddingRequest,
    PoolingRequest,
    Refusal,
    RerankRequest,
    ServiceError,
)
from batchmill_workers.engines import EngineInfo, PoolerInput
from batchmill_workers.profile import PoolingProfile
from batchmill_workers.prompt.shortening import most_of_spans, with_spans_cut
from batchmill_workers.prompt.tokenizing import MAX_TOKENIZED_CHARACTERS

MAX_ROW_TOKENS = 1 << 20
_MAX_TOKEN_LENGTH = 64  # in characters, on average; only so much of a long text is tokenized
_TAKES = {
    None: "this model generates text; for one that can embed too, set the engine argument"
    " `runner: pooling`",
    "embed": f"this model only embeds text; give `embed`, or rows with the `url` {EMBEDDINGS_URL}",
    "rerank": f"this model only reranks; use rows with the `url` {RERANK_URL}",
}

_NO_TOKEN_IDS = (
    "`input` holds token ids, which give wrong vectors unless they are of this model's own"
    " tokenizer; send text, as LangChain does with `check_embedding_ctx_length=False`, or set"
    " `accept_token_ids` in the model's config"
)

# The ids, where the second text starts, and how many tokens there were, if they were all counted.
_Tokens = tuple[list[int], int | None, int | None]


class PoolingPlan(Struct, frozen=True):
    request: PoolingRequest
    inputs: list[PoolerInput]
    shortened: bool


def wrong_model(info: EngineInfo) -> Refusal:
    task = info.pooler.task if info.pooler else None
    return Refusal(_TAKES[task], param="model", code="unsupported_parameter")


def _cut(encoded: Any, length: int) -> None:
    """An encoding keeps what its last cut took off, in pieces, and a pair has every two joined."""
    encoded.truncate(length + 1)
    encoded.truncate(length)


class PoolingPlanner:
    """Threads can share it."""

    def __init__(self, profile: PoolingProfile, info: EngineInfo, takes_ids: bool = False) -> None:
        assert info.pooler
        if not hasattr(info.tokenizer, "backend_tokenizer"):
            raise ServiceError("a model for embeddings or rerank needs a tokenizer.json")
        self._profile = profile
        self._info = info
        self._takes_ids = takes_ids
        self._pooler = info.pooler
        self._tokenizer = tokenizers.Tokenizer.from_str(info.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._added = self._tokenizer.num_special_tokens_to_add(info.pooler.task == "rerank")

    def plan(self, request: PoolingRequest, adapter: str | None) -> PoolingPlan:
        """Raises `Refusal` for a request that this model cannot run."""
        if isinstance(request, RerankRequest) != (self._pooler.task == "rerank"):
            raise wrong_model(self._info)
        room = self._limit(request) - self._added
        if isinstance(request, RerankRequest):
            encoded, is_all = self._encode(request.query)
            name, query = "documents", (encoded, len(encoded), is_all)
            _cut(encoded, room)  # each pair has a copy
            found = (self._pair(query, self._encode(text), room) for text in request.documents)
        else:
            self._check_dimensions(request)
            name, prefix = "input", self._profile.prefix_for(request.input_type)
            texts = [self._shortened(request, n, prefix, room) for n in range(len(request.input))]
            found = (self._single(given, prefix, room) for given in texts)
        inputs, total, truncated = [], 0, False
        for number, (ids, second, whole) in enumerate(found):
            truncated |= whole != len(ids)
            if truncated and request.truncate_prompt_tokens is None:
                raise self._too_long(f"{name}[{number}]", whole)
            if not ids or max(ids) >= self._info.vocab_size:
                problem = "has a token outside the vocabulary" if ids else "has no tokens"
                raise Refusal(f"`{name}[{number}]` {problem}", param=name)
            if (total := total + len(ids)) > MAX_ROW_TOKENS:
                message = f"the row has over {MAX_ROW_TOKENS:,} tokens; split `{name}` among rows"
                raise Refusal(message, param=name, status=413)
            inputs.append(PoolerInput(ids, second, adapter, request.cache_salt))
        is_shortened = isinstance(request, EmbeddingRequest) and texts != request.input
        return PoolingPlan(request, inputs, truncated or is_shortened)

    def text_of(self, given: PoolerInput) -> str:
        return str(self._tokenizer.decode(given.ids, skip_special_tokens=False))

    def _limit(self, request: PoolingRequest) -> int:
        wanted, context = request.truncate_prompt_tokens, self._info.max_model_len
        limit = context if wanted is None or wanted == -1 else min(wanted, context)
        if limit <= self._added:
            param = "truncate_prompt_tokens"
            raise Refusal(f"`{param}` would leave nothing of the text", param=param)
        return limit

    def _check_dimensions(self, request: EmbeddingRequest) -> None:
        if (request.dimensions or 0) > self._pooler.dimensions:
            message = f"`dimensions` is above the {self._pooler.dimensions} that this model has"
            raise Refusal(message, param="dimensions")

    def _encode(self, text: str) -> tuple[Any, bool]:
        """Also whether that is all of the text."""
        most = min(self._info.max_model_len * _MAX_TOKEN_LENGTH, MAX_TOKENIZED_CHARACTERS)
        start = text[:most].lower() if self._profile.lowercases else text[:most]
        (encoded,) = self._tokenizer.encode_batch_fast([start], add_special_tokens=False)
        return encoded, len(text) <= most

    def _shortened(
        self, request: EmbeddingRequest, index: int, prefix: str, room: int
    ) -> str | list[int]:
        given = request.input[index]
        if request.shorten is None or not isinstance(given, str):
            return given
        spans = [span for span in request.shorten if span[0] == index]

        def tokens_with(kept: int) -> int | None:
            encoded, is_all = self._encode(prefix + with_spans_cut(given, spans, index, kept))
            return len(encoded) if is_all else None

        if (size := tokens_with(len(given))) is not None and size <= room:
            return given
        return with_spans_cut(given, spans, index, most_of_spans(tokens_with, spans, room))

    def _single(self, given: str | list[int], prefix: str, room: int) -> _Tokens:
        if isinstance(given, list):
            if not self._takes_ids:
                raise Refusal(_NO_TOKEN_IDS, param="input", code="unsupported_parameter")
            return given[: room + self._added], None, len(given)
        encoded, is_all = self._encode(prefix + given)
        whole = len(encoded) + self._added
        _cut(encoded, room)
        return self._tokenizer.post_process(encoded).ids, None, whole if is_all else None

    def _pair(self, query: tuple[Any, int, bool], document: tuple[Any, bool], room: int) -> _Tokens:
        """As in transformers, the longer of the two is cut first. `query` has its full length."""
        first, second = tokenizers.Encoding.merge([query[0]]), document[0]
        whole = query[1] + len(second) + self._added
        shorter, longer = (first, second) if query[1] <= len(second) else (second, first)
        if whole - self._added > room:
            _cut(shorter, room // 2)
            _cut(longer, room - len(shorter))
        pair = self._tokenizer.post_process(first, second)
        has_types = "token_type_ids" in self._info.tokenizer.model_input_names
        start = pair.type_ids.count(0) if has_types else None
        return pair.ids, start, whole if query[2] and document[1] else None

    def _too_long(self, place: str, tokens: int | None) -> Refusal:
        size = "far more than fits" if tokens is None else f"{tokens} tokens"
        size += " with the query" * (self._pooler.task == "rerank")
        return Refusal(
            f"`{place}` is too long: it has {size}, and the model takes"
            f" {self._info.max_model_len}; name a column to `shorten`, or set"
            " `truncate_prompt_tokens` to -1",
            param=place,
            code="context_length_exceeded",
        )
