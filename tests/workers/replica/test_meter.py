import pytest

from batchmill_workers.engines import StepCosts, step_costs
from batchmill_workers.replica import meter


class Clock:
    now = 0.0

    monotonic = process_time = classmethod(lambda cls: cls.now)


@pytest.fixture
def clock(monkeypatch):
    for module in (meter, step_costs):
        monkeypatch.setattr(module, "time", Clock)
    return Clock


def test_each_moment_is_shared_among_the_rows_under_way_and_idle_time_is_free(clock):
    its = meter.Meter(None, gpus=2, gpu_hour=360)
    clock.now += 100
    long = its.begin("a")
    clock.now += 4
    short = [its.begin("b") for _ in range(3)]
    clock.now += 8
    for each in (*short, long):
        its.end(*each)
    spent = [its.take(batch, with_speed=True) for batch in "aba"]
    assert [each.gpu_seconds for each in spent] == pytest.approx([12, 12, 0])
    assert spent[0].cost == pytest.approx(1.2)


def run(costs, clock, lengths):
    """On a GPU that reads its weights in 6 ms, with a pause of the process now and then."""
    for _ in lengths:
        costs.begin()
    for step in range(max(lengths)):
        running, prompts = sum(n > step for n in lengths), 0 if step else 400 * len(lengths)
        clock.now += max(6e-3, 27e-6 * (prompts + running)) + 55e-9 * running * (401 + step)
        clock.now += 0.05 * (step % 100 == 99)
        costs.step(prompts, prompts, running, running)
        for _ in range(lengths.count(step + 1)):
            costs.end(401 + step)


def test_a_few_rows_show_what_a_full_engine_would_take(clock):
    mark = (costs := StepCosts()).mark()
    run(costs, clock, [20 * n for n in range(1, 41)])
    speed = costs.speed_since(mark)
    assert (speed.token, speed.context, speed.step) == pytest.approx((27e-6, 55e-9, 6e-3), rel=0.03)
    assert speed.full == pytest.approx(0.5, abs=0.01)


def test_after_an_abort_all_of_the_time_is_put_down_to_tokens(clock):
    mark = (costs := StepCosts()).mark()
    for _ in range(2):
        costs.begin()
    costs.end(None)
    run(costs, clock, [200] * 10)
    speed = costs.speed_since(mark)
    assert (speed.context, speed.full) == (0, 1) and speed.token > 27e-6
