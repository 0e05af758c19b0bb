"""What Batchmill takes for granted of the official wheel."""

import ast
import pkgutil
import re
from importlib import metadata

import pytest

from batchmill.config import ModelConfig
from batchmill_router.local import memory_share
from batchmill_workers.engines import admission, vllm_engine
from tests.support.queue import ROOT
from tests.test_layout import nodes

ONLY_ON_A_CPU = f"{vllm_engine.__name__}.v1_processors"
RUNNER = "vllm/v1/worker/gpu/model_runner.py"


@pytest.fixture(autouse=True)
def arguments():
    return vllm_engine.load("arguments")


def test_the_wheel_is_the_one_that_the_gpu_extra_pins():
    assert f'"vllm=={metadata.version("vllm")}"' in (ROOT / "pyproject.toml").read_text()


def test_every_name_that_is_imported_from_vllm_is_there():
    names = {
        f"{node.module}.{alias.name}"
        for module, node in nodes(ast.ImportFrom)
        for alias in node.names
        if re.match(r"vllm\b", node.module or "") and module != ONLY_ON_A_CPU
    }
    assert names
    for name in names:
        pkgutil.resolve_name(name)


def test_vllm_reads_every_variable_that_is_set_for_it():
    from vllm import envs

    sources = " ".join(node.value for _, node in nodes(ast.Constant) if type(node.value) is str)
    ours = set(re.findall(r"\bVLLM_[A-Z0-9_]+", sources))
    assert ours and ours <= envs.environment_variables.keys()


def test_doctor_knows_the_cuda_that_the_kernels_are_built_with():
    from vllm import envs

    assert "{}.{}".format(*vllm_engine.KERNELS_CUDA) == envs.VLLM_MAIN_CUDA_VERSION


@pytest.mark.parametrize("engine", [{}, {"gpu_memory_utilization": 0.5}])
def test_vllm_takes_the_share_of_a_gpu_that_must_be_free(arguments, built, engine):
    config = ModelConfig(str(built("plain")), engine)
    assert arguments.engine_arguments(config, []).gpu_memory_utilization == memory_share([config])


def test_rows_are_refused_at_the_sizes_that_would_kill_the_sampler():
    from vllm.v1.worker.gpu.sample import logit_bias as its

    assert admission._MAX_BIASES == its.MAX_NUM_LOGIT_BIAS_TOKENS
    assert admission._MAX_ALLOWED == its.MAX_NUM_ALLOWED_TOKEN_IDS
    assert admission._MAX_STOP_IDS == its.MAX_NUM_STOP_TOKEN_IDS - 1


def test_the_grammar_masks_the_logits_before_the_sampler_takes_logprobs():
    """Confidence is a probability among the tokens that the grammar allows."""
    runner = metadata.distribution("vllm").locate_file(RUNNER).read_text()
    source = runner.partition("def sample(")[2]
    assert source.index(".apply_grammar_bitmask(") < source.index("self.sampler(logits,")
