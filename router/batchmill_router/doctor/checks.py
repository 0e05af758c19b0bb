"""Which checks a machine and its models get: all in `doctor`, and the quick ones at each start."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil
import structlog
from huggingface_hub import constants

from batchmill.config import GPU_MEMORY_UTILIZATION, ModelConfig
from batchmill.doctor import Finding, check_disks, failure_of
from batchmill.protocol import ServiceError
from batchmill_router.autoscale import gpus_for, vllm_is_cpu_build
from batchmill_router.doctor import compiler, gpus, install, weights
from batchmill_router.doctor.disk_uses import disk_uses
from batchmill_router.local import VISIBLE_VARIABLE, Gpu, asks_to_scale, memory_share, read_driver
from batchmill_workers.engines import endpoint, vllm_engine
from batchmill_workers.offline import Preflight
from batchmill_workers.profile import locate_for, read_weights

Models = Mapping[str, ModelConfig]


def quick_checks(models: Models, state_dir: Path) -> None:
    """Raise `ServiceError` for what is certain to fail, and log what may.

    A local service checks the rest as it starts: the queue, the storage, the models' names and
    which GPUs are free. Call this after that, since it reads what the hub said of the models.
    """
    if not (models := _loaded_here(models)):
        return
    on_cpu, torch = vllm_is_cpu_build(), install.read_torch()
    findings = [_check_compiler(on_cpu), *_check_disks(models, state_dir, on_cpu)]
    if torch.cuda and not on_cpu:
        findings.insert(0, _check_driver(torch.cuda)[0])
    for finding in findings:
        if finding.status == "warning":
            structlog.get_logger().warning("check_warns", check=finding.check, advice=str(finding))
    if failed := [str(finding) for finding in findings if finding.status == "failed"]:
        raise ServiceError(". Also, ".join(failed))


def check_machine(models: Models) -> Iterator[Finding]:
    if models and not (models := _loaded_here(models)):
        yield Finding("gpu", "skipped", "an endpoint needs no GPU, vLLM or compiler here")
        return
    on_cpu, torch = vllm_is_cpu_build(), install.read_torch()
    yield install.judge_install(torch, on_cpu, install.has_libnuma())
    if on_cpu:
        yield gpus.judge_unused(_visible_gpus())
    elif torch.cuda:
        finding, found = _check_driver(torch.cuda)
        yield finding
        if found is not None:
            share = memory_share(models.values()) if models else GPU_MEMORY_UTILIZATION
            yield from gpus.judge_gpus(found, share, models, asks_to_scale(models))
        yield compiler.judge_toolchain(vllm_engine.find_toolchain(os.environ))
    else:
        yield Finding("driver", "skipped", "torch is not built for CUDA")
    yield _check_compiler(on_cpu)


def check_models(models: Models, state_dir: Path) -> Iterator[Finding]:
    """Fetches each model's metadata, and no weights. The disks come last, as they depend on it."""
    on_cpu = vllm_is_cpu_build()
    for name, model in models.items():
        try:
            yield from _check_model(name, model, on_cpu)
        except ServiceError as error:
            remedy = "check the model's name and settings, and for one on the hub, the network"
            yield failure_of("model", error, remedy)
    own = _loaded_here(models)
    yield from _check_disks(own, state_dir, on_cpu or bool(models and not own))


def _loaded_here(models: Models) -> Models:
    return {name: model for name, model in models.items() if not model.endpoint}


def _check_model(name: str, model: ModelConfig, on_cpu: bool) -> Iterator[Finding]:
    for source in (None, *model.adapters.values()):  # before the slow import of vLLM
        locate_for(model, source)
    preflight = Preflight(model)
    context = f"a context of up to {preflight.info.max_model_len:,} tokens"
    yield Finding("model", "ok", f"{name} can be read, and has {context}")
    for warning in preflight.model.files.warnings:
        yield Finding("model", "warning", f"{name}: {warning}", "see `batchmill inspect`")
    if model.endpoint:
        away, count = endpoint.check_servers(model), len(model.endpoint.urls)
        yield Finding("endpoint", "ok", f"{count - len(away)} of {count} servers have {name}")
        yield from (Finding("endpoint", "warning", cause, "start it") for cause in away)
        return
    found = read_weights(model)
    yield weights.judge_weights(name, found, constants.HF_HUB_OFFLINE)
    if found and (room := psutil.virtual_memory().available if on_cpu else _gpu_room(name, model)):
        yield weights.judge_fit(name, found, room, on_cpu)


def _gpu_room(name: str, model: ModelConfig) -> float:
    """Each data-parallel rank has a copy of the weights."""
    ranks = model.engine.get("data_parallel_size", 1)
    largest = max((gpu.total_bytes for gpu in _visible_gpus()), default=0)
    return largest * memory_share([model]) * gpus_for(name, model) / int(ranks)


def _visible_gpus() -> list[Gpu]:
    try:
        return read_driver(os.environ.get(VISIBLE_VARIABLE)).gpus
    except ServiceError:
        return []


def _check_driver(torch_cuda: str) -> tuple[Finding, list[Gpu] | None]:
    try:
        driver = read_driver(os.environ.get(VISIBLE_VARIABLE))
    except ServiceError as error:
        cause, _, advice = str(error).rpartition(": ")
        return Finding("driver", "failed", cause, advice), None
    return gpus.judge_driver(driver, torch_cuda, gpus.has_newer_cuda(os.environ)), driver.gpus


def _check_compiler(on_cpu: bool) -> Finding:
    has_built = not on_cpu and compiler.triton_has_built(os.environ)
    return compiler.judge_compiler(compiler.read_compiler(os.environ, on_cpu), on_cpu, has_built)


def _check_disks(models: Models, state_dir: Path, on_cpu: bool) -> list[Finding]:
    found = {name: read_weights(model) for name, model in models.items()}
    missing = {name: each.bytes_of_disk for name, each in found.items() if each}
    return check_disks(disk_uses(models, missing, state_dir, on_cpu))
