"""What a model's config becomes in vLLM's own config classes. No engine is started."""

import json
import queue
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from batchmill.config.model import ModelConfig
from batchmill.protocol.errors import ServiceError
from batchmill_router.autoscale import vllm_is_cpu_build
from batchmill_workers.engines import vllm_engine
from batchmill_workers.engines.vllm_engine.sampler_args import lacking, processors_for
from batchmill_workers.engines.vllm_engine.seats import seats_in_cache, seats_of
from tests.support import scripted_model
from tests.support.models import OWN

pytestmark = pytest.mark.slow

CAP, MILLION = 262_144, 1 << 20


@pytest.fixture(scope="module")
def launch():
    return vllm_engine.load("launch")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Makes configs of a model with a context of a million tokens."""
    folder = tmp_path_factory.mktemp("long") / "m"
    scripted_model.build(OWN / "plain", folder, {"only": ["Hi"]})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": MILLION}))
    return lambda **engine: ModelConfig(str(folder), engine)


@pytest.fixture
def settings(launch, config, tmp_path):
    return lambda **engine: launch.engine_settings(config(**engine), [], tmp_path / "errors")[1]


@pytest.mark.parametrize(("given", "context"), [(None, CAP), (-1, MILLION), (300_000, 300_000)])
def test_only_the_default_context_is_capped_and_check_agrees(settings, config, given, context):
    assert settings(max_model_len=given).model_config.max_model_len == context
    info = vllm_engine.load("limits").info_without_weights(config(max_model_len=given))
    assert info.max_model_len == context


def test_a_capped_context_is_still_fitted_to_a_small_cache(settings):
    import torch
    from vllm.v1 import kv_cache_interface as specs

    capped = settings()
    capped.cache_config.kv_cache_layout = "LBNHC"  # which the engine would settle first
    shape = {"block_size": 32, "num_kv_heads": 1, "head_size": 64, "dtype": torch.float16}
    memory = [100 * specs.AttentionSpec(**shape).page_size_bytes]
    if vllm_is_cpu_build():
        from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

        get_kv_cache_configs(capped, [{"layer": specs.FullAttentionSpec(**shape)}], memory)
    else:
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        layers = [{"layer": FullAttentionManager.layer_config(specs.AttentionSpec(**shape))}]
        plan_kv_cache(capped, layers, memory, get_global_kv_cache_groups(capped, layers))
    assert 3000 < capped.model_config.max_model_len <= 3200


def test_with_no_toolchain_vllm_does_not_choose_flashinfers_sampler(launch, monkeypatch):
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    nothing = vllm_engine.Toolchain(None, None, None, None)
    for name, value in vllm_engine.environment_for({}, nothing).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sampler.current_platform, "is_cuda", lambda: True)
    assert not sampler.flashinfer_sampler_supported()


def test_the_gpus_that_a_replica_takes_are_vllms_world(config):
    from vllm.config import ParallelConfig

    from batchmill.config import PARALLEL_SIZES
    from batchmill_router.autoscale.limits import gpus_for

    for name in PARALLEL_SIZES:
        arguments = vllm_engine.load("arguments").engine_arguments(config(**{name: 2}), [])
        assert arguments.distributed_executor_backend == "mp"
        world = ParallelConfig(**{name: 2}, distributed_executor_backend="mp").world_size_across_dp
        assert gpus_for("m", config(**{name: 2})) == world == 2


def test_each_data_parallel_rank_adds_its_seats_and_its_own_cache(launch, settings):
    from vllm.v1.metrics.loggers import PerEngineStatLoggerAdapter
    from vllm.v1.metrics.stats import SchedulerStats

    ranks, counter = settings(data_parallel_size=3, max_num_seqs=100), launch.StepCounter()
    assert seats_of(ranks) == seats_in_cache(ranks, counter.cache_shares) == 300
    logger = PerEngineStatLoggerAdapter(ranks, [0, 1, 2], lambda *_: counter)
    for rank, running, usage in [(0, 8, 0.5), (2, 8, 1 / 64), (0, 0, 0.0)]:
        stats = SchedulerStats(num_running_reqs=running, kv_cache_usage=usage)
        logger.record(stats, None, engine_idx=rank)
    assert seats_in_cache(ranks, counter.cache_shares) == 16 + 100 + 100


@pytest.fixture
def hybrid_loads(launch, monkeypatch):
    """The seats of each load. In place of a load runs the GPU's own check, with 90 blocks."""
    from vllm.config import CompilationConfig
    from vllm.v1.attention.backend import AttentionCGSupport

    loads = []

    def load(settings, **_):
        loads.append(settings.scheduler_config.max_num_seqs)
        CompilationConfig(cudagraph_mode="FULL").resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS,
            None,
            kv_cache_config=SimpleNamespace(has_mamba_layers=True, num_blocks=90),
            max_num_reqs=loads[-1],
        )

    monkeypatch.setattr(launch.AsyncLLM, "from_vllm_config", load)
    return loads


