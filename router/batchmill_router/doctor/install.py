"""What is installed: the builds of vLLM and torch, and the programs and libraries they need."""

import ctypes
import runpy
from importlib import metadata

from msgspec import Struct

from batchmill.doctor import Finding, failure_of
from batchmill.protocol import ServiceError
from batchmill_router.local import find_redis_server


class TorchBuild(Struct, frozen=True):
    version: str
    cuda: str | None
    for_other_gpus: bool  # AMD's or Intel's, of which nothing here knows


def read_torch() -> TorchBuild:
    """Importing torch would take seconds."""
    names = runpy.run_path(str(metadata.distribution("torch").locate_file("torch/version.py")))
    other = bool(names.get("hip") or names.get("xpu"))
    return TorchBuild(str(names["__version__"]), names["cuda"], other)


def has_libnuma() -> bool:
    try:
        ctypes.CDLL("libnuma.so.1")
    except OSError:
        return False
    return True


def judge_install(torch: TorchBuild, on_cpu: bool, libnuma: bool) -> Finding:
    if on_cpu and not libnuma:
        message = "vLLM's CPU build cannot load its kernels without libnuma"
        return Finding("install", "failed", message, "install it, as with `apt install libnuma1`")
    if not (on_cpu or torch.cuda or torch.for_other_gpus):
        message = f"vLLM is built for GPUs, and torch {torch.version} is not"
        remedy = "install the `gpu` extra again, without the overrides for a CPU"
        return Finding("install", "failed", message, remedy)
    device = "the CPU" if on_cpu else "GPUs"
    return Finding("install", "ok", f"Ray and vLLM for {device}, with torch {torch.version}")


def check_redis_server(is_needed: bool) -> Finding:
    """A service on a queue that is named does without it."""
    try:
        return Finding("redis", "ok", f"private queues use {find_redis_server()}")
    except ServiceError as error:
        missing = failure_of("redis", error, "")
    if is_needed:
        return missing
    return Finding("redis", "warning", f"{missing.message}, so `run` cannot work", missing.remedy)
