"""`vllm serve`, through its route for text completions, which takes and gives token ids."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from batchmill_workers.engines.endpoint.connection import ServerConnection, ServerError
from batchmill_workers.engines.endpoint.server import (
    ModelCard,
    ServerFacts,
    candidates_of,
    salt_of,
    shared_fields,
)
from batchmill_workers.engines.engine import Candidates, Output, Sampling

_ROUTE = "/v1/completions"
_CACHE_TOKENS = re.compile(
    rb'^vllm:cache_config_info\{.*kv_cache_size_tokens="(\d+)"', re.MULTILINE
)


class _Logprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]  # by "token_id:N"


class _Logprob(Struct):
    logprob: float
    rank: int


class _VllmChoice(Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _VllmUsage(Struct):
    prompt_tokens_details: _Details | None = None  # only with --enable-prompt-tokens-details


class _VllmEvent(Struct):
    choices: list[_VllmChoice] = []
    usage: _VllmUsage | None = None
    error: dict[str, Any] | None = None


class VllmServer:
    def __init__(self, connection: ServerConnection, card: ModelCard) -> None:
        self._connection, self._card = connection, card

    async def facts(self) -> ServerFacts:
        version, cache_tokens = "", 0
        with suppress(ServerError):  # a proxy may pass on only `/v1`
            version = (await self._connection.ask("/version", dict[str, str])).get("version", "")
            metrics = await self._connection.read("/metrics")
            if b'enable_prefix_caching="True"' in metrics:
                cache_tokens = sum(map(int, _CACHE_TOKENS.findall(metrics)))  # one for each rank
        card = self._card
        return ServerFacts(
            f"vllm {version}".strip(), card.root or card.id, card.max_model_len or 0, cache_tokens
        )

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self._card.id, "prompt": text, "max_tokens": 1}
        body |= {"add_special_tokens": False, "return_token_ids": True}
        reply = await self._connection.ask(_ROUTE, dict[str, Any], body)
        if not (ids := reply["choices"][0].get("prompt_token_ids")):
            raise self._connection.error(501, "it returns no token ids; use a later vLLM")
        return list(ids)

    def admit(self, sampling: Sampling) -> None:
        pass

    async def run(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        last, cached = None, 0
        async with aclosing(self._events(self._body(prompt, sampling))) as events:
            async for event in events:
                if event.error:
                    raise self._connection.error(int(event.error.get("code") or 500), event.error)
                if event.usage and (details := event.usage.prompt_tokens_details):
                    cached = details.cached_tokens or 0
                for output in map(self._output, event.choices):
                    if output.ended_by:
                        last = output  # the usage comes after it
                    else:
                        yield output
        if last:
            yield replace(last, cached_tokens=cached)

    async def _events(self, body: dict[str, Any]) -> AsyncGenerator[_VllmEvent, None]:
        if "prompt_logprobs" in body:  # which no stream has
            yield await self._connection.ask(_ROUTE, _VllmEvent, body)
            return
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with aclosing(self._connection.events(_ROUTE, body, _VllmEvent)) as events:
            async for event in events:
                yield event

    def _body(self, prompt: list[int], sampling: Sampling) -> dict[str, Any]:
        optional = {
            "seed": sampling.seed,
            "allowed_token_ids": sampling.allowed,
            "structured_outputs": sampling.structure,
            "logprobs": sampling.logprobs,
            "prompt_logprobs": sampling.prompt_logprobs,
        }
        return {
            "model": sampling.adapter or self._card.id,
            "prompt": prompt,
            "max_tokens": sampling.max_tokens,
            "min_tokens": sampling.min_tokens,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            **shared_fields(sampling),
            **salt_of(sampling),
            **{name: value for name, value in optional.items() if value is not None},
        }

    def _output(self, choice: _VllmChoice) -> Output:
        ids, ended_by = choice.token_ids or [], choice.finish_reason
        if ended_by not in ("stop", "length", None):  # such as an abort, when it shuts down
            raise self._connection.error(0, f"it gave up on a sequence ({ended_by})")
        logprobs: list[Candidates] = []
        if found := choice.logprobs:
            for token, own, top in zip(ids, found.token_logprobs, found.top_logprobs, strict=True):
                others = ((int(name.rpartition(":")[2]), its) for name, its in top.items())
                logprobs.append(candidates_of(token, own, others))
        scored = [
            [(token, its.logprob, its.rank) for token, its in position.items()]
            for position in choice.prompt_logprobs or ()
            if position
        ]
        return Output(ids, ended_by, 0, logprobs, scored)  # type: ignore[arg-type]
