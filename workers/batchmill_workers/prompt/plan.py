"""Decides how a request runs on one model: its prompt and its sampling. No engine is needed."""

from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import SAMPLING_FIELDS, ChatRequest, Refusal
from batchmill_workers.engines import EngineInfo, Sampling, TopPDecay
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.prompt.clashes import check_clashes, check_logits_size, has_controls
from batchmill_workers.prompt.closed_sets import ClosedFields, asks_for_labels, closed_fields
from batchmill_workers.prompt.drafts import RowDraft, draft_for
from batchmill_workers.prompt.grammar import (
    Closing,
    check_structure,
    closing_for,
    grammar_field,
    may_reason,
    structure_for,
)
from batchmill_workers.prompt.images import decode
from batchmill_workers.prompt.matrices import check_tuned_length, virtual_tokens_for
from batchmill_workers.prompt.rendering import TurnStart, render
from batchmill_workers.prompt.tokenizing import (
    Tokenizing,
    alone,
    fitted_prompt,
    too_long,
    whole_prompt,
)

_COMPLETION_TOKENS = 16  # OpenAI's default limit for a text completion
_CONFIDENCE_CANDIDATES = 20  # at each position; the engine computes so many for all of a step
MAX_ECHOED_TOKENS = 1 << 21  # in the choices after the first, where they cost the engine nothing


class Plan(Struct, frozen=True):
    request: ChatRequest
    prompt: list[int]
    reasoning_open: bool
    sampling: Sampling
    limited_by_context: bool  # whether `max_model_len` comes before the row's own limit
    images: list[tuple[int, str]] = []  # where each starts in the prompt, and its digest
    guided: bool = False  # whether a grammar governs the turn's delimiters
    shortened: bool = False  # whether some of the row's input was cut
    closing: Closing | None = None  # for a thinking budget
    draft: RowDraft | None = None
    closed: ClosedFields | None = None  # for confidence

    @property
    def prompt_tokens(self) -> int:
        """What the model reads before it writes, virtual tokens included."""
        return len(self.prompt) + self.sampling.num_virtual_tokens


def plan_for(
    model: Model, tokenizer: Tokenizer, info: EngineInfo, request: ChatRequest, adapter: str | None
) -> Plan:
    """Raises `Refusal` for a request that this model cannot run."""
    return alone(tokenizer, planning(model, tokenizer, info, request, adapter))


def planning(
    model: Model, tokenizer: Tokenizer, info: EngineInfo, request: ChatRequest, adapter: str | None
) -> Tokenizing[Plan]:
    try:
        return (yield from _plan(model, tokenizer, info, request, adapter))
    except RecursionError:
        raise Refusal("the request is nested too deeply") from None


def _plan(
    model: Model, tokenizer: Tokenizer, info: EngineInfo, request: ChatRequest, adapter: str | None
) -> Tokenizing[Plan]:
    bias = {int(token): value for token, value in request.logit_bias.items()}
    for param, ids in (
        ("prompt", request.prompt if isinstance(request.prompt, list) else ()),
        ("prompt_token_ids", request.prompt_token_ids),
        ("stop_token_ids", request.stop_token_ids),
        ("logit_bias", bias),
        ("allowed_token_ids", request.allowed_token_ids),
        ("draft_input_ids", request.draft_input_ids),
        ("top_p_reset_ids", _reset_ids(request)),
    ):
        if ids and max(ids) >= info.vocab_size:
            message = f"`{param}`: {max(ids)} is outside the vocabulary of {info.vocab_size} tokens"
            raise Refusal(message, param=param)
    if images := request.images:
        _check_images(info, list(images))
    check_structure(request)
    virtual = virtual_tokens_for(request, info, adapter)
    context = info.max_model_len - (0 if virtual is None else len(virtual))
    if (limit := request.token_limit) is None:
        limit = _COMPLETION_TOKENS if request.is_completion else info.defaults.get("max_tokens")
    elif limit == 0:
        limit = 1  # the least that an engine writes; the token is then dropped
    prompt, start, is_cut = yield from fitted_prompt(
        model, tokenizer, request, info, context, limit
    )
    structure = structure_for(model, request, start)
    if virtual is not None:
        check_tuned_length(request, virtual, len(prompt))

    seen = None
    if images and info.vision:
        seen = info.vision.process(prompt, decode(images))
        prompt = seen.prompt

    room = context - len(prompt)
    if room < max(1, request.min_tokens):
        wanted = f" and `min_tokens` is {request.min_tokens}" if room > 0 else ""
        pictured = " with its images" if images else ""
        tuned = "" if virtual is None else f" after {len(virtual)} of prompt tuning"
        size = f"{len(prompt)} tokens{pictured}{tuned}{wanted}"
        raise too_long(model, request, size, info.max_model_len)
    if request.echo:
        _check_echo(request, len(prompt))
    scored = request.prompt_logprobs
    if request.echo and request.logprobs:
        scored = max(scored or 0, request.top_logprobs)
    eos = () if request.ignore_eos else (i for i in model.profile.eos if i < info.vocab_size)
    settings = {
        name: value
        for name in SAMPLING_FIELDS
        if (value := getattr(request, name)) is not None
        or (value := info.defaults.get(name)) is not None
    }
    if request.beam_width > 1:
        settings = {"temperature": 0}
    elif _wants_likeliest(model, request, start):  # which the model's own penalties would shift
        settings = {name: v for name, v in settings.items() if getattr(request, name) is not None}
        settings["temperature"] = 0
    sampling = Sampling(
        max_tokens=min(max(limit, request.min_tokens), room) if limit else room,
        stop_token_ids=sorted({*eos, *request.stop_token_ids}),
        min_tokens=request.min_tokens,
        # As in vLLM, -1 is no seed.
        seed=None if request.seed is None or request.seed == -1 else request.seed % 2**63,
        logit_bias=bias,
        banned=_banned(tokenizer, request.bad_words, info.vocab_size),
        structure=structure,
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=scored,
        adapter=None if adapter in info.virtual_tokens else adapter,
        media=seen.media if seen else None,
        allowed=request.allowed_token_ids,
        ngram=request.no_repeat_ngram_size,
        virtual_tokens=virtual,
        cache_salt=request.cache_salt,
        **settings,
    )
    if info.admit:
        sampling = info.admit(sampling, grammar_field(request))
    guided = "structural_tag" in (structure or ())
    limited, places = not limit or limit > room, seen.images if seen else []
    plan = Plan(request, prompt, start.reasoning_open, sampling, limited, places, guided, is_cut)
    return _with_controls(model, tokenizer, info, plan, start) if has_controls(request) else plan


