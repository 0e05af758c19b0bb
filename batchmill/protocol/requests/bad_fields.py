"""The request fields that are ignored or refused, and the message for a field that is wrong."""

import difflib
import re
from collections.abc import Collection
from typing import Any

import msgspec

from batchmill.protocol.errors import Refusal, excerpt

# Bookkeeping and hints for OpenAI's own service. None of them changes what is generated.
IGNORED = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "stream_options",
        "user",
    }
)

# Each of these is refused, except with the value that asks for what happens anyway.
NO_OP_VALUES: dict[str, Any] = {
    "best_of": 1,
    "guided_decoding_backend": "xgrammar",
    "include_reasoning": True,
    "modalities": ["text"],
    "spaces_between_special_tokens": False,
    "stream": False,
    "suffix": "",
    "verbosity": "medium",
}

_NONE = "there is no equivalent"

_ADVICE = {
    "use `stop_token_ids`, with `ignore_eos` to replace the model's own": "eos_token_id",
    "use `bad_words`": "bad bad_words_list bad_words_ids bad_token_ids",
    "use `stop` or `stop_token_ids`": "stop_words stop_words_list stop_sequences",
    "use `min_tokens`": "min_new_tokens",
    "use `max_tokens`": "max_new_tokens max_output_tokens request_output_len",
    "use `logit_bias`": "embedding_bias_words embedding_bias_weights",
    "use `seed`": "random_seed",
    "use `n`": "num_return_sequences",
    "use `top_k`": "runtime_top_k",
    "use `top_p`": "runtime_top_p",
    "use `temperature`, where 0 is greedy": "do_sample",
    "use `prompt_token_ids`": "input_token_ids",
    "use `messages`, or a line with the `url` /v1/responses or /v1/embeddings": "input",
    "it goes in a line with the `url` /v1/embeddings": "dimensions encoding_format input_type",
    "it goes in a line with the `url` /v1/rerank": "top_n",
    "use `logprobs`": "return_log_probs logprob_token_ids",
    "use `stop_on_repetition`": "repetition_detection",
    "the engine argument `structured_outputs_config` sets this for every row": (
        "guided_decoding_backend guided_whitespace_pattern"
    ),
    "list the adapter under the config's `adapters`, and give its name as `model`": (
        "lora_task_id lora_weights lora_config lora_request"
    ),
    "use `beam_width`": "num_beams beam_width_array",
    "use `length_penalty`": "len_penalty",
    "use `draft_input_ids`": "draft_token_ids draft_tokens",
    "use `return_context_logits` or `return_generation_logits`": "return_logits output_logits",
    "a row's result comes whole; only a direct answer is streamed": "stream streaming",
    "a row cannot choose a template; set `profile.chat_template` in the config": "chat_template",
    "no space is ever added between tokens": "spaces_between_special_tokens",
    "`n` with `logprobs` gives every sample and its `cumulative_logprob`": "best_of",
    "write the model's own fill-in-the-middle tokens into `prompt`": "suffix",
    "a row cannot change how images are read; the engine argument of this name can": (
        "mm_processor_kwargs media_io_kwargs"
    ),
    "reasoning is always returned, apart from `content`": "include_reasoning",
    "priority belongs to a batch, and not to its rows": "priority",
    "only text is generated": "audio modalities",
    _NONE: (
        "pad_id prompt_embeds logits_processors logits_post_processor_name moderation verbosity"
        " web_search_options vllm_xargs"
    ),
}

# A text completion honours these. A chat request has this advice for a true one.
ONLY_FOR_TEXT = {
    "echo": "it needs `prompt`; `return_token_ids` returns a chat's prompt",
    "add_special_tokens": "it needs `prompt`; the chat template adds the special tokens",
}

# What to do instead, by field.
REFUSED = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


def as_whole(value: object) -> object:
    """pandas writes 48 as 48.0 in a column that has gaps. Above 2**53, digits are lost."""
    is_whole = type(value) is float and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole and isinstance(value, float) else value


def explain(error: msgspec.ValidationError, nested: frozenset[str]) -> Refusal:
    """`nested` holds the names of the fields below the request's top level."""
    cause, _, place = str(error).rpartition(" - at ")
    path = place.rpartition("`$.")[2].rstrip("`").removesuffix("[...]")
    if found := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        name = found[1]
        return Refusal(f"`{path}`: {unknown(name, nested - {name})}", param=f"{path}.{name}")
    return Refusal(f"`{path}`: {cause[:1].lower()}{cause[1:200]}", param=path)


def unknown(name: str, known: frozenset[str], otherwise: str = "") -> str:
    return f"unknown field `{excerpt(name)}`{nearest(name, known) or otherwise}"


def nearest(name: str, known: Collection[str]) -> str:
    """The end of a message about a name that is not known."""
    near = difflib.get_close_matches(name[:100].lower(), sorted(known), n=1, cutoff=0.7)
    return f"; did you mean `{near[0]}`?" if near else ""


def unsupported(name: str, advice: str) -> Refusal:
    return Refusal(f"`{name}` is not supported: {advice}", param=name, code="unsupported_parameter")