def test_a_hybrid_model_loads_again_with_the_seats_that_fit(launch, config, hybrid_loads):
    launch.launch(config(), [], launch.StepCounter())
    assert hybrid_loads == [256 if vllm_is_cpu_build() else 1024, 90]


def test_the_tokenizer_is_read_while_the_weights_load_and_may_fail(launch, config, monkeypatch):
    given = queue.Queue()

    def meanwhile(tokenizer):
        given.put(tokenizer)
        raise ValueError

    monkeypatch.setattr(launch, "_SPAWNED_SECONDS", 0)
    monkeypatch.setattr(launch.AsyncLLM, "from_vllm_config", lambda *_, **__: given.get(timeout=60))
    assert launch.launch(config(), [], launch.StepCounter(), meanwhile).encode("Hello")


@pytest.mark.parametrize(
    ("is_hybrid", "given", "unit", "watermark"),
    [
        (False, {}, None, 0.05),
        (True, {}, 16, 0.2),
        (True, {"prefix_match_unit": None}, None, 0.05),
        (True, {"enable_prefix_caching": False}, None, 0.05),
        (True, {"prefix_match_unit": 8, "watermark": 0.0}, 8, 0),
    ],
)
def test_the_cache_suits_the_models_layers_unless_the_user_has_set_it(
    settings, monkeypatch, is_hybrid, given, unit, watermark
):
    from vllm.config import ModelConfig

    monkeypatch.setattr(ModelConfig, "is_hybrid", is_hybrid)
    made = settings(**given)
    assert made.cache_config.prefix_cache_retention_interval is None
    assert (made.cache_config.prefix_match_unit, made.scheduler_config.watermark) == (
        unit,
        watermark,
    )


def test_a_hybrid_whose_cache_refuses_the_unit_loads_again_without(launch, config, monkeypatch):
    from vllm.config import ModelConfig
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

    units = []

    def load(settings, **_):
        units.append(settings.cache_config.prefix_match_unit)
        group = SimpleNamespace(dcp_sharded=False)
        group.kv_cache_spec = group  # the releases look for that flag in different places
        resolve_kv_cache_block_sizes(SimpleNamespace(kv_cache_groups=[group]), settings)

    monkeypatch.setattr(ModelConfig, "is_hybrid", True)
    monkeypatch.setattr(launch.AsyncLLM, "from_vllm_config", load)
    launch.launch(config(), [], launch.StepCounter())
    assert units == [16, None]


def test_seats_that_the_user_chose_are_not_lowered(launch, config, hybrid_loads):
    with pytest.raises(ServiceError, match="lower max_num_seqs to at most 90"):
        launch.launch(config(max_num_seqs=200), [], launch.StepCounter())
    assert hybrid_loads == [200]


def test_only_a_listed_control_changes_the_engine(launch, config, tmp_path):
    def model_with(*controls, **engine):
        listing = replace(config(**engine), controls=[*controls])
        return launch.engine_settings(listing, [], tmp_path / "errors")[1].model_config

    names = ["V1Before", "V1After"] if vllm_is_cpu_build() else ["V2"]
    plain, tuned = model_with(), model_with("prompt_embedding_table")
    assert (plain.logits_processors, plain.enable_prompt_embeds) == (None, False)
    assert (tuned.logits_processors, tuned.enable_prompt_embeds) == (None, True)
    found = model_with("top_p_decay", "no_repeat_ngram_size").logits_processors
    assert all(f":{name}" in each for name, each in zip(names, found, strict=True))


def test_speculative_decoding_leaves_no_room_for_a_logits_processor(config):
    ngram = config(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    listing = replace(ngram, controls=["top_p_decay", "prompt_embedding_table"])
    assert processors_for(listing, is_v2=True) == []
    assert "`speculative_config`" in lacking(listing)["top_p_decay"]
    assert "prompt_embedding_table" not in lacking(listing)
    for engine, field in (
        ({"spec_method": "ngram"}, "top_p_decay"),
        ({"logprobs_mode": "raw_logits"}, "beam_width"),
    ):
        assert field in lacking(ModelConfig("m", engine, controls=["top_p_decay"]))
