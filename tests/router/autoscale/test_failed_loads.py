from itertools import groupby

from tests.router.autoscale.world import TICK, Model, World


def rests(world):
    """The seconds of each stretch with no replica."""
    return [TICK * len(list(ticks)) for size, ticks in groupby(world.history["m"]) if not size]


def test_a_model_that_keeps_failing_rests_for_longer_and_longer_and_runs_once_mended():
    model = Model(backlog=100_000, broken=True)
    world = World(m=model).run(4 * 3600)
    assert rests(world)[0] == 900 < rests(world)[1] < max(rests(world)) == 3600
    assert set(world.sizes("m")[1:]) == {0, 1}
    model.broken = False
    assert world.run(3600 + 3000).models["m"].backlog == 0


def test_failures_that_are_soon_over_cost_no_rest():
    model = Model(backlog=100, load=10, broken=True)
    world = World(m=model).run(280)
    assert model.failed > 20 and rests(world) == []


def test_a_resting_model_leaves_its_gpu_to_another_and_keeps_its_minimum():
    world = World(2, m=Model(backlog=100, broken=True), other=Model(backlog=1e6)).run(800)
    assert (world.history["m"][-1], world.history["other"][-1]) == (0, 2)
    assert World(m=Model(backlog=100, broken=True, min=1)).run(3600).sizes("m") == [1]


def test_a_batch_that_comes_after_a_cancel_is_tried_at_once():
    model = Model(backlog=100, broken=True)
    world = World(m=model).run(600)
    model.backlog = 0
    world.run(TICK)
    model.backlog = 100
    assert world.run(TICK).history["m"][-3:] == [0, 0, 1]
