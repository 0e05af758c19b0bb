"""What it costs an engine to take a step, and to go on from a sequence that has ended."""

from typing import Any

from vllm.platforms import current_platform

# Measured with SmolLM2-135M on one core: a step takes 23 ms, and 1.4 ms more for each sequence.
_CPU_STEP_TOKENS = 16
# An H100 computes about 200 tokens while it reads the weights once. Quantized weights are read
# sooner, and a figure that is too low only forgoes a gain.
_GPU_STEP_TOKENS = 100


def step_tokens() -> int:
    """See `EngineInfo.step_tokens`."""
    return _CPU_STEP_TOKENS if current_platform.is_cpu() else _GPU_STEP_TOKENS


def block_tokens(settings: Any) -> int:
    """See `EngineInfo.block_tokens`. Only a load settles a hybrid model's."""
    cache = settings.cache_config
    if not cache.enable_prefix_caching:
        return int(settings.model_config.max_model_len)
    return int(max(cache.block_size, cache.mamba_block_size or 0))
