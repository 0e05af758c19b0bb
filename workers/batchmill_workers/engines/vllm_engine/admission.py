"""Refuses, as a row is planned, what vLLM would refuse later or could not get through.

A replica and `check` both ask here, so they agree.
"""

import hashlib
import json
import threading
from typing import Any

import xgrammar
from cachetools import FIFOCache
from msgspec.structs import replace
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams, check_json_nesting
from vllm.v1.structured_output.utils import choice_as_grammar, grammar_is_likely_lark

from batchmill.protocol import Refusal
from batchmill_workers.engines.engine import Sampling
from batchmill_workers.engines.vllm_engine.compiler import TrialCompiler
from batchmill_workers.engines.vllm_engine.launch import one_line
from batchmill_workers.limits import Budget, Child, OverBudget, Verdicts

# With less, a schema of some dozens of strings, each with a `maxLength` of its own, is refused.
GRAMMAR_SECONDS = 10.0
MAX_RULES_CHARACTERS = 1 << 24  # of the rules that a row's schemas become
KEPT_CHARACTERS = 1 << 25  # of the latest grammars that were tried
_OVERHEAD = 256  # what keeping one costs, in characters

# vLLM's GPU sampler has buffers of these sizes, and dies on a request that overflows one.
_MAX_BIASES = _MAX_ALLOWED = 1024
_MAX_STOP_IDS = 127  # it adds the tokenizer's EOS


class Admission:
    def __init__(self, model: Any, structured_outputs: Any, tokenizer: Any) -> None:
        """The first two are vLLM's configs."""
        self._model = model
        # Another backend takes other grammars, and vLLM's own check must then do.
        self.tries_grammars = structured_outputs.backend == "xgrammar" and not model.is_diffusion
        size, spaced = model.get_vocab_size(), not structured_outputs.disable_any_whitespace
        self._compiler = Child(TrialCompiler, lambda: (_vocabulary(tokenizer, size), spaced))
        self._tried = FIFOCache[bytes, str](KEPT_CHARACTERS, lambda kept: len(kept) + _OVERHEAD)
        self._tried_lock = threading.Lock()
        self._verdicts = Verdicts()

    def __call__(self, sampling: Sampling, param: str) -> Sampling:
        """See `EngineInfo.admit`."""
        _check_sizes(sampling)
        if sampling.logprobs or sampling.prompt_logprobs:
            try:
                asked = {"logprobs": sampling.logprobs, "prompt_logprobs": sampling.prompt_logprobs}
                SamplingParams(**asked).verify(self._model, None, None, None)
            except VLLMClientError as error:
                raise Refusal(one_line(error), param=getattr(error, "parameter", None)) from None
        if sampling.structure is None or not self.tries_grammars:
            return sampling
        field, text = _as_text(sampling.structure)
        verdict = self._verdicts.on(key := f"{field} {text}")
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
        with self._tried_lock:
            grammar = self._tried.get(digest)
        if grammar is None and verdict.problem is None:
            with verdict.noting_slowness():
                grammar, verdict.problem = self._try(field, text)
            if grammar:
                with self._tried_lock:
                    self._tried[digest] = grammar
        if verdict.problem or not grammar:
            raise Refusal(f"the grammar for `{param}` {verdict.problem}", param=param)
        return replace(sampling, structure={"grammar" if field == "json" else field: grammar})

    def close(self) -> None:
        self._compiler.close()

    def _try(self, field: str, text: str) -> tuple[str | None, str | None]:
        """The very text that the engine will compile, or else why it could not."""
        kind = "lark" if field == "grammar" and grammar_is_likely_lark(text) else field
        if field in ("json", "structural_tag"):
            try:
                check_json_nesting(text, structural_tag=field != "json")
            except VLLMClientError as error:
                return None, f"does not compile: {one_line(error)}"
        elif field == "regex" and "\0" in text:
            return None, "holds a NUL character, at which xgrammar would end it"
        advice = "use fewer alternatives, optional properties or bounds on length"
        try:
            grammar, cause = self._compiler.call(Budget(GRAMMAR_SECONDS), kind, text)
        except OverBudget as how:
            limit = f"a trial gets {GRAMMAR_SECONDS:g} s of CPU time"
            return None, f"cannot be compiled: it {how} ({limit}); {advice}"
        if len(grammar) > MAX_RULES_CHARACTERS:
            return None, f"comes to over {MAX_RULES_CHARACTERS:,} characters of rules; {advice}"
        return (None, f"does not compile: {cause}") if cause else (grammar, None)


def _vocabulary(tokenizer: Any, size: int) -> list[bytes]:
    try:
        tokens = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size).decoded_vocab
    except ValueError:  # a tokenizer that brings xgrammar its vocabulary in a way of its own
        tokens = [bytes([byte]) for byte in range(256)]
    return list(tokens)


def _check_sizes(sampling: Sampling) -> None:
    if len(sampling.logit_bias) > _MAX_BIASES:
        raise Refusal(f"`logit_bias` has more than {_MAX_BIASES} tokens", param="logit_bias")
    if len(sampling.allowed or ()) > _MAX_ALLOWED:
        message = f"`allowed_token_ids` has more than {_MAX_ALLOWED} tokens"
        raise Refusal(message, param="allowed_token_ids")
    if sampling.min_tokens and len(sampling.stop_token_ids) > _MAX_STOP_IDS:
        message = f"`min_tokens` works with at most {_MAX_STOP_IDS} stop tokens"
        raise Refusal(message, param="stop_token_ids")
    if not sampling.banned:
        return
    forms, tokens = envs.VLLM_MAX_NUM_BAD_WORDS, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    if len(sampling.banned) > forms or sum(map(len, sampling.banned)) > tokens:
        message = f"`bad_words` takes at most {forms // 2} words, of {tokens // 2} tokens in all"
        raise Refusal(message, param="bad_words")


def _as_text(structure: dict[str, Any]) -> tuple[str, str]:
    ((field, value),) = structure.items()
    if field == "choice":
        return "grammar", choice_as_grammar(value)
    if field == "json_object":
        return "json", '{"type": "object"}'
    return field, value if isinstance(value, str) else json.dumps(value)
