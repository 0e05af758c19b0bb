"""SGLang's server, through its own route `/generate`."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec import Struct

from batchmill_workers.engines.endpoint.connection import ServerConnection
from batchmill_workers.engines.endpoint.server import (
    ModelCard,
    ServerFacts,
    candidates_of,
    cannot,
    salt_of,
    shared_fields,
)
from batchmill_workers.engines.engine import Output, Sampling

_Score = tuple[float | None, int, str | None]  # minus infinity is null


class _SglangSettings(Struct):
    version: str = ""
    max_req_len: int = 0
    max_total_num_tokens: int = 0  # of one data-parallel rank
    dp_size: int = 1
    disable_radix_cache: bool = False
    enable_deterministic_inference: bool = False
    incremental_streaming_output: bool = False  # or else each event has all the tokens so far


class _Loaded(Struct):
    model_path: str


class _Tokens(Struct):
    tokens: list[int]


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _About(Struct):
    finish_reason: _Finish | None = None
    cached_tokens: int = 0
    output_token_logprobs: list[_Score] = []
    output_top_logprobs: list[list[_Score] | None] = []


class _SglangEvent(Struct):
    output_ids: list[int] = []
    meta_info: _About | None = None
    error: dict[str, Any] | None = None


class SglangServer:
    def __init__(self, connection: ServerConnection, card: ModelCard) -> None:
        self._connection, self._card = connection, card
        self._settings, self._context = _SglangSettings(), 0

    async def facts(self) -> ServerFacts:
        self._settings = its = await self._connection.ask("/server_info", _SglangSettings)
        loaded = await self._connection.ask("/model_info", _Loaded)
        self._context = its.max_req_len or (self._card.max_model_len or 1) - 1
        cache_tokens = 0 if its.disable_radix_cache else its.max_total_num_tokens * its.dp_size
        return ServerFacts(f"sglang {its.version}", loaded.model_path, self._context, cache_tokens)

    async def tokenize(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return (await self._connection.ask("/v1/tokenize", _Tokens, body)).tokens

    def admit(self, sampling: Sampling) -> None:
        is_seeded = sampling.seed is not None and sampling.temperature > 0
        if is_seeded and not self._settings.enable_deterministic_inference:
            raise cannot("seed", "SGLang ignores it without --enable-deterministic-inference")
        if sampling.logprobs is not None and sampling.temperature not in (0, 1):
            why = "SGLang scales log probabilities by it; for those or a confidence, use 0 or 1"
            raise cannot("temperature", why)
        if sampling.prompt_logprobs is not None:
            raise cannot("prompt_logprobs", "only vLLM's server scores a prompt for Batchmill")
        if sampling.allowed:
            raise cannot("allowed_token_ids", "SGLang has no such field")

    async def run(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        body, seen = self._body(prompt, sampling), 0
        async with aclosing(self._connection.events("/generate", body, _SglangEvent)) as events:
            async for event in events:
                if not (about := event.meta_info):
                    code = (event.error or {}).get("code")
                    raise self._connection.error(int(code or 500), event.error)
                if (finish := about.finish_reason) and finish.type not in ("stop", "length"):
                    raise self._connection.error(finish.status_code or 0, finish.message)
                ids, scores = event.output_ids[seen:], about.output_token_logprobs[seen:]
                tops = about.output_top_logprobs[seen:] or [None] * len(scores)
                logprobs = [
                    candidates_of(*_pair(own), map(_pair, top or ()))
                    for own, top in zip(scores, tops, strict=False)
                ]
                if sampling.logprobs is not None:  # both lists can grow until the event is sent
                    ids, logprobs = ids[: len(logprobs)], logprobs[: len(ids)]
                seen += 0 if self._settings.incremental_streaming_output else len(ids)
                ended_by = finish.type if finish else None
                yield Output(ids, ended_by, about.cached_tokens, logprobs)  # type: ignore[arg-type]

    def _body(self, prompt: list[int], sampling: Sampling) -> dict[str, Any]:
        # With speculative decoding, it refuses a limit that reaches to the context's end.
        is_open = len(prompt) + sampling.max_tokens >= self._context
        fields = shared_fields(sampling) | {
            "max_new_tokens": None if is_open else sampling.max_tokens,
            "min_new_tokens": sampling.min_tokens,
            "ignore_eos": not sampling.stop_token_ids,  # since it ignores those too
            "no_stop_trim": True,
        }
        if sampling.seed is not None:
            fields["sampling_seed"] = sampling.seed
        for kind, text in (sampling.structure or {}).items():
            fields["ebnf" if kind == "grammar" else kind] = text
        body = {"input_ids": prompt, "sampling_params": fields, "stream": True, **salt_of(sampling)}
        if sampling.logprobs is not None:
            body |= {"return_logprob": True, "top_logprobs_num": sampling.logprobs}
        return body | ({"lora_path": sampling.adapter} if sampling.adapter else {})


def _pair(score: _Score) -> tuple[int, float]:
    return score[1], -math.inf if score[0] is None else score[0]
