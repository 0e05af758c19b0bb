"""The folders that a local service writes to, and how much room each must have."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub import constants

from batchmill.config import PARALLEL_SIZES, ModelConfig
from batchmill.doctor import DiskUse, temp_use
from batchmill_router.doctor.compiler import triton_cache

# The ring through which a worker process answers its engine. vLLM checks for its room.
SHARED_MEMORY_BYTES = 240 << 20


def disk_uses(
    models: Mapping[str, ModelConfig], missing: Mapping[str, int], state_dir: Path, on_cpu: bool
) -> Iterator[DiskUse]:
    """`missing` has the bytes that each model has yet to download."""
    # A service can start without a model that waits for rows, unless it has no other.
    at_once = [name for name, model in models.items() if model.replicas.min or len(models) == 1]
    yield DiskUse("the state", state_dir, "give --state-dir")
    yield temp_use(needs=0)

    later = {models[name].source: size for name, size in missing.items()}
    now = sum({models[name].source: missing.get(name, 0) for name in at_once}.values())
    if not models or any(later.values()):
        cache, spare = Path(constants.HF_HUB_CACHE), sum(later.values()) - now + (1 << 30)
        yield DiskUse("models", cache, "set HF_HOME to another folder", now, spare)
    if not on_cpu:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm")
        compiled = Path(os.environ.get("VLLM_CACHE_ROOT") or root).expanduser()
        yield DiskUse("vLLM's cache", compiled, "set VLLM_CACHE_ROOT to another folder", 0)
        remedy = "set TRITON_CACHE_DIR to another folder"
        yield DiskUse("Triton's cache", triton_cache(os.environ), remedy, 0)
    if sharing := {name for name, model in models.items() if _has_worker_processes(model)}:
        needs = 0 if sharing.isdisjoint(at_once) else SHARED_MEMORY_BYTES
        remedy = "enlarge it, as with Docker's --shm-size"
        yield DiskUse("shared memory", Path("/dev/shm"), remedy, needs)


def _has_worker_processes(model: ModelConfig) -> bool:
    several = any(model.engine.get(size) not in (None, 1) for size in PARALLEL_SIZES)
    backend = model.engine.get("distributed_executor_backend")
    return backend == "mp" or (several and backend is None)
