"""The scaling decision, on its own and over simulated time."""

import random

import pytest

from batchmill.store.fleet.activity import ModelSpeed
from batchmill_router.autoscale.gpu_allocation import ALL, GpuRequest, ReplicaBounds, allocate
from batchmill_router.autoscale.rate_estimates import Estimates, ModelSnapshot, estimate
from tests.router.autoscale.world import Model, World

ENDLESS = 10**9


def test_an_idle_model_stays_at_zero_or_at_its_minimum():
    world = World(a=Model(), b=Model(min=2)).run(1000)
    assert (world.sizes("a"), world.sizes("b")) == ([0], [2])


def test_one_row_wakes_one_replica_which_goes_after_the_idle_time():
    world = World(m=Model(backlog=1)).run(102)
    assert world.models["m"].done == 1
    assert world.run(290).sizes("m") == [1]
    assert world.run(1000).sizes("m") == [1, 0]


@pytest.mark.parametrize("measured", [True, False])
def test_a_large_batch_goes_straight_to_full_size_and_then_only_shrinks(measured):
    world = World(m=Model(backlog=500_000, measured=measured)).run(3000)
    sizes = world.sizes("m")
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-2:], world.models["m"].backlog) == (16, [1, 0], 0)


def test_a_cancelled_batch_calls_off_its_replicas_at_once():
    world = World(m=Model(backlog=500_000)).run(20)
    world.models["m"].backlog = 0
    assert world.run(2).sizes("m") == [16, 0]


def test_the_pace_is_measured_and_sizes_the_next_wake_from_zero():
    model = Model(rate=5, load=400, backlog=3000, measured=False)
    world = World(m=model).run(2000)
    speed = world.estimates("m").speed
    assert (speed.rows_per_second, speed.load_seconds) == pytest.approx((5, 400), rel=0.02)
    model.backlog = 11_000
    assert world.run(2).sizes("m") == [1, 0, 5]


def test_a_model_that_proves_slow_grows():
    world = World(m=Model(rate=1, backlog=3000, measured=False)).run(300)
    assert world.sizes("m")[0] == 1
    assert world.sizes("m")[-1] > 4


def test_a_model_that_takes_long_over_what_it_holds_is_measured_truly():
    world = World(m=Model(rate=0.5, capacity=1200, max=1, backlog=3000, measured=False)).run(3000)
    assert world.estimates("m").speed.rows_per_second == pytest.approx(0.5, rel=0.02)


def test_a_slow_node_is_still_asked_for_if_the_other_gpus_are_all_minimums():
    world = World(8, real=1, a=Model(min=1), b=Model(backlog=ENDLESS)).run(3000)
    assert world.sizes("b") == [7]


def test_a_wait_for_gpus_does_not_make_large_batches_look_small():
    world = World(real=0, m=Model(backlog=1)).run(20_000)
    world.real = None
    world.run(1000).models["m"].backlog = 250_000
    assert world.run(2).sizes("m")[-1] == 16


def test_other_services_replicas_do_not_inflate_the_throughput():
    def snapshot(second):
        return ModelSnapshot(
            ENDLESS, 120 * second, target=1, ready=1, ready_elsewhere=2, capacity=300
        )

    estimates = Estimates(0, snapshot(0), ModelSpeed())
    for second in range(1, 30):
        estimates = estimate(estimates, snapshot(second), second)
    assert estimates.speed.rows_per_second == 40


