"""This machine's NVIDIA driver and GPUs, and which of the GPUs are free enough for vLLM."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_router.ray_internals import nvml_bindings

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
GPU_MEMORY_UTILIZATION = 0.92  # vLLM's default


class Gpu(Struct, frozen=True):
    id: str  # as CUDA_VISIBLE_DEVICES names it
    name: str
    # Both are 0 where the driver does not tell, as for unified memory or a GPU divided by MIG.
    total_bytes: int
    free_bytes: int

    def is_free(self, share: float) -> bool:
        """vLLM refuses a GPU on which less than `share` of the memory is free."""
        return self.free_bytes >= share * self.total_bytes

    def __str__(self) -> str:
        memory = f", {self.free_bytes / 2**30:.1f} of {self.total_bytes / 2**30:.1f} GiB free"
        return f"GPU {self.id} ({self.name}{memory if self.total_bytes else ''})"


class Driver(Struct, frozen=True):
    version: str
    cuda: tuple[int, int]  # the newest CUDA that it runs
    gpus: list[Gpu]


def read_driver(visible: str | None) -> Driver:
    """`visible` is the value of CUDA_VISIBLE_DEVICES. Raises `ServiceError` without a driver."""
    nvml = nvml_bindings()
    try:
        nvml.nvmlInit()
        try:
            cuda = nvml.nvmlSystemGetCudaDriverVersion()
            gpus = [_read_gpu(nvml, id) for id in visible_ids(visible, nvml.nvmlDeviceGetCount())]
            return Driver(
                nvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), gpus
            )
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        raise ServiceError(
            f"the NVIDIA driver does not show the GPUs ({error}): see what `nvidia-smi` says, "
            "or without a GPU, use the `cpu` extra"
        ) from error


def _read_gpu(nvml: Any, id: str) -> Gpu:
    by_index = id.isdecimal()
    gpu = (
        nvml.nvmlDeviceGetHandleByIndex(int(id)) if by_index else nvml.nvmlDeviceGetHandleByUUID(id)
    )
    name = nvml.nvmlDeviceGetName(gpu)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)
    except nvml.NVMLError:
        return Gpu(id, name, 0, 0)
    return Gpu(id, name, memory.total - memory.reserved, memory.free)  # the total that CUDA gives


def visible_ids(visible: str | None, count: int) -> list[str]:
    """CUDA reads the list up to the first entry that names no GPU."""
    every = [str(index) for index in range(count)]
    entries = every if visible is None else [entry.strip() for entry in visible.split(",")]
    return list(itertools.takewhile(lambda e: e in every or e[:4] in ("GPU-", "MIG-"), entries))


def memory_share(models: Iterable[ModelConfig]) -> float:
    """The share of a GPU's memory that must be free. Any of the models may land on any GPU."""
    given = [model.engine.get("gpu_memory_utilization") for model in models]
    return max(s if isinstance(s, int | float) else GPU_MEMORY_UTILIZATION for s in given)


def free_and_busy(gpus: Sequence[Gpu], share: float) -> tuple[list[Gpu], list[Gpu]]:
    return [g for g in gpus if g.is_free(share)], [g for g in gpus if not g.is_free(share)]