def prompt_for(
    model: Model, tokenizer: Tokenizer, info: EngineInfo, request: ChatRequest
) -> list[int]:
    """The prompt that its plan would have, even if that does not fit. Raises `Refusal`."""
    if request.truncate_prompt_tokens is not None or request.shorten is not None:
        return plan_for(model, tokenizer, info, request, None).prompt
    if request.prompt == "":
        return tokenizer.opening * (request.add_special_tokens is not False)
    if images := request.images:
        _check_images(info, list(images))
    check_structure(request)
    unlimited = replace(request, truncate_prompt_tokens=-1)
    prompt, _ = alone(tokenizer, whole_prompt(model, tokenizer, unlimited, info))
    return info.vision.process(prompt, decode(images)).prompt if images and info.vision else prompt


def is_greedy_by_default(model: Model, request: ChatRequest) -> bool:
    """Whether its plan will have a temperature of 0 that nobody set. Raises `Refusal`."""
    check_structure(request)
    if not asks_for_labels(request):
        return False
    if request.is_completion or not model.profile.reasoning:
        return True
    return bool(request.messages) and _wants_likeliest(model, request, render(model, request)[1])


def _wants_likeliest(model: Model, request: ChatRequest, start: TurnStart) -> bool:
    """Reasoning is sampled, since at temperature 0 it tends to loop."""
    reasons = may_reason(model, start) and request.thinking_token_budget != 0
    return not reasons and asks_for_labels(request)


def _with_controls(
    model: Model, tokenizer: Tokenizer, info: EngineInfo, plan: Plan, start: TurnStart
) -> Plan:
    request, sampling = plan.request, plan.sampling
    check_clashes(request, info, sampling)
    check_logits_size(request, info.vocab_size, len(plan.prompt), sampling.max_tokens)
    if request.top_p_decay < 1 and sampling.temperature > 0:
        decay = TopPDecay(request.top_p_decay, request.top_p_min, _reset_ids(request))
        sampling = replace(sampling, decay=decay)
    closing = closing_for(model, request, start)
    if closing and closing.structure and info.admit:
        rest = info.admit(replace(sampling, structure=closing.structure), grammar_field(request))
        closing = replace(closing, structure=rest.structure)
    draft = draft_for(tokenizer, request, info, sampling)
    if closed := closed_fields(request) if request.return_confidence else None:
        sampling = replace(sampling, logprobs=max(sampling.logprobs or 0, _CONFIDENCE_CANDIDATES))
    return replace(plan, sampling=sampling, closing=closing, draft=draft, closed=closed)


def _reset_ids(request: ChatRequest) -> list[int]:
    given = request.top_p_reset_ids
    return given if isinstance(given, list) else [given]


def _check_echo(request: ChatRequest, tokens: int) -> None:
    each = 2 + request.top_logprobs if request.logprobs else 1
    if (request.n - 1) * tokens * each > MAX_ECHOED_TOKENS:
        raise Refusal(
            f"`echo` would repeat more than {MAX_ECHOED_TOKENS:,} tokens and log probabilities"
            " in the further choices; lower `n`",
            param="echo",
        )


def _check_images(info: EngineInfo, places: list[str]) -> None:
    if (vision := info.vision) is None:
        why = info.why_no_vision or "this model takes only text, and no image_url"
        raise Refusal(f"`{places[0]}`: {why}", param=places[0], code="unsupported_parameter")
    if len(places) > vision.max_images:
        raise Refusal(
            f"`messages` hold {len(places)} images, and a row can have {vision.max_images};"
            " the engine argument `limit_mm_per_prompt` can raise that, if the model takes more",
            param=places[vision.max_images],
        )


def _banned(tokenizer: Tokenizer, words: list[str], vocab_size: int) -> list[list[int]]:
    """Each word as it starts a text, and after a space. vLLM often leaves the second out."""
    forms = (form for word in words for form in (word.lstrip() or word, f" {word.lstrip()}"))
    unique = dict.fromkeys(tuple(tokenizer.encode(form)) for form in forms)
    return [list(ids) for ids in unique if ids and max(ids) < vocab_size]
