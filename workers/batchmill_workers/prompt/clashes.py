"""Which decoding controls a row uses, and whether they can work together and on this engine."""

from operator import attrgetter
from typing import Any

from batchmill.protocol import SAMPLING_FIELDS, ChatRequest, Refusal
from batchmill_workers.engines import EngineInfo, Sampling
from batchmill_workers.prompt.grammar import grammar_field

MAX_LOGITS = 1 << 24  # numbers in one result, which are 64 MiB before base64

_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_GRAMMAR = "grammar"  # stands for whichever field asks for one
_UNSEEN = ("logit_bias", "allowed_token_ids", "top_p_decay", "thinking_token_budget", _GRAMMAR)
# Beams and drafts choose from the model's own log probabilities, which none of these changes.
_CLASHES = {
    "beam_width": (*SAMPLING_FIELDS, *_UNSEEN, "draft_input_ids"),
    "draft_input_ids": (
        *(*_PENALTIES, *_UNSEEN, "bad_words", "no_repeat_ngram_size"),
        *("prompt_logprobs", "beam_width"),
    ),
    # Together, these could leave no token to write.
    "no_repeat_ngram_size": ("allowed_token_ids", _GRAMMAR),
    "allowed_token_ids": (_GRAMMAR,),
    # These take a prompt apart, and an image's tokens go together.
    "truncate_prompt_tokens": ("images",),
    "return_context_logits": ("images",),
    "prompt_embedding_table": ("images",),
    "thinking_token_budget": ("prompt",),
}
_NEEDS = {
    "length_penalty": "beam_width",
    "beam_search_diversity_rate": "beam_width",
    "draft_logits": "draft_input_ids",
    "draft_acceptance_threshold": "draft_input_ids",
}
# Values that scripts send as a matter of course, and that ask for nothing.
_IDLE: dict[str, tuple[float, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (-1, 0, 1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
}
_PLAIN = ChatRequest()
_controls_of = attrgetter(
    *{
        *_CLASHES,
        *_NEEDS,
        "top_p_decay",
        "return_generation_logits",
        "prediction",
        "return_confidence",
    }
)
_NO_CONTROLS = _controls_of(_PLAIN)


def has_controls(request: ChatRequest) -> bool:
    return bool(_controls_of(request) != _NO_CONTROLS)


def check_clashes(request: ChatRequest, info: EngineInfo, sampling: Sampling) -> None:
    """Raises `Refusal`."""
    for name, needed in _NEEDS.items():
        if _asks_for(request, name) and not _asks_for(request, needed):
            raise Refusal(f"`{name}` works only with `{needed}`", param=name)
    for name in _CLASHES:
        if _asks_for(request, name) and (other := clash_with(name, request, sampling)):
            message = f"`{name}` cannot go with {other}"
            raise Refusal(message, param=name, code="unsupported_parameter")
    for name, advice in info.lacks.items():
        if _asks_for(request, name):
            message = f"`{name}` is not turned on for this model: {advice}"
            raise Refusal(message, param=name, code="unsupported_parameter")
    if 1 < request.beam_width < request.n:
        raise Refusal(f"`n` is above the `beam_width` of {request.beam_width}", param="n")
    if sampling.allowed:
        barred = {ids[-1] for ids in sampling.banned}
        barred.update(sampling.stop_token_ids if request.min_tokens else ())
        if barred.issuperset(sampling.allowed):
            message = "`bad_words` and `min_tokens` can leave none of the `allowed_token_ids`"
            raise Refusal(message, param="allowed_token_ids")


def clash_with(control: str, request: ChatRequest, sampling: Sampling) -> str | None:
    """What in the request keeps this control from working."""
    for name in _CLASHES[control]:
        if name == _GRAMMAR:
            if sampling.structure:
                return f"the grammar for `{grammar_field(request)}`"
        elif _asks_for(request, name):
            return "an image" if name == "images" else f"`{name}`"
        elif name in _PENALTIES and getattr(sampling, name) not in _IDLE[name]:
            return f"the model's default `{name}`; set it to {_IDLE[name][0]}"
        elif name == "prompt_logprobs" and sampling.prompt_logprobs is not None:
            return "`echo` and `logprobs`"
    return None


def check_logits_size(request: ChatRequest, vocabulary: int, prompt: int, limit: int) -> None:
    """`prompt` and `limit` are numbers of tokens."""
    most = MAX_LOGITS // vocabulary
    read = prompt if request.return_context_logits else 0
    written = request.n * limit if request.return_generation_logits else 0
    if read + written > most:
        name = "return_context_logits" if read > most else "return_generation_logits"
        advice = "shorten the prompt" if read > most else "lower `max_tokens` or `n`"
        raise Refusal(
            f"`{name}`: a result holds the logits of {most:,} tokens of this model, and this row"
            f" could have {read + written:,}; {advice}",
            param=name,
            status=413,
        )


def _asks_for(request: ChatRequest, name: str) -> bool:
    value: Any = getattr(request, name)
    return value != getattr(_PLAIN, name) and value not in _IDLE.get(name, ())
