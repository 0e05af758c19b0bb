"""Decides how a request runs on one model: its prompt and its sampling. No engine is needed."""

import re

from msgspec import Struct

from batchmill.errors import Refusal
from batchmill.request import ChatRequest
from batchmill_workers.engine import EngineInfo, Sampling
from batchmill_workers.grammar import structure_for
from batchmill_workers.model import Model
from batchmill_workers.prompt import Opening, opening_of, render
from batchmill_workers.tokenizer import Tokenizer

_DEFAULTED = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_SURROGATE = re.compile("[\\ud800-\\udfff]")
_LONGEST_TOKEN = 256  # in characters; it spares tokenizing a prompt that cannot fit


class Plan(Struct, frozen=True):
    request: ChatRequest
    prompt: list[int]
    reasoning_open: bool
    sampling: Sampling
    limited_by_context: bool  # whether `max_model_len` comes before the row's own limit

    @property
    def guided(self) -> bool:
        """Whether a grammar governs the turn's delimiters."""
        return "structural_tag" in (self.sampling.structure or ())


def plan_for(
    model: Model, tokenizer: Tokenizer, info: EngineInfo, request: ChatRequest, adapter: str | None
) -> Plan:
    """Raises `Refusal` for a request that this model cannot run."""
    bias = {int(token): value for token, value in request.logit_bias.items()}
    for param, ids in (
        ("prompt_token_ids", request.prompt_token_ids),
        ("stop_token_ids", request.stop_token_ids),
        ("logit_bias", bias),
    ):
        if ids and max(ids) >= info.vocab_size:
            message = f"`{param}`: {max(ids)} is outside the vocabulary of {info.vocab_size} tokens"
            raise Refusal(message, param=param)
    try:
        prompt, opening = _prompt(model, tokenizer, request, info)
        structure = structure_for(model, request, opening)
    except RecursionError:
        raise Refusal("the request is nested too deeply") from None

    room = info.max_model_len - len(prompt)
    if room < max(1, request.min_tokens):
        wanted = f" and `min_tokens` is {request.min_tokens}" if room > 0 else ""
        raise _too_long(request, f"{len(prompt)} tokens{wanted}", info.max_model_len)
    limit = request.token_limit or info.defaults.get("max_tokens")
    eos = () if request.ignore_eos else (i for i in model.profile.eos if i < info.vocab_size)
    settings = {
        name: value
        for name in _DEFAULTED
        if (value := getattr(request, name)) is not None
        or (value := info.defaults.get(name)) is not None
    }
    sampling = Sampling(
        max_tokens=min(max(limit, request.min_tokens), room) if limit else room,
        stop_token_ids=sorted({*eos, *request.stop_token_ids}),
        min_tokens=request.min_tokens,
        logit_bias=bias,
        banned=_banned(tokenizer, request.bad_words, info.vocab_size),
        structure=structure,
        logprobs=request.top_logprobs if request.logprobs else None,
        adapter=adapter,
        **settings,
    )
    return Plan(request, prompt, opening.reasoning_open, sampling, not limit or limit > room)


def _prompt(
    model: Model, tokenizer: Tokenizer, request: ChatRequest, info: EngineInfo
) -> tuple[list[int], Opening]:
    context = info.max_model_len
    if prompt := request.prompt_token_ids:
        if request.callable_tools and (why := model.why_no_calls()):
            raise Refusal(f"`tools`: {why}", param="tools", code="unsupported_parameter")
        text = tokenizer.spell(prompt[-context:])[0] if model.profile.reasoning else ""
        return prompt, opening_of(model, text, len(text))
    text, opening = render(model, request)
    if len(text) > context * _LONGEST_TOKEN:
        raise _too_long(request, f"{len(text)} characters", context)
    if not text.isascii() and _SURROGATE.search(text):
        raise Refusal("`messages` hold a lone surrogate, which is not text", param="messages")
    if not (prompt := tokenizer.encode(text)):
        raise Refusal("the chat template makes an empty prompt of `messages`", param="messages")
    if max(prompt) >= info.vocab_size:
        token = tokenizer.decode([max(prompt)])
        message = f"`messages` hold {token}, a token that the model's weights lack"
        raise Refusal(message, param="messages")
    return prompt, opening


def _banned(tokenizer: Tokenizer, words: list[str], vocab_size: int) -> list[list[int]]:
    """Each word as it starts a text, and after a space. vLLM often leaves the second out."""
    forms = (form for word in words for form in (word.lstrip() or word, f" {word.lstrip()}"))
    unique = dict.fromkeys(tuple(tokenizer.encode(form)) for form in forms)
    return [list(ids) for ids in unique if ids and max(ids) < vocab_size]


def _too_long(request: ChatRequest, size: str, context: int) -> Refusal:
    return Refusal(
        f"the prompt is too long: it has {size}, and the model's context (`max_model_len`)"
        f" holds {context} tokens, the answer included",
        param="prompt_token_ids" if request.prompt_token_ids else "messages",
        code="context_length_exceeded",
    )
