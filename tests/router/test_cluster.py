"""The cluster builder's arguments. No Ray is started."""

import re
import subprocess
import sys

import pytest

from batchmill.config import REDIS_VARIABLE
from batchmill.protocol.errors import BatchmillError

URL = "redis://:hunter2@127.0.0.1:1/0"


def models(**entries):
    return {"models": {name: {"source": "s", "replicas": its} for name, its in entries.items()}}


@pytest.fixture
def deployments(monkeypatch):
    from ray.serve._private.build_app import build_app

    from batchmill_router.cluster import application

    monkeypatch.setenv(REDIS_VARIABLE, URL)
    return lambda **args: {d.name: d for d in build_app(application(args), name="a").deployments}


@pytest.mark.slow
def test_each_deployment_asks_for_its_nodes_and_holds_no_secret(deployments):
    config = models(gpu={"min": 0, "gpus": 2, "group": "spot"}, cpu={"gpus": 0}) | {"http": {}}
    built = deployments(config=config, gpus={"spot": 4}, control_resource="control")
    control = {"num_cpus": 0, "resources": {"control": 0.001}}
    assert {name: its.ray_actor_options for name, its in built.items()} == {
        "model-0-gpu": {
            "num_cpus": 0,
            "num_gpus": 2,
            "resources": {"batchmill-group-spot": 0.001},
            "runtime_env": {"env_vars": {"RAY_NUM_THREADS_ENV_VARS": ""}},
        },
        "model-1-cpu": {"num_cpus": 1},
        "router": control,
        "api": control | {"runtime_env": {"env_vars": {"PYTHONMALLOC": "malloc"}}},
    }
    for its in built.values():
        assert "hunter2" not in repr([its.init_args, its.init_kwargs, its._deployment_config])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"config": models(a={}), "gpu": {}}, "unknown field `gpu`"),
        ({"config": models(a={"idle": 1})}, "unknown field `idle`"),
        ({"config": models(a={}) | {"redis": URL}}, f"set {REDIS_VARIABLE} on every node instead"),
        ({"config": models(a={"group": "x"}), "gpus": {"y": 1}}, "is 'x', and the groups are 'y'"),
        (
            {"config": models(a={"min": 2}, b={"min": 0}), "gpus": {"y": 2}},
            "need 3 GPUs (a: 2 x 1, b: 1 x 1), and the cluster has 2",
        ),
        (
            {"config": models(a={"min": 0, "gpus": 4, "group": "y"}), "gpus": {"x": 8, "y": 2}},
            "need 4 GPUs (a: 1 x 4), and the group y has 2",
        ),
    ],
)
def test_wrong_arguments_are_named(deployments, args, message):
    with pytest.raises(BatchmillError, match=re.escape(message)) as raised:
        deployments(**args)
    assert "hunter2" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"max_model_length": 9}, "did you mean `max_model_len`"),
        ({"gpu_memory_utilization": "0.9"}, "should be a valid number, got '0.9'"),
        ({"mamba_config": {"bakend": "x"}}, "is wrong at `bakend`"),
    ],
)
def test_engine_arguments_are_checked_before_any_gpu_is_asked_for(deployments, engine, message):
    with pytest.raises(BatchmillError, match=f"`models.a.engine`: .*{message}"):
        deployments(config={"models": {"a": {"source": "s", "engine": engine}}})


@pytest.mark.slow
def test_the_head_leaves_to_a_replica_what_only_its_gpu_can_decide(deployments):
    engine = {"mamba_config": {"enable_stochastic_rounding": True}}
    assert deployments(config={"models": {"a": {"source": "s", "engine": engine}}})


@pytest.mark.slow
def test_a_corrected_model_gets_a_new_autoscaler(deployments):
    def policy(source):
        built = deployments(config={"models": {"a": {"source": source}}})
        return built["model-0-a"]._deployment_config.autoscaling_config.policy.policy_kwargs

    assert policy("s") == policy("s") != policy("t")


@pytest.mark.slow
def test_the_builder_imports_vllm_only_for_engine_arguments(monkeypatch):
    monkeypatch.setenv(REDIS_VARIABLE, URL)
    program = f"""
import sys
from batchmill_router.cluster import application
application({{"config": {models(a={})}}})
assert not {{"vllm", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
