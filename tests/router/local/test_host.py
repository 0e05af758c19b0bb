from types import SimpleNamespace

import pytest

from batchmill.config import ModelConfig, ServiceConfig
from batchmill.protocol import ServiceError
from batchmill.store import ReplicaInfo
from batchmill_router.local import host


def watch(monkeypatch, *reports):
    """Each is a replica's id and state, and is all that the fleet shows for one round."""
    left = list(reports)

    async def own_replicas(_):
        id, state = left.pop(0).split()
        return [ReplicaInfo(id, "s", "m", state, failure=f"{id} hung" * (state == "failed"))]

    monkeypatch.setattr(host, "own_replicas", own_replicas)
    spec = host.HostConfig(ServiceConfig({"m": ModelConfig("m")}), "", "", "", None, None, False)
    host.watch(spec, SimpleNamespace(wait=lambda _: not left))
    return left


def test_three_failed_reloads_end_the_service_however_far_apart(monkeypatch):
    with pytest.raises(ServiceError, match="c hung"):
        watch(monkeypatch, "a failed", "b loading", "b failed", "c loading", "c failed")


@pytest.mark.parametrize("between", ["c ready", "b loading"])
def test_a_failure_does_not_count_once_the_model_is_ready_or_its_load_goes_on(monkeypatch, between):
    assert watch(monkeypatch, "a failed", "b failed", between, "d failed") == []
