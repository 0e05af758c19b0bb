"""Everything that imports vLLM. Importing this package does not: that takes many seconds."""

import asyncio
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines.engine import Engine
from batchmill_workers.engines.vllm_engine.toolchain import (
    KERNELS_CUDA,
    Toolchain,
    environment_for,
    find_toolchain,
)
from batchmill_workers.profile import ChatTemplate, ModelFiles, check_room_for

# vLLM reads these as it is imported. A replica's processes all live on one machine.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # forking a process that has threads can deadlock
    # These go by the clock. A replica's own watch on loads and steps allows for a busy machine.
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",
    "VLLM_MAX_STOP_TOKEN_IDS": "65536",  # a row has a limit of its own, and the model adds more
}
if os.uname().sysname == "Linux":
    _ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo"

# Models whose repositories have a program in place of a chat template, with vLLM's name for it.
ENCODERS = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
}


def load(module: str) -> ModuleType:
    """Import one module of this package, and with it vLLM."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ImportError as error:
        advice = "install batchmill[gpu] or batchmill[cpu]"
        raise ServiceError(f"vLLM cannot be imported ({error}): {advice}") from error


def encoder_for(files: ModelFiles) -> ChatTemplate | None:
    modes = [ENCODERS[name] for name in files.architectures if name in ENCODERS]
    return load("encoders").Encoder(modes[0], files) if modes else None


async def start(config: ModelConfig, meanwhile: Callable[[Any], object] | None = None) -> Engine:
    """Load a model into vLLM, or raise `ServiceError`. `meanwhile` may be given its tokenizer."""
    await asyncio.to_thread(check_room_for, config)
    os.environ.update(environment_for(os.environ, find_toolchain(os.environ)))
    module = await asyncio.to_thread(load, "engine")
    engine: Engine = await module.VllmEngine.start(config, meanwhile)
    return engine
