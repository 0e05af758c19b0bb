"""The `Engine` protocol on vLLM's asynchronous engine."""

import asyncio
import contextlib
import copy
import itertools
from collections.abc import AsyncGenerator, Iterator
from typing import Any, Self

import vllm
from msgspec.structs import replace
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from batchmill.config import ModelConfig
from batchmill.protocol import Refusal, ServiceError
from batchmill_workers.engines.engine import (
    MAX_SCORED_TOKENS,
    Candidates,
    EngineDead,
    EngineInfo,
    EngineLoad,
    Output,
    Pooled,
    PoolerInput,
    Sampling,
)
from batchmill_workers.engines.vllm_engine import internals
from batchmill_workers.engines.vllm_engine.adapters import read_adapters
from batchmill_workers.engines.vllm_engine.admission import Admission
from batchmill_workers.engines.vllm_engine.checkpoints import WarmUps
from batchmill_workers.engines.vllm_engine.inputs import VectorRoom, input_of, pooling_input_of
from batchmill_workers.engines.vllm_engine.launch import Meanwhile, StepCounter, launch, one_line
from batchmill_workers.engines.vllm_engine.pooling import pooler_of, pooling_parameters
from batchmill_workers.engines.vllm_engine.sampler_args import LogitsFile, arguments_for, lacking
from batchmill_workers.engines.vllm_engine.seats import (
    cache_tokens,
    ranks_of,
    seats_in_cache,
    seats_of,
)
from batchmill_workers.engines.vllm_engine.steps import block_tokens, step_tokens
from batchmill_workers.engines.vllm_engine.vision import vision_of


