import pytest

from batchmill_router.autoscale.reasons import reason_for
from tests.router.autoscale.world import Model, World


@pytest.mark.parametrize(
    ("model", "cluster", "seconds", "reason"),
    [
        ({}, {}, 10, "it has no rows"),
        ({"backlog": 100}, {"real": 0}, 10, "waits for a machine"),
        ({"backlog": 100}, {}, 10, "a replica is loading"),
        ({"backlog": 2000}, {}, 110, "too small to pay"),
        ({"backlog": 10**6, "max": 2}, {}, 200, "`replicas.max` allows 2"),
        ({"backlog": 10**6}, {"gpus": 2}, 200, "no more GPUs"),
        ({"backlog": 100}, {}, 130, "shrinks when it has been idle"),
        ({"backlog": 100, "broken": True}, {}, 130, "fail to load"),
        ({"backlog": 100, "broken": True}, {}, 700, "rests after"),
    ],
)
def test_each_state_of_a_model_has_its_reason(model, cluster, seconds, reason):
    world = World(m=Model(**model), **cluster).run(seconds)
    history, target = world.state.models["m"], len(world.models["m"].replicas)
    assert reason in reason_for(world.limits.models["m"], history, target, world.now)
