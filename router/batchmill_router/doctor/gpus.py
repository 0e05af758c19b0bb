"""Verdicts on the NVIDIA driver and the GPUs. `local/gpus.py` reads them."""

import math
from collections.abc import Iterator, Mapping

from batchmill.config import ModelConfig
from batchmill.doctor import Finding, failure_of
from batchmill.protocol import ServiceError
from batchmill_router.autoscale import limits_on_machine
from batchmill_router.local import VISIBLE_VARIABLE, Driver, Gpu, all_sleep, free_and_busy
from batchmill_workers.engines import vllm_engine

CONTEXT_BYTES = 1 << 30  # what CUDA may take in vLLM's process before vLLM looks at the free memory


def has_newer_cuda(environment: Mapping[str, str]) -> bool:
    """Whether NVIDIA's forward compatibility may give an old driver a newer CUDA."""
    asked = environment.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")
    return asked or "compat" in environment.get("LD_LIBRARY_PATH", "")


def judge_driver(driver: Driver, torch_cuda: str, may_be_newer: bool) -> Finding:
    """A driver runs every minor release of its major version of CUDA, but compiles no newer PTX."""
    message = "the driver {} runs CUDA {}.{}".format(driver.version, *driver.cuda)
    major = int(torch_cuda.partition(".")[0])
    if major <= driver.cuda[0] and driver.cuda < vllm_engine.KERNELS_CUDA and not may_be_newer:
        needed = "CUDA {}.{}".format(*vllm_engine.KERNELS_CUDA)
        message += (
            f", and vLLM's kernels are built with {needed}, so on an H100 or a later GPU, some"
            " models may not load, such as those quantized to 4 bits"
        )
        remedy = f"if one does not, install a driver for {needed}"
        return Finding("driver", "warning", message, remedy)
    if driver.cuda[0] >= major:
        return Finding("driver", "ok", f"{message}, and torch is built for {torch_cuda}")
    message += f", but torch is built for {torch_cuda}"
    remedy = f"install a driver for CUDA {major}"
    if may_be_newer:
        message += ", so it depends on the compatibility libraries"
        return Finding("driver", "warning", message, f"if the model does not load, {remedy}")
    remedy += (
        ", or on a data-centre GPU, NVIDIA's cuda-compat package with "
        "VLLM_ENABLE_CUDA_COMPATIBILITY=1"
    )
    return Finding("driver", "failed", message, remedy)


def judge_unused(gpus: list[Gpu]) -> Finding:
    """For vLLM's CPU build."""
    if not gpus:
        return Finding("gpu", "skipped", "there is no NVIDIA GPU, and the `cpu` extra needs none")
    message = f"vLLM's CPU build leaves {', '.join(map(str, gpus))} unused"
    return Finding("gpu", "warning", message, "install the `gpu` extra instead")


def judge_gpus(
    gpus: list[Gpu], share: float, models: Mapping[str, ModelConfig], scales: bool
) -> Iterator[Finding]:
    """Each GPU, and then whether the free ones are enough. `share` of each must be free."""
    free, busy = free_and_busy(gpus, share)
    for gpu in gpus:
        figures: dict[str, float] = {"free_bytes": gpu.free_bytes, "total_bytes": gpu.total_bytes}
        if gpu in free and 0 < gpu.free_bytes < share * gpu.total_bytes + CONTEXT_BYTES:
            message = f"{gpu} may be refused, because vLLM wants {share:.0%} once CUDA has its part"
            yield Finding("gpu", "warning", message, _to_use(gpu), figures)
        elif gpu in free:
            yield Finding("gpu", "ok", str(gpu), None, figures)
        else:
            message = f"{gpu} is left out, because vLLM wants {share:.0%} of its memory"
            yield Finding("gpu", "warning", message, _to_use(gpu), figures)
    usable = gpus if all_sleep(models, scales) else free
    if not gpus:
        remedy = f"check {VISIBLE_VARIABLE}, and in a container, that it was given the GPUs"
        yield Finding("gpu", "failed", "the driver shows no GPU", remedy)
    elif not usable:
        yield Finding("gpu", "failed", "every GPU is busy", "free one, as above")
    elif models:
        try:
            limits_on_machine(models, len(usable), scales=scales)
        except ServiceError as error:
            remedy = "lower the parallel sizes or `replicas.min`"
            yield failure_of("gpu", error, f"free the busy GPUs, or {remedy}" if busy else remedy)


def _to_use(gpu: Gpu) -> str:
    stop = "stop the programs that `nvidia-smi` shows on it"
    fits = math.floor((gpu.free_bytes - CONTEXT_BYTES) / gpu.total_bytes * 20) / 20
    lower = f", or lower the engine argument `gpu_memory_utilization` to {fits:g}"
    return stop + lower if fits >= 0.1 else stop