class VllmEngine:
    def __init__(
        self,
        llm: Any,
        config: ModelConfig,
        adapters: dict[str, Any],
        virtual_tokens: dict[str, Any],
        counter: StepCounter,
    ) -> None:
        self._counter = counter
        self._llm = llm
        self._adapters = adapters
        self._room = VectorRoom()
        self._ids = map(str, itertools.count())
        internals.ignore_generation_config(llm)
        internals.skip_unread_metrics(llm)
        internals.look_up_eos_once(llm)
        envs.enable_envs_cache()  # or it reads the environment for each sequence and token
        model = copy.copy(llm.model_config)
        # Beams and drafts read more alternatives than a row may ask for, which `model` still says.
        llm.model_config.max_logprobs = -1
        self._dtype = model.dtype
        structured_outputs = llm.vllm_config.structured_outputs_config
        self._admission = Admission(model, structured_outputs, llm.renderer.tokenizer)
        if self._admission.tries_grammars:
            internals.leave_grammars_unchecked(llm)
        unit = model.is_hybrid and llm.vllm_config.cache_config.prefix_match_unit
        self._warm_ups = unit and WarmUps(unit, self._warm_up, lambda: self.max_concurrency)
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
            hidden_size=model.get_inputs_embeds_size(),
            virtual_tokens=virtual_tokens,
            lacks=lacking(config, bool(llm.vllm_config.speculative_config)),
            pooler=pooler_of(model, self._pool),
            step_tokens=step_tokens(),
            block_tokens=block_tokens(llm.vllm_config),
            cache_tokens=cache_tokens(llm.vllm_config),
            costs=counter.costs,
        )

    @classmethod
    async def start(cls, config: ModelConfig, meanwhile: Meanwhile = None) -> Self:
        folders, virtual_tokens = await asyncio.to_thread(read_adapters, config, weights=True)
        adapters = {
            name: LoRARequest(name, number, str(folder))
            for number, (name, folder) in enumerate(folders.items(), start=1)
        }
        counter = StepCounter()
        launched = replace(config, controls=[*config.controls, "prompt_embedding_table"])
        llm = await asyncio.to_thread(
            launch,
            launched if virtual_tokens else config,
            list(folders.values()),
            counter,
            meanwhile,
        )
        engine = cls(llm, config, adapters, virtual_tokens, counter)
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
        sequences = -(-self._counter.costs.sequences // ranks_of(self._llm.vllm_config))
        return EngineLoad(self._counter.tokens, max(use, default=0.0), sequences)

    def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        outputs = self._outputs(prompt, sampling)
        return (
            outputs if sampling.virtual_tokens is None else self._in_room(outputs, prompt, sampling)
        )

    async def _in_room(
        self, outputs: AsyncGenerator[Output, None], prompt: list[int], sampling: Sampling
    ) -> AsyncGenerator[Output, None]:
        numbers = (sampling.num_virtual_tokens + len(prompt)) * self.info.hidden_size
        async with self._room.taken(numbers), contextlib.aclosing(outputs):
            async for output in outputs:
                yield output

    def _outputs(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        if sampling.logits:
            return self._with_logits(prompt, sampling)
        if sampling.scored_tail:
            return self._with_scored_tail(prompt, sampling)
        if self._warm_ups:
            return self._after_warm_ups(prompt, sampling)
        return self._generate(prompt, sampling)

    async def _after_warm_ups(
        self, prompt: list[int], sampling: Sampling
    ) -> AsyncGenerator[Output, None]:
        """What they computed counts as computed for the first row that needs it."""
        warm_ups, written = await self._warm_ups.turn(prompt, sampling), 0
        try:
            async with contextlib.aclosing(self._generate(prompt, sampling)) as outputs:
                async for output in outputs:
                    written += len(output.token_ids)
                    computed = sum([await each for each in warm_ups])
                    yield replace(output, cached_tokens=max(output.cached_tokens - computed, 0))
        finally:
            self._warm_ups.ended(written)
            for each in warm_ups:
                each.cancel()

    async def _warm_up(self, prompt: list[int], sampling: Sampling) -> int:
        with contextlib.suppress(Refusal, EngineDead):  # its row meets these too
            *_, last = [output async for output in self._generate(prompt, sampling)]
            return len(prompt) - 1 - last.cached_tokens
        return 0

    async def _with_logits(
        self, prompt: list[int], sampling: Sampling
    ) -> AsyncGenerator[Output, None]:
        with contextlib.closing(LogitsFile(self.info.vocab_size)) as file:
            async with contextlib.aclosing(self._generate(prompt, sampling, file.path)) as outputs:
                async for output in outputs:
                    yield replace(output, logits=file.read())

    async def _with_scored_tail(
        self, prompt: list[int], sampling: Sampling
    ) -> AsyncGenerator[Output, None]:
        """vLLM scores nothing that it takes from its cache, which seldom reaches into the tail."""
        tail = prompt[-sampling.scored_tail :]
        untouched = len(prompt) + sampling.num_virtual_tokens - len(tail)
        for cached in (True, False):
            async with contextlib.aclosing(self._generate(prompt, sampling, "", cached)) as outputs:
                found = [output async for output in outputs]
            if not cached or all(
                output.cached_tokens < untouched
                and [candidates[0][0] for candidates in output.prompt_logprobs] == tail
                for output in found
            ):
                break
            if untouched > MAX_SCORED_TOKENS:
                found = [replace(output, prompt_logprobs=[]) for output in found]
                break
        for output in found:
            yield output

    async def _generate(
        self, prompt: list[int], sampling: Sampling, logits_file: str = "", cached: bool = False
    ) -> AsyncGenerator[Output, None]:
        with self._own_errors():
            parameters = _parameters(sampling, self.info.vocab_size, self._admission.tries_grammars)
            parameters.extra_args = arguments_for(sampling, len(prompt), logits_file)
            if cached:
                parameters.skip_reading_prefix_cache = False
            outputs = self._llm.generate(
                input_of(prompt, sampling, self._dtype),
                parameters,
                next(self._ids),
                lora_request=self._adapters[sampling.adapter] if sampling.adapter else None,
                # A choice that has begun does not queue again, while its blocks leave the cache.
                priority=-2 * sampling.urgent - bool(sampling.written),
                reasoning_ended=True,  # `sampling.structure` makes its own room for reasoning
            )
            self._counter.costs.begin()
            written = 0
            try:
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        written += len((found := self._output(output, sampling)).token_ids)
                        yield found
            finally:
                self._counter.costs.end(len(prompt) + written if written else None)

    async def _pool(self, given: PoolerInput, urgent: bool) -> Pooled:
        assert self.info.pooler
        with self._own_errors():
            outputs = self._llm.encode(
                pooling_input_of(given),
                pooling_parameters(self.info.pooler, given),
                next(self._ids),
                lora_request=self._adapters[given.adapter] if given.adapter else None,
                priority=-2 * urgent,
            )
            *_, last = [output async for output in outputs]
        data = last.outputs.data.float().numpy().astype("<f4", copy=False).tobytes()
        return Pooled(data, last.num_cached_tokens or 0)

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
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
        envs.disable_envs_cache()
        self._admission.close()
        internals.stop_reading_outputs(self._llm)
        await asyncio.to_thread(self._llm.shutdown)

    def _output(self, output: Any, sampling: Sampling) -> Output:
        sequence = output.outputs[0]
        if sequence.finish_reason not in (None, "stop", "length"):
            self.check()
            message = f"the engine gave up on this row ({sequence.finish_reason}); see its log"
            raise Refusal(message, code="generation_failed", status=422)
        scored = output.prompt_logprobs or ()
        if scored and sampling.scored_tail:
            scored = scored[-sampling.scored_tail :]
        elif scored:
            scored = scored[1 + sampling.num_virtual_tokens :]
        return Output(
            list(sequence.token_ids),
            sequence.finish_reason,
            output.num_cached_tokens or 0,
            [_candidates(position) for position in sequence.logprobs or ()],
            [_candidates(position) for position in scored if position],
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
        # A smaller one keeps the same single token. One that decays is applied by our processor.
        top_p=1.0 if sampling.decay else max(sampling.top_p, 1e-6),
        top_k=min(sampling.top_k, vocab_size),
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=sampling.logit_bias or None,
        allowed_token_ids=sampling.allowed,
        structured_outputs=internals.structured_outputs(structure, tried) if structure else None,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        flat_logprobs=bool(sampling.scored_tail),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if sampling.stream else RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )
