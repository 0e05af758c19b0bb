import pytest

from batchmill import InvalidInput
from batchmill.config import Endpoint
from batchmill.config.service import load_config, service_config
from tests.support.queue import ROOT

SERVED = "source: x, endpoint: {urls: ['http://a'], key_variable: A_KEY, model: theirs}"


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.yaml")), ids=lambda p: p.name)
def test_the_example_configs_load(path):
    assert load_config(path).models


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: {a: {source: x, engin: {}}}", "unknown field `engin`"),
        ("models: {a: {source: x}}\nreddis: y", "unknown field `reddis`"),
        ("models: {a: {}}", "missing required field `source`"),
        ("models: {a: {source: x, replicas: {min: 3, max: 2}}}", "`min` is above `max`"),
        ("models: {a: {source: x, defaults: {max_token: 1}}}", "models.a.defaults.*max_tokens"),
        ("models: {a: {source: x}, b: {source: y, aliases: [a]}}", "'a' is used twice"),
        ("models:\n  a: {source: x}\n  a: {source: y}", "`a` is repeated.*line 3"),
        ("models:\n\ta: 1", "not valid YAML.*line 2"),
        ("models: {a: {source: x}}\nhttp: {keys: [hush]}", "unknown field `keys`"),
        ("models: {a: {source: x}}\nhttp: {port: 0}", "http.port"),
        ("models: {a: {source: x, engine: {nnodes: 2}}}", "`nnodes`.*`endpoint`"),
        ("models: {a: {source: x, endpoint: {urls: ['a:8000']}}}", "must be as in"),
        ("models: {a: {source: x, endpoint: {urls: ['http://a', 'http://a/v1']}}}", "twice"),
        (f"models: {{a: {{{SERVED}, engine: {{dtype: half}}}}}}", "`dtype` is for the command"),
        (f"models: {{a: {{{SERVED}, replicas: {{max: 2}}}}}}", "one replica for each URL"),
        ("", "Expected `object`"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InvalidInput, match=rf"c\.yaml.*{cause}"):
        load_config(tmp_path / "c.yaml")


def test_a_model_narrows_a_config_and_engine_arguments_override_it():
    config = service_config("large", ROOT / "config/several-models.yaml", {"max_model_len": 9})
    assert {name: model.engine for name, model in config.models.items()} == {
        "large": {"tensor_parallel_size": 2, "max_model_len": 9}
    }


def test_a_url_that_is_given_does_not_get_the_key_of_the_configs(tmp_path, monkeypatch):
    (path := tmp_path / "c.yaml").write_text(f"models: {{a: {{{SERVED}}}}}")
    for variable in (None, "BATCHMILL_ENDPOINT_KEY"):
        monkeypatch.setenv("BATCHMILL_ENDPOINT_KEY", variable or "")
        (model,) = service_config(None, path, endpoint=["http://b"]).models.values()
        assert model.endpoint == Endpoint(["http://b"], variable, "theirs")


@pytest.mark.parametrize("url", ["http://me:hush@a", "http://a/?key=hush", "hush"])
def test_a_url_that_may_hold_a_key_is_refused_unquoted(url):
    with pytest.raises(InvalidInput, match="an endpoint's URL") as refused:
        service_config("org/model", None, endpoint=[url])
    assert "hush" not in str(refused.value)