@pytest.mark.parametrize("arrivals", [1, 19, 21, 41, 59, 190])
def test_a_steady_stream_settles_at_the_size_that_keeps_up(arrivals):
    world = World(m=Model(arrivals=arrivals)).run(4000)
    world.history.clear()
    assert world.run(2000).sizes("m") == [arrivals // 20 + 1]
    assert world.models["m"].backlog < 300


def test_one_batch_is_not_taken_for_a_stream():
    world = World(m=Model()).run(100)
    world.models["m"].backlog = 5000
    assert max(world.run(600).sizes("m")) == 2


def test_bursts_do_not_make_it_flap():
    world = World(m=Model(backlog=8000)).run(200)
    for _ in range(40):
        world.models["m"].backlog += 2000
        world.run(50)
    assert world.sizes("m") == [4]


def test_an_outage_spoils_no_measurement_and_the_size_is_the_same_after_it():
    world = World(m=Model(backlog=20_000)).run(120)
    world.reachable = False
    world.run(3000).reachable = True
    assert world.run(40).sizes("m") == [10]
    assert world.estimates("m").speed.rows_per_second == pytest.approx(20)


def test_a_model_that_cannot_load_holds_one_replica_until_it_can():
    world = World(m=Model(backlog=ENDLESS, broken=True)).run(350)  # too soon for a rest
    assert world.sizes("m") == [16, 1]
    world.models["m"].broken = False
    assert world.run(200).sizes("m") == [16, 1, 16]


def test_busy_models_share_the_gpus_evenly_and_take_over_what_is_freed():
    world = World(8, a=Model(backlog=ENDLESS), b=Model(gpus=2)).run(500)
    world.models["b"].backlog = 100_000
    assert world.run(1500).sizes("a") == [8, 4]
    assert world.sizes("b") == [0, 2]
    assert world.run(2000).sizes("a")[-1] == 8


def test_an_idle_model_gives_its_gpu_up_to_one_with_rows():
    world = World(1, a=Model(backlog=1, idle=3600), b=Model()).run(120)
    world.models["b"].backlog = 1
    assert world.run(110).models["b"].done == 1


def test_a_group_competes_only_for_its_own_gpus():
    models = {name: Model(backlog=ENDLESS, group=name[0]) for name in ("a1", "a2", "b1")}
    world = World({"a": 2, "b": 6, ALL: 8}, **models).run(2000)
    assert [world.sizes(name) for name in models] == [[1], [1], [6]]


def test_cpu_models_take_no_gpus():
    requests = [
        GpuRequest(name, ReplicaBounds(0, 9, gpus, 0), False, 3, 0)
        for name, gpus in [("a", 1), ("b", 0)]
    ]
    assert allocate(requests, {ALL: 1}) == {"a": 1, "b": 3}


def test_models_that_cannot_all_fit_take_even_turns_and_mostly_work():
    world = World(1, **{name: Model(backlog=ENDLESS) for name in "abc"}).run(9000)
    done = [model.done for model in world.models.values()]
    assert min(done) > 0.8 * max(done)
    assert sum(done) > 0.75 * 9000 * 20


def test_narrow_models_do_not_starve_a_wide_one():
    narrow = {name: Model(backlog=ENDLESS, load=70 + 30 * n) for n, name in enumerate("abcde")}
    world = World(4, **narrow, wide=Model(backlog=ENDLESS, gpus=4)).run(3000)
    assert all(model.done for model in world.models.values())


def test_a_turn_outlasts_a_first_load_that_is_much_slower_than_assumed():
    models = {name: Model(backlog=ENDLESS, load=1500, measured=False) for name in "ab"}
    assert all(model.done for model in World(1, **models).run(9000).models.values())


@pytest.mark.parametrize(
    ("fault", "seconds"), [({"broken": True}, 1000), ({"load": ENDLESS}, 4000)]
)
def test_a_model_that_cannot_load_does_not_keep_the_gpu(fault, seconds):
    world = World(1, a=Model(backlog=1, measured=False, **fault), b=Model(backlog=1)).run(seconds)
    assert world.models["b"].done == 1


@pytest.mark.parametrize("told", [None, 16])
@pytest.mark.parametrize("real", [1, 4])
@pytest.mark.slow
def test_models_progress_when_fewer_gpus_come_than_were_promised(told, real):
    world = World(told, real, a=Model(backlog=ENDLESS), b=Model()).run(200)
    world.models["b"].backlog = ENDLESS
    for _ in range(2):
        before = [model.done for model in world.models.values()]
        world.run(3000)
        assert all(m.done > done for m, done in zip(world.models.values(), before, strict=True))
    world.real = None
    assert len(world.run(1000).models["b"].replicas) >= 8


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_models_finishes_within_its_gpus_and_ends_at_zero(seed):
    pick = random.Random(seed).choice
    gpus = pick([2, 3, 4, 8])
    models = {
        name: Model(
            rate=pick([10, 100]), load=pick([10, 200]), gpus=pick([1, 2]), measured=pick([0, 1])
        )
        for name in "abcd"
    }
    world = World(gpus, **models)
    for _ in range(8):
        pick(list(models.values())).backlog += pick([1, 500, 5000])
        world.run(pick([2, 200]))
    while any(model.backlog for model in models.values()):
        assert world.run(100).now < 10_000
    assert not any(model.replicas for model in world.run(302).models.values())
