"""Every use of a name that vLLM, xgrammar or torch keeps private, or that only one of the two
releases of vLLM has. Each has a test of its own."""

import functools
from typing import Any

import torch
import xgrammar
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.metrics.loggers import PrometheusStatLogger
from xgrammar.testing import _is_grammar_accept_string


def cpu_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # type: ignore[no-any-return]


def has_v2_runner(settings: Any) -> bool:
    """The release for GPUs has no other, and does not say."""
    return getattr(settings, "use_v2_model_runner", True)


def ignore_generation_config(llm: Any) -> None:
    """vLLM would add that file's EOS ids to every request, unchecked. Ours are complete."""
    llm.input_processor.generation_config_fields = {}


def leave_grammars_unchecked(llm: Any) -> None:
    """vLLM would parse a grammar again for each choice, on the event loop and with no limit."""
    llm.input_processor.structured_outputs_config = None


def skip_unread_metrics(llm: Any) -> None:
    """vLLM counts each step and request for Prometheus, which only its own server shows."""
    loggers = llm.logger_manager.stat_loggers
    loggers[:] = [each for each in loggers if not isinstance(each, PrometheusStatLogger)]


def look_up_eos_once(llm: Any) -> None:
    """vLLM asks its pool of tokenizers again for each request."""
    llm.renderer.get_eos_token_id = functools.cache(llm.renderer.get_eos_token_id)


def structured_outputs(structure: dict[str, Any], unchecked: bool) -> Any:
    """It is vLLM's check that names the backend."""
    parameters = StructuredOutputsParams(**structure)
    if unchecked:
        parameters._backend = "xgrammar"
    return parameters


def stop_reading_outputs(llm: Any) -> None:
    """Or vLLM would log a shutdown as a crash."""
    if llm.output_handler:
        llm.output_handler.cancel()


def sampling_params(banned: list[list[int]], **fields: Any) -> Any:
    """The public `bad_words` takes text, and often misses the form after a space."""
    return SamplingParams(_bad_words_token_ids=banned or None, **fields)


def process_images(renderer: Any, prompt: list[int], images: list[Any]) -> Any:
    # vLLM's usual cache counts on the engine getting all that passed through it, and sends an
    # image only once. A row can still be refused or cancelled after this.
    return renderer._mm_executor.submit(
        renderer._process_multimodal, prompt, {"image": images}, None, None, skip_mm_cache=True
    ).result()


def dense_layers(model: Any) -> int:
    """How many of a Sentence Transformers model's the worker will load."""
    from vllm.model_executor.models.adapters import _load_st_projector  # slow to import

    return sum(isinstance(layer, torch.nn.Linear) for layer in _load_st_projector(model) or ())


def parse_arguments_once(parser: Any) -> None:
    """Or a tool parser reads the arguments afresh at each bracket in them, as if streaming."""
    if engine := getattr(parser, "_parser_engine", None):
        engine._stream_arg_deltas = False


def grammar_accepts(format: dict[str, Any] | None, text: str) -> bool:
    grammar = xgrammar.Grammar.from_structural_tag({"type": "structural_tag", "format": format})
    return bool(_is_grammar_accept_string(grammar, text))
