"""Turns a model's config into vLLM's engine arguments. The user's own win."""

import dataclasses
import difflib
import math
import secrets
from pathlib import Path
from typing import Any, get_args

import pydantic
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from batchmill.config import GPU_MEMORY_UTILIZATION, PARALLEL_SIZES, ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines.vllm_engine import internals
from batchmill_workers.profile import format_arguments, locate_for, read_json

# Before it fits the context to its cache, each GPU's process pins 4 bytes of the host's memory for
# every token of every seat. At 1,024 seats this is 1 GiB, where Llama 4 Scout's own would be 40.
LONGEST_DEFAULT_CONTEXT = 1 << 18
_CPU_CACHE_BYTES = 2 << 30
# The prefix cache reuses whole blocks, so vLLM's 128 wastes more. The fast kernels need 32.
_CPU_BLOCK_TOKENS = 32
_PREFIX_MATCH_UNIT = 16  # tokens
# The share of the cache that new sequences leave for running ones to grow into. With none, vLLM
# starts sequences only to drop them, and computes them again.
_WATERMARK = 0.05
_HYBRID_WATERMARK = 0.2  # a step after it starts, each sequence needs room for a copy of its state
_ADAPTERS_AT_ONCE = 4
# No row can hold video or audio, and vLLM would keep memory from the KV cache for them.
_MEDIA = {"image": 32, "video": 0, "audio": 0}
_TYPES = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}


def checked_arguments(engine: dict[str, Any], elsewhere: bool = False) -> dict[str, Any]:
    """The user's arguments as vLLM takes them.

    If the model runs `elsewhere`, only names and types are judged: vLLM's own rules ask the GPU.
    """
    given = {name: value for name, value in engine.items() if value is not None}
    # vLLM's "auto" keeps the backend that its first row chose, and only xgrammar knows our EOS.
    structure = given.get("structured_outputs_config", {})
    if isinstance(structure, dict):
        given["structured_outputs_config"] = {"backend": "xgrammar"} | structure
    if isinstance(media := given.get("limit_mm_per_prompt", {}), dict):
        given["limit_mm_per_prompt"] = _MEDIA | media
    given = {name: _checked(name, value, elsewhere) for name, value in given.items()}
    if "model" in given:
        raise ServiceError("the engine argument `model` cannot be set: `source` names the model")
    if given.get("distributed_executor_backend", "mp") not in ("mp", "uni"):
        raise ServiceError("the engine argument `distributed_executor_backend` must be mp or uni")
    return given


