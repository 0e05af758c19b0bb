"""Refuses, as a row is planned, what vLLM would refuse later or could not get through.

A replica and `check` both ask here, so they agree.
"""

from typing import Any

import xgrammar
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams, check_json_nesting
from vllm.v1.structured_output.utils import grammar_is_likely_lark

from batchmill.protocol import Refusal
from batchmill_workers.engines.admission import Grammars, check_sizes
from batchmill_workers.engines.engine import Sampling
from batchmill_workers.engines.vllm_engine.compiler import TrialCompiler
from batchmill_workers.engines.vllm_engine.launch import one_line
from batchmill_workers.limits import Child


class Admission:
    def __init__(self, model: Any, structured_outputs: Any, tokenizer: Any) -> None:
        """The first two are vLLM's configs."""
        self._model = model
        # Another backend takes other grammars, and vLLM's own check must then do.
        self.tries_grammars = structured_outputs.backend == "xgrammar" and not model.is_diffusion
        size, spaced = model.get_vocab_size(), not structured_outputs.disable_any_whitespace
        compiler = Child(TrialCompiler, lambda: (_vocabulary(tokenizer, size), spaced))
        self._grammars = Grammars(compiler, _kind_of)

    def __call__(self, sampling: Sampling, param: str) -> Sampling:
        """See `EngineInfo.admit`."""
        check_sizes(sampling)
        _check_banned(sampling)
        if sampling.logprobs or sampling.prompt_logprobs:
            try:
                asked = {"logprobs": sampling.logprobs, "prompt_logprobs": sampling.prompt_logprobs}
                SamplingParams(**asked).verify(self._model, None, None, None)
            except VLLMClientError as error:
                raise Refusal(one_line(error), param=getattr(error, "parameter", None)) from None
        return self._grammars.prepared(sampling, param) if self.tries_grammars else sampling

    def close(self) -> None:
        self._grammars.close()


def _kind_of(field: str, text: str) -> str:
    if field in ("json", "structural_tag"):
        try:
            check_json_nesting(text, structural_tag=field != "json")
        except VLLMClientError as error:
            raise ValueError(one_line(error)) from None
    return "lark" if field == "grammar" and grammar_is_likely_lark(text) else field


def _vocabulary(tokenizer: Any, size: int) -> list[bytes]:
    try:
        tokens = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size).decoded_vocab
    except ValueError:  # a tokenizer that brings xgrammar its vocabulary in a way of its own
        tokens = [bytes([byte]) for byte in range(256)]
    return list(tokens)


def _check_banned(sampling: Sampling) -> None:
    if not sampling.banned:
        return
    forms, tokens = envs.VLLM_MAX_NUM_BAD_WORDS, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    if len(sampling.banned) > forms or sum(map(len, sampling.banned)) > tokens:
        message = f"`bad_words` takes at most {forms // 2} words, of {tokens // 2} tokens in all"
        raise Refusal(message, param="bad_words")
