from pathlib import Path

import pytest

from batchmill.config.model import ModelConfig, Replicas
from batchmill_router.doctor.disk_uses import SHARED_MEMORY_BYTES, disk_uses

AWAKE, ASLEEP = ModelConfig("a"), ModelConfig("z", replicas=Replicas(min=0))


def needs(models, missing):
    return {use.purpose: use.needs for use in disk_uses(models, missing, Path(), on_cpu=False)}


@pytest.mark.parametrize(
    ("models", "missing", "expected"),
    [
        ({"a": AWAKE}, {"a": 0}, None),
        ({"a": AWAKE, "twin": AWAKE}, {"a": 7, "twin": 7}, 7),
        ({"a": AWAKE, "z": ASLEEP}, {"a": 7, "z": 9}, 7),
        ({"z": ASLEEP}, {"z": 9}, 9),
    ],
)
def test_the_cache_must_hold_the_downloads_that_the_service_cannot_do_without(
    models, missing, expected
):
    assert needs(models, missing).get("models") == expected


def test_only_a_replica_of_several_processes_needs_shared_memory():
    assert "shared memory" not in needs({"a": AWAKE}, {})
    parallel = ModelConfig("a", {"tensor_parallel_size": 2})
    assert needs({"a": parallel}, {})["shared memory"] == SHARED_MEMORY_BYTES
