"""This machine's NVIDIA driver and GPUs, and which of the GPUs are free enough for vLLM."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from batchmill.config import GPU_MEMORY_UTILIZATION, ModelConfig
from batchmill.protocol import ServiceError
from batchmill_router.autoscale import limits_on_machine
from batchmill_router.ray_internals import nvml_bindings

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"


class Gpu(Struct, frozen=True):
    id: str  # as CUDA_VISIBLE_DEVICES names it
    name: str
    # Both are 0 where the driver does not tell, as for unified memory or a GPU divided by MIG.
    total_bytes: int
    free_bytes: int

    def is_free(self, share: float) -> bool:
        """With less than `share` of the memory free, vLLM refuses a GPU or crowds its user."""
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
    return max((_share_of(model) for model in models if not model.endpoint), default=0)


def _share_of(model: ModelConfig) -> float:
    if model.engine.get("load_format") == "ipc_cache":
        return 0  # another process holds its weights, and vLLM allows for that
    given = model.engine.get("gpu_memory_utilization")
    return given if isinstance(given, int | float) else GPU_MEMORY_UTILIZATION


def free_and_busy(gpus: Sequence[Gpu], share: float) -> tuple[list[Gpu], list[Gpu]]:
    return [g for g in gpus if g.is_free(share)], [g for g in gpus if not g.is_free(share)]


def all_sleep(models: Mapping[str, ModelConfig], scales: bool) -> bool:
    """Then busy GPUs stop nothing, since they may be free by the time that rows come."""
    return scales and bool(models) and not any(model.replicas.min for model in models.values())


def gpus_to_leave_out(
    gpus: Sequence[Gpu], models: Mapping[str, ModelConfig], *, scales: bool
) -> list[Gpu]:
    """The busy ones. Raises `ServiceError` if the rest are too few for what must load now."""
    limits_on_machine(models, len(gpus), scales=scales)  # no other program is to blame for this
    share = memory_share(models.values())
    free, busy = free_and_busy(gpus, share)
    try:
        limits_on_machine(models, len(free), scales=scales)
    except ServiceError:
        if all_sleep(models, scales):
            return []
        raise ServiceError(
            f"too few GPUs are free: vLLM wants {share:.0%} of the memory of each, and other "
            f"programs are using {', '.join(map(str, busy))}; stop those, or lower the engine "
            "argument `gpu_memory_utilization`"
        ) from None
    return busy


def environment_without(
    busy: Sequence[Gpu], gpus: Sequence[Gpu], visible: str | None
) -> dict[str, str]:
    """Variables under which Ray and CUDA see only the other GPUs."""
    # CUDA's own numbers put the fastest first. A user's list keeps the meaning that it had.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if visible is None else {}
    return order | {VISIBLE_VARIABLE: ",".join(gpu.id for gpu in gpus if gpu not in busy)}
