"""What makes a model's results what they are, as against how fast they come."""

import hashlib
import os
from pathlib import Path

import msgspec

from batchmill.model_config import ModelConfig
from batchmill_workers.source import locate, revision_of

# Any other engine argument is taken to change results, which at worst costs a rerun.
CAPACITY_ARGUMENTS = frozenset(
    {
        "async_scheduling",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
        "data_parallel_size",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "download_dir",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "long_prefill_token_threshold",
        "max_cpu_loras",
        "max_cudagraph_capture_size",
        "max_loras",
        "max_model_len",  # rows that it cut or refused are told apart one by one
        "max_num_batched_tokens",
        "max_num_seqs",
        "num_gpu_blocks_override",
        "pipeline_parallel_size",
        "tensor_parallel_size",
    }
)


def identity_of(model: ModelConfig) -> str:
    """A digest that changes with the model's files and settings, but not with its capacity."""
    settings = msgspec.to_builtins(model)
    for unrelated in ("replicas", "aliases", "require"):
        settings.pop(unrelated, None)
    engine = {name: v for name, v in model.engine.items() if name not in CAPACITY_ARGUMENTS}
    settings["engine"] = {name: [value, _contents(value)] for name, value in engine.items()}
    settings["source"] = revision_of(locate(model.source, model.engine.get("revision")))
    settings["adapters"] = {
        n: revision_of(locate(s)) for n, s in settings.get("adapters", {}).items()
    }
    return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()


def _contents(value: object) -> str | None:
    """The state of the file or folder that an engine argument names, if it names one."""
    if not isinstance(value, str) or not value or not os.path.exists(value):  # noqa: PTH110
        return None
    path = Path(value)
    return revision_of(path) if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()