def engine_arguments(config: ModelConfig, adapters: list[Path]) -> Any:
    given = checked_arguments(config.engine)
    processes = math.prod(given.get(name, 1) for name in PARALLEL_SIZES)
    folder = Path(config.source).expanduser()
    defaults: dict[str, Any] = {
        "model": str(folder) if folder.is_dir() else config.source,
        "distributed_executor_backend": "mp" if processes > 1 else "uni",
        "max_model_len": -1,  # the model's own, or as much of it as the cache holds
        "tokenizer_mode": "hf",  # the only kind that reads a chat template's tokens from text
        "seed": secrets.randbelow(2**31),  # or every replica would draw the same samples
        "disable_log_stats": True,
        "scheduling_policy": "priority",  # for direct answers; other rows keep their order
        # Or layers with a sliding window keep only a prompt's end, and compute a shared part twice.
        "prefix_cache_retention_interval": None,
        "mm_processor_cache_gb": 1,  # in each process; rows that share an image are neighbours
    }
    defaults |= format_arguments(config, locate_for(config))
    if "prompt_embedding_table" in config.controls:
        given["enable_prompt_embeds"] = True
    if current_platform.is_cpu():
        defaults["enforce_eager"] = True
        defaults["block_size"] = _CPU_BLOCK_TOKENS
        if not internals.cpu_has_bfloat16():
            defaults["dtype"] = "float32"  # emulated half precision is many times slower
        if "gpu_memory_utilization" not in given:
            defaults["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
    else:
        defaults["gpu_memory_utilization"] = GPU_MEMORY_UTILIZATION
    if adapters and current_platform.is_cpu():
        # Beside rows with an adapter, vLLM's CPU kernels run a row that has none with whatever is
        # in the last slot. So that slot must stay empty.
        for name in ("max_loras", "max_cpu_loras"):
            given[name] = max(given.get(name, 0), given.get("max_loras", 0), len(adapters) + 1)
    if adapters:
        defaults |= _lora_defaults(adapters, given)
    return AsyncEngineArgs(**defaults | given)


def fit_cache_to_layout(settings: Any, given: dict[str, Any]) -> None:
    """Defaults that depend on the model's layers, which only vLLM's config of it tells."""
    model, cache = settings.model_config, settings.cache_config
    if model.runner_type != "generate":
        return
    has_state = model.is_hybrid or model.is_attention_free
    if has_state and current_platform.is_cpu() and given.get("worker_cls") is None:
        settings.parallel_config.worker_cls = f"{__package__}.cpu_worker.HybridCpuWorker"
    # A hybrid's blocks have hundreds of tokens. Layers with a window match only whole ones.
    can_match = model.is_hybrid and cache.enable_prefix_caching and not model.get_sliding_window()
    if can_match and "prefix_match_unit" not in given:
        cache.prefix_match_unit = _PREFIX_MATCH_UNIT
    if given.get("watermark") is None:
        copies_states = model.is_hybrid and cache.prefix_match_unit
        settings.scheduler_config.watermark = _HYBRID_WATERMARK if copies_states else _WATERMARK


def longest_context(config: ModelConfig, derived: int) -> int:
    """`derived` is what vLLM makes of the model and the arguments."""
    is_set = config.engine.get("max_model_len") is not None
    return derived if is_set else min(derived, LONGEST_DEFAULT_CONTEXT)


def _lora_defaults(adapters: list[Path], given: dict[str, Any]) -> dict[str, Any]:
    configs = [read_json(folder / "adapter_config.json") for folder in adapters]
    rank = max(max([c.get("r", 1), *(c.get("rank_pattern") or {}).values()]) for c in configs)
    at_once = given.get("max_loras", min(len(adapters), _ADAPTERS_AT_ONCE))
    return {
        "enable_lora": True,
        "max_lora_rank": min((r for r in get_args(MaxLoRARanks) if r >= rank), default=rank),
        "max_loras": at_once,
        "max_cpu_loras": max(len(adapters), at_once),
    }


def _checked(name: str, value: Any, elsewhere: bool) -> Any:
    """vLLM does not check these types, and fails much later without naming the argument."""
    if name not in _TYPES:
        near = difflib.get_close_matches(name, _TYPES, n=1)
        hint = f"; did you mean `{near[0]}`?" if near else ""
        raise ServiceError(f"vLLM has no engine argument `{name}`{hint}")
    kinds = get_args(_TYPES[name]) or (_TYPES[name],)
    section = next((k for k in kinds if isinstance(k, type) and dataclasses.is_dataclass(k)), None)
    try:
        if isinstance(value, dict):
            if section is not None:
                return section(**value)
            if set(kinds) - {int, float, bool, type(None)}:
                return value
        lenient = pydantic.ConfigDict(arbitrary_types_allowed=True)
        pydantic.TypeAdapter(list[_TYPES[name]], config=lenient).validate_python(  # type: ignore[valid-type]
            [value], strict=not isinstance(value, list)
        )
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if elsewhere and first["type"] == "value_error":
            return value
        within = f" at `{first['loc'][0]}`" if section and first["loc"] else ""
        problem = f"{first['msg']}, got {first['input']!r}"
        raise ServiceError(f"the engine argument `{name}` is wrong{within}: {problem}") from None
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
        pass  # a type that only vLLM can judge
    return value
