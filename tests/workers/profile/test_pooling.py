import json

import pytest

from batchmill.config import ModelConfig
from batchmill.protocol import Refusal, ServiceError
from batchmill_workers.model import load_model

PROMPTS = {"prompts": {"query": "q: ", "passage": "p: "}, "default_prompt_name": "query"}


@pytest.fixture
def load(tmp_path):
    def loaded(pooling, modules="Transformer Pooling Normalize", **config):
        modules = [
            {"type": f"sentence_transformers.models.{n}", "path": n} for n in modules.split()
        ]
        files = {"config": {}, "modules": modules, "Pooling/config": pooling}
        (tmp_path / "Pooling").mkdir(exist_ok=True)
        for name, content in (files | {"config_sentence_transformers": PROMPTS}).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return load_model(ModelConfig(str(tmp_path), **config))

    return loaded


def test_the_files_give_the_pooling_and_the_prefixes(load, cli, tmp_path):
    pooling = load({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": False}).pooling
    assert [pooling.prefix_for(name) for name in (None, "document")] == ["q: ", "p: "]
    with pytest.raises(Refusal, match="only query, passage"):
        pooling.prefix_for("title")
    shown = cli("inspect", tmp_path).stdout
    assert (
        "last, normalized" in shown and "'q: '  (the default)" in shown and "warning" not in shown
    )


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode": "max"},
        {"pooling_mode_mean_sqrt_len_tokens": True},
        {"pooling_mode": ["cls", "mean"]},
    ],
)
def test_a_pooling_that_vllm_would_replace_does_not_load(load, pooling):
    with pytest.raises(ServiceError, match="vLLM lacks its pooling"):
        load(pooling)
    assert load(pooling, engine={"pooler_config": {"pooling_type": "MEAN"}}).pooling.normalizes


def test_a_prefix_that_must_stay_out_of_the_pooling_is_refused(load):
    with pytest.raises(Refusal, match="leaves its prefix out"):
        load({"pooling_mode": "mean", "include_prompt": False}).pooling.prefix_for(None)


@pytest.mark.parametrize(
    ("mode", "modules", "cause"),
    [
        ("mean", "Transformer Pooling LayerNorm", "leave out its module .*LayerNorm"),
        ("mean", "Transformer Pooling Normalize Dense", "in their order"),
        ("mean", "Transformer Dense Pooling", "in their order"),
        (["cls"], "Transformer Pooling", '`pooler_config` to {"pooling_type": "CLS"}'),
    ],
)
def test_a_model_whose_vectors_vllm_would_get_wrong_does_not_load(load, mode, modules, cause):
    with pytest.raises(ServiceError, match=cause):
        load({"pooling_mode": mode}, modules)


def test_a_language_model_whose_modules_only_score_labels_still_generates(load, tmp_path):
    with pytest.raises(ServiceError, match="LogitScore"):
        load({}, "Transformer LogitScore")
    (tmp_path / "config.json").write_text('{"architectures": ["Qwen3ForCausalLM"]}')
    assert load_model(ModelConfig(str(tmp_path))).pooling.modes == []
