"""What makes a model's results what they are, as against how fast they come."""

import hashlib
import os
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from batchmill.config import PARALLEL_SIZES, ModelConfig, ProfileConfig
from batchmill_workers.profile import locate, revision_of

# Any other engine argument is taken to change results, which at worst costs a rerun.
CAPACITY_ARGUMENTS = frozenset(
    {
        *PARALLEL_SIZES,
        "async_scheduling",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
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
    }
)


def identity_of(model: ModelConfig) -> str:
    """A digest that changes with the model's files and settings, but not with its capacity."""
    # Only what is set counts, so that a release with a new setting still resumes old runs.
    unset = asdict(ProfileConfig())
    engine = {name: v for name, v in model.engine.items() if name not in CAPACITY_ARGUMENTS}
    settings = {
        "source": revision_of(locate(model.source, model.engine.get("revision"))),
        "adapters": {name: revision_of(locate(at)) for name, at in model.adapters.items()},
        "engine": {name: [value, _contents(value)] for name, value in engine.items()},
        "profile": {
            n: [v, _contents(v)] for n, v in asdict(model.profile).items() if v != unset[n]
        },
        "defaults": model.defaults,
    }
    return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()


def _contents(value: object) -> str | None:
    """The state of the file or folder that a setting names, if it names one."""
    # Unlike pathlib, os.path takes any text, such as a whole template, without raising.
    if not isinstance(value, str) or not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return None
    path = Path(value).expanduser()
    return revision_of(path) if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()
