"""Each test fails when a release of vLLM, xgrammar or torch moves a name that Batchmill relies on.

Setting an attribute that has gone raises nothing, so those are looked for in the source.
"""

import inspect
from importlib.util import find_spec

import pytest

from batchmill_workers.engines import tags, vllm_engine

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def internals():
    return vllm_engine.load("internals")


def test_torch_says_whether_the_cpu_has_bfloat16(internals):
    assert isinstance(internals.cpu_has_bfloat16(), bool)


def test_vllm_says_which_runner_it_uses_if_it_has_two(internals):
    from vllm.config import VllmConfig

    has_v1 = find_spec("vllm.v1.sample.logits_processor") is not None
    assert hasattr(VllmConfig, "use_v2_model_runner") == has_v1
    assert has_v1 or internals.has_v2_runner(VllmConfig)


def test_vllm_takes_its_extra_eos_ids_from_the_field_that_is_emptied(internals):
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor

    assert "self.input_processor =" in inspect.getsource(AsyncLLM.__init__)
    assert "self.generation_config_fields" in inspect.getsource(InputProcessor.process_inputs)


def test_vllm_reads_outputs_in_the_task_that_is_cancelled(internals):
    from vllm.v1.engine.async_llm import AsyncLLM

    assert "self.output_handler = asyncio.create_task(" in inspect.getsource(AsyncLLM)


def test_vllm_records_each_step_in_the_list_of_loggers_that_is_thinned(internals):
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.metrics.loggers import StatLoggerManager

    assert "self.logger_manager: StatLoggerManager" in inspect.getsource(AsyncLLM.__init__)
    assert "in self.stat_loggers:" in inspect.getsource(StatLoggerManager.record)


def test_vllm_asks_the_renderer_for_the_eos_of_each_request(internals):
    from vllm.v1.engine.input_processor import InputProcessor

    assert "self.renderer.get_eos_token_id()" in inspect.getsource(InputProcessor.process_inputs)


def test_banned_token_ids_reach_the_sampler(internals):
    assert internals.sampling_params([[1, 2]], max_tokens=3).bad_words_token_ids == [[1, 2]]


def test_a_renderer_can_process_images_past_its_cache(internals):
    from vllm.renderers import BaseRenderer

    assert "self._mm_executor" in inspect.getsource(BaseRenderer.__init__)
    process = inspect.signature(BaseRenderer._process_multimodal)
    assert process.bind("self", [1], {}, None, None, skip_mm_cache=True).arguments["prompt"] == [1]


def test_a_tool_parser_can_be_kept_from_streaming_its_arguments(internals):
    (found,) = vllm_engine.load("tool_parsers").tool_parsers({}, "", None, ["qwen3_coder"])
    parser = found._kind(found._tokenizer, None)
    assert parser._parser_engine._stream_arg_deltas
    internals.parse_arguments_once(parser)
    assert not parser._parser_engine._stream_arg_deltas


def test_xgrammar_tells_whether_a_text_is_in_a_grammar(internals):
    assert [internals.grammar_accepts(tags.text("a"), text) for text in "ab"] == [True, False]


def test_vllm_leaves_a_grammar_unchecked_and_takes_its_backend_from_the_request(internals):
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.structured_output import StructuredOutputManager

    assert "self.structured_outputs_config,\n" in inspect.getsource(InputProcessor)
    assert "structured_outputs._backend" in inspect.getsource(StructuredOutputManager.grammar_init)
    broken = internals.structured_outputs({"regex": "("}, unchecked=True)
    internals.sampling_params([], structured_outputs=broken)._validate_structured_outputs(
        None, None, None
    )
    assert broken._backend == "xgrammar"
