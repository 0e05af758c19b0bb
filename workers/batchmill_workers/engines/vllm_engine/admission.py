"""Refuses, as a row is planned, what vLLM would refuse later or could not get through.

A replica and `check` both ask here, so they agree.
"""

import contextlib
import functools
import json
from typing import Any

import xgrammar
from msgspec.structs import replace
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams, check_json_nesting
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features
from vllm.v1.structured_output.utils import choice_as_grammar, grammar_is_likely_lark

from batchmill.protocol import Refusal
from batchmill_workers.engines import tags
from batchmill_workers.engines.budget import Budget, OverBudget
from batchmill_workers.engines.child import Child
from batchmill_workers.engines.engine import Sampling
from batchmill_workers.engines.verdicts import Verdicts
from batchmill_workers.engines.vllm_engine.compiler import TrialCompiler
from batchmill_workers.engines.vllm_engine.launch import one_line

# With less, a schema of some dozens of strings, each with a `maxLength` of its own, is refused.
GRAMMAR_SECONDS = 10.0

# vLLM's GPU sampler has tables of these sizes, and dies on a request that overflows one.
_MAX_BIASES = _MAX_ALLOWED = 1024
_MAX_STOP_IDS = 127  # it adds the tokenizer's EOS


class Admission:
    def __init__(self, model: Any, structured_outputs: Any, tokenizer: Any) -> None:
        """The first two are vLLM's configs."""
        self._model = model
        # Another backend takes other grammars, and vLLM's own check must then do.
        self.tries_grammars = structured_outputs.backend == "xgrammar" and not model.is_diffusion
        vocabulary = functools.partial(_vocabulary, tokenizer, model.get_vocab_size())
        self._compiler = Child(TrialCompiler, vocabulary)
        self._verdicts = Verdicts()

    def __call__(self, sampling: Sampling, param: str) -> Sampling:
        """See `EngineInfo.admit`."""
        _check_tables(sampling)
        if sampling.logprobs or sampling.prompt_logprobs:
            try:
                asked = {"logprobs": sampling.logprobs, "prompt_logprobs": sampling.prompt_logprobs}
                SamplingParams(**asked).verify(self._model, None, None, None)
            except VLLMClientError as error:
                raise Refusal(one_line(error), param=getattr(error, "parameter", None)) from None
        if sampling.structure is None:
            return sampling
        structure = _enforceable(sampling.structure)
        if self.tries_grammars:
            structure = _as_text(structure)
            ((field, text),) = structure.items()
            find = functools.partial(self._problem, field, text)
            if problem := self._verdicts.problem(f"{field} {text}", find):
                raise Refusal(f"the grammar for `{param}` {problem}", param=param)
        return replace(sampling, structure=structure)

    def close(self) -> None:
        self._compiler.close()

    def _problem(self, field: str, text: str) -> str | None:
        kind = "json_schema" if field == "json" else field
        if field in ("json", "structural_tag"):
            try:
                check_json_nesting(text, structural_tag=field != "json")
            except VLLMClientError as error:
                return f"does not compile: {one_line(error)}"
        elif field == "regex" and "\0" in text:
            return "holds a NUL character, at which xgrammar would end it"
        elif field == "grammar" and grammar_is_likely_lark(text):
            kind = "lark"
        try:
            cause = self._compiler.call(Budget(GRAMMAR_SECONDS), kind, text)
        except OverBudget as how:
            return (
                f"cannot be compiled: it {how} (a trial gets {GRAMMAR_SECONDS:g} s of CPU time);"
                " use fewer alternatives, optional properties or bounds on length"
            )
        return cause and f"does not compile: {cause}"


def _vocabulary(tokenizer: Any, size: int) -> tuple[list[bytes]]:
    try:
        tokens = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size).decoded_vocab
    except ValueError:  # a tokenizer that brings xgrammar its vocabulary in a way of its own
        tokens = [bytes([byte]) for byte in range(256)]
    return (list(tokens),)


def _check_tables(sampling: Sampling) -> None:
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


def _enforceable(structure: dict[str, Any]) -> dict[str, Any]:
    if "json" in structure:
        schema = structure["json"]
        schema = json.loads(schema) if isinstance(schema, str) else schema
        # vLLM refuses a schema with a keyword that xgrammar cannot enforce, but not inside a tag.
        # The rest is then enforced, and output that breaks the keyword is flagged.
        with contextlib.suppress(TypeError):  # vLLM takes a `default` for a schema, too
            if schema and not has_xgrammar_unsupported_json_features(schema):
                return structure
        return tags.structural_tag(tags.json_of(schema))
    return structure


def _as_text(structure: dict[str, Any]) -> dict[str, str]:
    """The very text that the engine will compile."""
    ((field, value),) = structure.items()
    if field == "choice":
        return {"grammar": choice_as_grammar(value)}
    if field == "json_object":
        return {"json": '{"type": "object"}'}
    return {field: value if isinstance(value, str) else json.dumps(value)}
