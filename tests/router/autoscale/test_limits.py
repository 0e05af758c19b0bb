import pytest

from batchmill import ServiceError
from batchmill.config.model import Endpoint, ModelConfig, Replicas
from batchmill.protocol.errors import BatchmillError
from batchmill_router.autoscale.gpu_allocation import ALL, ReplicaBounds
from batchmill_router.autoscale.limits import limits_on_cluster, limits_on_machine
from batchmill_router.local.launcher import asks_to_scale


def place(models, gpus):
    """Each model's replicas and the GPUs of each, in a service of a fixed size."""
    bounds = limits_on_machine(models, gpus, scales=False).models
    return {name: (its.max, its.gpus) for name, its in bounds.items()}


def test_a_replica_takes_the_product_of_its_parallel_sizes_and_spare_gpus_are_used():
    wide = ModelConfig("x", engine={"tensor_parallel_size": 2, "pipeline_parallel_size": 2})
    capped = ModelConfig("x", replicas=Replicas(max=3))
    assert place({"wide": wide}, 9) == {"wide": (2, 4)}
    assert place({"w": wide, "c": capped}, 8) == {"w": (1, 4), "c": (3, 1)}
    assert place({"z": capped, "a": capped}, 3) == {"z": (2, 1), "a": (1, 1)}
    long = ModelConfig("x", engine={"prefill_context_parallel_size": 2, "data_parallel_size": 2})
    assert place({"long": long}, 9) == {"long": (2, 4)}
    assert place({"wide": wide}, None) == {"wide": (1, 0)}
    with pytest.raises(ServiceError, match=r"need 4 GPUs.*has 2"):
        place({"wide": wide}, 2)
    with pytest.raises(ServiceError, match="`cpu` extra"):
        place({"wide": wide}, 0)


def test_an_endpoint_has_a_replica_for_each_server_on_any_machine():
    served = ModelConfig("x", endpoint=Endpoint(["http://a", "http://b"]))
    assert place({"s": served}, None) == place({"s": served}, 0) == {"s": (2, 0)}
    assert place({"s": served, "own": ModelConfig("x")}, 3) == {"s": (2, 0), "own": (3, 1)}


def model(parallel=1, **replicas):
    return ModelConfig("s", {"tensor_parallel_size": parallel}, replicas=Replicas(**replicas))


def test_the_most_replicas_default_to_what_the_group_or_the_cluster_holds():
    given = {
        "a": model(2, min=0, group="big"),
        "b": model(min=0, idle_seconds=0),
        "c": model(gpus=0),
    }
    limits = limits_on_cluster(given, {"big": 8, "small": 2}, present=0)
    assert limits.gpus == {"big": 8, "small": 2, ALL: 10}
    assert list(limits.models.values()) == [
        ReplicaBounds(0, 4, 2, 300, "big"),
        ReplicaBounds(0, 10, 1, 0),
        ReplicaBounds(1, 1, 0, 300),
    ]
    unknown = limits_on_cluster(given, {}, present=6)
    assert ([bounds.max for bounds in unknown.models.values()], unknown.gpus) == ([3, 6, 1], {})


def test_a_machine_scales_only_if_the_config_asks_and_then_may_have_more_models_than_gpus():
    fixed = {"a": model(max=1), "b": model()}
    assert not asks_to_scale(fixed)
    bounds = limits_on_machine(fixed, 4, scales=False).models.values()
    assert [(its.min, its.max) for its in bounds] == [(1, 1), (3, 3)]

    scale_to_zero = {"a": model(min=0), "b": model(min=0)}
    assert asks_to_scale(scale_to_zero) and asks_to_scale({"a": model(idle_seconds=5)})
    assert limits_on_machine(scale_to_zero, 1, scales=True).gpus == {ALL: 1}


def test_fewer_gpus_than_the_parallel_sizes_need_are_refused():
    with pytest.raises(BatchmillError, match="is 1, and its parallel sizes need 2"):
        limits_on_cluster({"a": model(2, gpus=1)}, {}, 0)
    with pytest.raises(BatchmillError, match="needs the `cpu` extra"):
        limits_on_machine({"a": model(gpus=0)}, 1, scales=False)
