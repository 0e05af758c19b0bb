"""A vLLM worker that computes nothing and takes as long as a GPU would, by a simple model.

Everything else in vLLM stays real: the tokenizer, the scheduler, the prefix cache and the
messages between its processes. So a machine with no GPU can show whether the Python around the
engine keeps up with one. It says nothing about kernels or about what a model would write.

`benchmarks/paced.py` has the engine arguments that select it. It loads no model, and lays its
cache out as the `layer_types` of the model's config say.

PACED_GPU names a row of PACES. PACED_LOG names a file that gets a line for each step:
its start, its end, the tokens computed, the sequences in it and how many of those are new. The
first line, with no tokens, says when the model was loaded. Rows must set `max_tokens`.

With PACED_WHOLE_WORDS set, an answer's text gives the same tokens again, as a model's nearly always
does. Only then is an answer in the prefix cache for its conversation's next turn.
"""

import os
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from benchmarks.paces import PACES

WORDS = range(1000, 3000)  # ordinary tokens in any vocabulary
# The cache is Qwen3-8B's on an H100. Other layouts get the same memory.
LAYERS, HEADS, HEAD_SIZE, CACHE_TOKENS = 36, 8, 128, 384_000
STATE_TOKENS = 528  # a hybrid's block holds one state, which for Qwen3.5-4B is as large as these


def _whole_words(folder: str) -> list[list[int]]:
    """The token of each word at the start of a text, and that after a space."""
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    words = filter(str.isalpha, (tokenizer.decode([token]).strip() for token in WORDS))
    pairs = (tokenizer.encode(f"{word} {word}", add_special_tokens=False).ids for word in words)
    return [pair for pair in pairs if len(pair) == 2]


class PacedWorker(WorkerBase):  # type: ignore[misc]
    def init_device(self) -> None:
        self._pace = PACES[os.environ.get("PACED_GPU", "h100-8b")]
        self._log = Path(os.environ.get("PACED_LOG", os.devnull)).open("a", buffering=1)  # noqa: SIM115
        self._prompts: dict[str, int] = {}
        self._free_at = 0.0
        self._words = [[token, token] for token in WORDS]
        if os.environ.get("PACED_WHOLE_WORDS"):
            self._words = _whole_words(self.model_config.model)

    def load_model(self, **_: Any) -> None:
        if self.model_config.is_hybrid:
            self.cache_config.block_size = self.cache_config.mamba_block_size = STATE_TOKENS

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """The CPU build's release asks for this."""
        cache, window = self.cache_config, self.model_config.get_sliding_window()
        return self._layers(
            full_attention=lambda: specs.FullAttentionSpec(**self._attention()),
            sliding_attention=lambda: specs.SlidingWindowSpec(
                **self._attention(), sliding_window=window
            ),
            linear_attention=lambda: self._state(mamba_cache_mode=cache.mamba_cache_mode),
        )

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """The release for GPUs asks for this."""
        cache, window = self.cache_config, self.model_config.get_sliding_window()
        attention = specs.AttentionSpec(**self._attention())
        return self._layers(
            full_attention=lambda: managers.FullAttentionManager.layer_config(attention),
            sliding_attention=lambda: managers.SlidingWindowManager.layer_config(
                attention, sliding_window=window
            ),
            linear_attention=lambda: managers.MambaManager.layer_config(
                self._state(), enable_prefix_caching=cache.enable_prefix_caching
            ),
        )

    def _layers(self, **makers: Callable[[], Any]) -> dict[str, Any]:
        model = self.model_config.hf_text_config
        kinds = cycle(getattr(model, "layer_types", None) or ["full_attention"])
        return {f"model.layers.{layer}.attn": makers[next(kinds)]() for layer in range(LAYERS)}

    def _attention(self) -> dict[str, Any]:
        shape = {"num_kv_heads": HEADS, "head_size": HEAD_SIZE, "dtype": torch.bfloat16}
        return shape | {"block_size": self.cache_config.block_size}

    def _state(self, **more: Any) -> Any:
        return specs.MambaSpec(
            block_size=self.cache_config.mamba_block_size,
            shapes=((STATE_TOKENS, 2, HEADS, HEAD_SIZE),),
            dtypes=(torch.bfloat16,),
            **more,
        )

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        return CACHE_TOKENS * LAYERS * 2 * HEADS * HEAD_SIZE * torch.bfloat16.itemsize  # type: ignore[no-any-return]

    def initialize_from_config(self, cache: Any) -> None:
        pass

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def reset_encoder_cache(self) -> None:
        pass

    def compile_or_warm_up_model(self) -> Any:
        self._log.write(f"{time.time():.4f} {time.time():.4f} 0 0 0\n")
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, step: Any) -> ModelRunnerOutput | None:
        for request in step.finished_req_ids:
            self._prompts.pop(request, None)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        old = step.scheduled_cached_reqs
        computed = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        written = dict(zip(old.req_ids, old.num_output_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            self._prompts[new.req_id] = len(new.prompt_token_ids)
            computed[new.req_id] = new.num_computed_tokens

        ids, sampled, context = list(step.num_scheduled_tokens), [], 0
        for request, count in step.num_scheduled_tokens.items():
            end = computed[request] + count
            context += end
            caught_up = end >= self._prompts[request] + written.get(request, 0)
            first, later = self._words[end * 7919 % len(self._words)]
            sampled.append([later if end > self._prompts[request] else first] if caught_up else [])

        pace, tokens = self._pace, step.total_num_scheduled_tokens
        cost = max(pace.weights, tokens * pace.per_token) + context * pace.per_context_token
        # As with vLLM's async scheduling, the next step is prepared while this one runs.
        now = time.time()
        start = max(now, self._free_at)
        self._free_at = start + cost
        time.sleep(start - now)
        begun = len(step.scheduled_new_reqs)
        self._log.write(f"{start:.4f} {self._free_at:.4f} {tokens} {len(ids)} {begun}\n")
        self._sampled = dict(zip(ids, sampled, strict=True))
        return None

    def sample_tokens(self, grammars: Any) -> ModelRunnerOutput:
        """A sequence with a grammar gets the last token that it allows."""
        for at, request in enumerate(grammars.structured_output_request_ids if grammars else ()):
            if sampled := self._sampled[request]:
                allowed = np.unpackbits(grammars.grammar_bitmask[at].view("u1"), bitorder="little")
                sampled[0] = int(np.flatnonzero(allowed)[-1])
        ids = list(self._sampled)
        output: dict[str, Any] = {"req_ids": ids, "sampled_token_ids": list(self._sampled.values())}
        if hasattr(EMPTY_MODEL_RUNNER_OUTPUT, "req_id_to_index"):  # in the CPU build's release
            output["req_id_to_index"] = {request: at for at, request in enumerate(ids)}
        return ModelRunnerOutput(**output)
