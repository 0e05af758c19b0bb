"""The `Engine` protocol on vLLM's asynchronous engine."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator
from typing import Any, Self

import vllm
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from batchmill.config import ModelConfig
from batchmill.protocol import Refusal, ServiceError
from batchmill_workers.engines.engine import (
    Candidates,
    EngineDead,
    EngineInfo,
    EngineLoad,
    Output,
    Sampling,
)
from batchmill_workers.engines.vllm_engine import internals
from batchmill_workers.engines.vllm_engine.admission import Admission
from batchmill_workers.engines.vllm_engine.launch import StepCounter, launch, one_line
from batchmill_workers.engines.vllm_engine.seats import seats_in_cache, seats_of
from batchmill_workers.engines.vllm_engine.vision import vision_of
from batchmill_workers.profile import locate


class VllmEngine:
    def __init__(self, llm: Any, adapters: dict[str, Any], counter: StepCounter) -> None:
        self._counter = counter
        self._llm = llm
        self._adapters = adapters
        self._ids = map(str, itertools.count())
        internals.ignore_generation_config(llm)
        internals.skip_unread_metrics(llm)
        internals.look_up_eos_once(llm)
        model = llm.model_config
        structured_outputs = llm.vllm_config.structured_outputs_config
        self._admission = Admission(model, structured_outputs, llm.renderer.tokenizer)
        if self._admission.tries_grammars:
            internals.leave_grammars_unchecked(llm)
        cache = llm.vllm_config.cache_config.cache_dtype
        self.info = EngineInfo(
            max_num_seqs=seats_of(llm.vllm_config),
            max_model_len=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            identity=f"vllm {vllm.__version__} {model.dtype} {model.quantization} {cache}"
            f" {model.hf_overrides}",
            defaults=model.get_diff_sampling_param(),
            tokenizer=llm.renderer.tokenizer,
            vision=vision_of(llm.renderer),
            admit=self._admission,
        )

    @classmethod
    async def start(cls, config: ModelConfig) -> Self:
        folders = {
            name: await asyncio.to_thread(locate, source, weights=True)
            for name, source in config.adapters.items()
        }
        adapters = {
            name: LoRARequest(name, number, str(folder))
            for number, (name, folder) in enumerate(folders.items(), start=1)
        }
        counter = StepCounter()
        llm = await asyncio.to_thread(launch, config, list(folders.values()), counter)
        engine = cls(llm, adapters, counter)
        for name, adapter in adapters.items():
            # An adapter that first failed to load for a row would take the engine with it.
            try:
                await llm.add_lora(adapter)
            except Exception as error:
                await engine.close()
                raise ServiceError(f"the adapter {name} cannot load: {one_line(error)}") from error
        return engine

    @property
    def steps(self) -> int:
        return self._counter.steps

    @property
    def max_concurrency(self) -> int:
        return seats_in_cache(self._llm.vllm_config, self._counter.cache_shares)

    @property
    def load(self) -> EngineLoad:
        use = self._counter.cache_use.values()
        return EngineLoad(self._counter.tokens, max(use, default=0.0))

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        try:
            parameters = _parameters(sampling, self.info.vocab_size, self._admission.tries_grammars)
            outputs = self._llm.generate(
                sampling.media or tokens_input(prompt),
                parameters,
                next(self._ids),
                lora_request=self._adapters[sampling.adapter] if sampling.adapter else None,
                priority=-1 if sampling.urgent else 0,
                reasoning_ended=True,  # `sampling.structure` makes its own room for reasoning
            )
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    yield self._output(output)
        except VLLMClientError as error:
            raise Refusal(one_line(error), param=getattr(error, "parameter", None)) from None
        except EngineDeadError as error:
            raise EngineDead("vLLM's engine has died") from error
        except EngineGenerateError as error:
            self.check()
            raise Refusal(one_line(error.__cause__ or error)) from error

    def check(self) -> None:
        if self._llm.errored:
            raise EngineDead("vLLM's engine has died")

    async def close(self) -> None:
        self._admission.close()
        internals.stop_reading_outputs(self._llm)
        await asyncio.to_thread(self._llm.shutdown)

    def _output(self, output: Any) -> Output:
        sequence = output.outputs[0]
        if sequence.finish_reason not in (None, "stop", "length"):
            self.check()
            message = f"the engine gave up on this row ({sequence.finish_reason}); see its log"
            raise Refusal(message, code="generation_failed", status=422)
        return Output(
            list(sequence.token_ids),
            sequence.finish_reason,
            output.num_cached_tokens or 0,
            [_candidates(position) for position in sequence.logprobs or ()],
            [_candidates(position) for position in output.prompt_logprobs or () if position],
        )


def _candidates(position: dict[int, Any]) -> Candidates:
    return [(token, entry.logprob, entry.rank) for token, entry in position.items()]


def _parameters(sampling: Sampling, vocab_size: int, tried: bool) -> Any:
    structure = sampling.structure
    return internals.sampling_params(
        sampling.banned,
        max_tokens=sampling.max_tokens,
        min_tokens=sampling.min_tokens,
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=True,
        seed=sampling.seed,
        temperature=sampling.temperature,
        top_p=max(sampling.top_p, 1e-6),  # a smaller one keeps the same single token
        top_k=min(sampling.top_k, vocab_size),
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=sampling.logit_bias or None,
        structured_outputs=internals.structured_outputs(structure, tried) if structure else None,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if sampling.stream else RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )
