"""Starts vLLM's processes, and says in one sentence why if they fail."""

import contextlib
import copy
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pydantic
import structlog
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from vllm.config import set_current_vllm_config
from vllm.logger import DEFAULT_LOGGING_CONFIG
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.usage.usage_lib import UsageContext
from vllm.utils.ompmultiprocessing import OMPProcessManager
from vllm.utils.system_utils import set_env_var
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines.step_costs import StepCosts
from batchmill_workers.engines.vllm_engine import internals
from batchmill_workers.engines.vllm_engine.arguments import (
    engine_arguments,
    fit_cache_to_layout,
    longest_context,
)
from batchmill_workers.engines.vllm_engine.pooling import check_dense_layers, check_runner
from batchmill_workers.engines.vllm_engine.sampler_args import processors_for
from batchmill_workers.engines.vllm_engine.seats import seats_that_would_load
from batchmill_workers.profile import locate_for, modules_of, read_json

NO_TORCHVISION = "vLLM needs torchvision for this model, and the `cpu` install leaves that out"
_RECORD = "\x1e"
_SPAWNED_SECONDS = 3  # by when vLLM has started its processes, and this one only waits

Meanwhile = Callable[[Any], object] | None  # is given the tokenizer while the weights load

log = structlog.get_logger()


class StepCounter(StatLoggerBase):  # type: ignore[misc]
    """Counts the steps in which a sequence ran, also those that only read part of a prompt."""

    def __init__(self) -> None:
        self.steps = self.tokens = 0
        self.costs = StepCosts()
        self.cache_use: dict[int, float] = {}  # by rank
        # By rank: the share of its KV cache for each sequence, in its last step that had any.
        self.cache_shares: dict[int, float] = {}

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, engine_idx: int = 0, **_: Any
    ) -> None:
        running = scheduler_stats.num_running_reqs if scheduler_stats else 0
        self.steps += bool(iteration_stats or running)
        if iteration_stats:
            self.tokens += (written := iteration_stats.num_generation_tokens)
            prompts, ended = iteration_stats.prompt_token_stats, iteration_stats.finished_requests
            self.costs.step(prompts.total, prompts.computed, written, running + len(ended))
        if scheduler_stats:
            self.cache_use[engine_idx] = scheduler_stats.kv_cache_usage
        if running:
            self.cache_shares[engine_idx] = scheduler_stats.kv_cache_usage / running

    def log_engine_initialized(self) -> None:
        pass


def launch(
    config: ModelConfig, adapters: list[Path], counter: StepCounter, meanwhile: Meanwhile = None
) -> Any:
    """Blocks until the model has loaded."""
    while True:
        try:
            return _load(config, adapters, counter, meanwhile)
        except ServiceError as error:
            if not (change := _what_would_load(config, str(error))):
                raise
        log.warning("loading_again", model=config.source, **change)
        config = _with(config, **change)


def _what_would_load(config: ModelConfig, failure: str) -> dict[str, Any]:
    """Only a load finds these limits of a hybrid model. What the user has set stays."""
    if (seats := seats_that_would_load(failure)) and config.engine.get("max_num_seqs") is None:
        return {"max_num_seqs": seats}
    if "prefix_match_unit" in failure and "prefix_match_unit" not in config.engine:
        return {"prefix_match_unit": None}
    return {}


def engine_settings(config: ModelConfig, adapters: list[Path], errors: Path) -> tuple[Any, Any]:
    """vLLM's arguments, and the config that it makes of them. It will log failures to `errors`."""
    arguments = engine_arguments(config, adapters)
    logging = arguments.logging_config = arguments.create_logging_config()
    if logging.configure_logging and not logging.pylogging_config_file:
        logging.pylogging_config_file = str(_also_log_to(errors))
    # This context selects the batch sizes that vLLM uses for offline work.
    settings = arguments.create_engine_config(UsageContext.LLM_CLASS)
    own = settings.model_config.max_model_len
    if (context := longest_context(config, own)) < own:
        log.warning("context_capped", model=config.source, max_model_len=context, of=own)
        arguments, settings = engine_settings(
            _with(config, max_model_len=context), adapters, errors
        )
        settings.model_config.original_max_model_len = -1  # so a small cache still shortens it
        return arguments, settings
    fit_cache_to_layout(settings, config.engine)
    if not settings.speculative_config and (
        ours := processors_for(config, internals.has_v2_runner(settings))
    ):
        model = settings.model_config
        model.logits_processors = [*(model.logits_processors or ()), *ours]
    return arguments, settings


def _with(config: ModelConfig, **engine: Any) -> ModelConfig:
    return replace(config, engine=config.engine | engine)


def _load(
    config: ModelConfig, adapters: list[Path], counter: StepCounter, meanwhile: Meanwhile
) -> Any:
    with tempfile.TemporaryDirectory(prefix="batchmill-") as scratch:
        errors = Path(scratch, "errors.log")
        errors.touch()
        try:
            with _cpu_in_one_process():
                arguments, settings = engine_settings(config, adapters, errors)
                check_runner(settings.model_config)
                if settings.model_config.runner_type == "pooling":
                    with set_current_vllm_config(settings):  # which some activations read
                        check_dense_layers(settings.model_config, modules_of(locate_for(config)))
                if settings.structured_outputs_config.backend == "xgrammar":
                    # A regex has had its trial. vLLM's limit goes by the clock, and stops nothing.
                    os.environ.setdefault("VLLM_REGEX_COMPILATION_TIMEOUT_S", "0")
                with _cpu_threads(settings), _beside(meanwhile, settings.model_config):
                    return AsyncLLM.from_vllm_config(
                        settings,
                        stat_loggers=[lambda *_, **__: counter],
                        disable_log_stats=arguments.disable_log_stats,
                    )
        except ServiceError:
            raise
        except Exception as error:
            in_settings = isinstance(error, pydantic.ValidationError)
            damage = None if in_settings else _damaged_weights(config)
            cause = damage or _first_logged(errors) or one_line(error)
            if needs_torchvision(config, f"{cause} {error}"):
                cause = NO_TORCHVISION
            raise ServiceError(f"the model {config.source} cannot load: {cause}") from error


@contextlib.contextmanager
def _beside(meanwhile: Meanwhile, model: Any) -> Iterator[None]:
    """It only saves time later, so it may fail, or not run at all."""

    def run() -> None:
        with contextlib.suppress(Exception):
            if meanwhile:
                meanwhile(cached_tokenizer_from_config(model))

    (timer := threading.Timer(_SPAWNED_SECONDS, run)).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def needs_torchvision(config: ModelConfig, failure: str) -> bool:
    """vLLM imports a model's class in another process, and tells only that it failed."""
    if find_spec("torchvision") or not re.search("(?i)torchvision|to be inspected", failure):
        return False
    file = locate_for(config) / "config.json"
    return file.exists() and "vision_config" in read_json(file)


def one_line(error: BaseException) -> str:
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        text = " ".join([*(f"`{part}`:" for part in first["loc"]), first["msg"]])
    else:
        text = str(error) or type(error).__name__
    return " ".join(text.split())[:600]


def _damaged_weights(config: ModelConfig) -> str | None:
    """vLLM reports a Git LFS pointer in place of weights as a bare MemoryError."""
    for file in sorted(Path(config.source).expanduser().glob("*.safetensors")):
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            return f"{file.name} is damaged or was not fully downloaded ({error})"
    return None


def _also_log_to(errors: Path) -> Path:
    """A child process tells its parent that it failed, but only its log says why."""
    logging = copy.deepcopy(DEFAULT_LOGGING_CONFIG)
    logging["formatters"]["errors"] = {"format": f"{_RECORD}%(message)s"}
    logging["handlers"]["errors"] = {
        "class": "logging.FileHandler",
        "filename": str(errors),
        "formatter": "errors",
        "level": "ERROR",
    }
    logging["loggers"]["vllm"]["handlers"].append("errors")
    file = errors.with_suffix(".json")
    file.write_text(json.dumps(logging), encoding="utf-8")
    return file


def _first_logged(errors: Path) -> str | None:
    for record in errors.read_text(errors="replace").split(_RECORD):
        # A traceback ends with its exception, after the last indented frame.
        if found := re.findall(r"^  .*\n[\w.]+: (.+(?:\n\S.*)*)", record, re.MULTILINE):
            return " ".join(found[-1].split())[:600]
    return None


def _cpu_in_one_process() -> Any:
    """Keep the model in the engine's process. A separate CPU worker imports vLLM all over again."""
    name = "VLLM_ENABLE_V1_MULTIPROCESSING"
    if not current_platform.is_cpu() or name in os.environ:
        return contextlib.nullcontext()
    return set_env_var(name, "0")


def _cpu_threads(settings: Any) -> Any:
    """Bind the engine's threads to cores, as vLLM would have done for the worker process."""
    if settings.parallel_config.distributed_executor_backend != "uni":
        return contextlib.nullcontext()
    return OMPProcessManager(settings).configure_omp_envs(rank=0, local_rank=0)
