"""Planning beside the event loop, and the order in which rows enter the engine."""

import asyncio
import functools
import sys
import threading

import pytest

from batchmill_workers.prompt import planner
from batchmill_workers.respond import planning_queue
from tests.support.models import HELLO, TIDES, ask

LONG = {"chat_template_kwargs": {"unused": "x" * 5000}}


@pytest.fixture
def held(monkeypatch):
    """The row with seed 0 is planned only once `held.go` is set."""
    plan_for = planner.plan_for

    def plan(*arguments):
        seed = arguments[3].seed
        plan.threads[seed] = threading.current_thread()
        assert seed != 0 or plan.go.wait(60)
        return plan_for(*arguments)

    plan.go, plan.threads = threading.Event(), {}
    monkeypatch.setattr(planner, "plan_for", plan)
    yield plan
    plan.go.set()


def entered(engine):
    return [sampling.seed for sampling in engine.samplings]


async def test_rows_enter_the_engine_in_the_order_that_they_came(parrot, held, monkeypatch):
    monkeypatch.setattr(planning_queue, "MAX_HOLD_UP_SECONDS", 600)
    engine = await parrot()
    kinds = [LONG, {}, LONG, {"min_tokens": 4090}, {}, {"n": 2}, None, {}, LONG]
    rows = {
        seed: asyncio.create_task(ask(engine.responder, seed=seed, **fields))
        for seed, fields in enumerate(kinds)
        if fields is not None
    }
    while not {0, 2, 8} <= held.threads.keys():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert entered(engine) == []
    rows[4].cancel()
    held.go.set()
    await asyncio.gather(*rows.values(), return_exceptions=True)
    assert entered(engine) == [0, 1, 2, 5, 6, 7, 8]


async def test_a_flood_of_small_rows_lets_the_event_loop_run(monkeypatch):
    monkeypatch.setattr(planning_queue, "_PASS_SECONDS", 1e-12)
    line, planned = planning_queue.PlanningQueue(), []
    rows = [line.run(functools.partial(planned.append, n), in_thread=False) for n in range(50)]
    flood = asyncio.gather(*rows)
    for _ in range(3):
        await asyncio.sleep(0)
    assert 0 < len(planned) < 5
    await flood
    assert planned == [*range(50)]


async def test_rows_that_come_together_are_all_planned_before_one_goes_on(monkeypatch):
    monkeypatch.setattr(planning_queue, "_PASS_SECONDS", 600)
    line, events = planning_queue.PlanningQueue(), []

    async def one(number):
        await line.run(lambda: events.append("planned"), in_thread=False)
        events.append(number)

    await asyncio.gather(*map(one, range(3)))
    assert events == ["planned"] * 3 + [0, 1, 2]


async def test_any_error_goes_to_its_own_row():
    line = planning_queue.PlanningQueue()
    works = (lambda: next(iter(())), lambda: 1 / 0, sys.exit, lambda: "planned")
    rows = [line.run(work, in_thread=False) for work in works]
    outcomes = await asyncio.gather(*rows, return_exceptions=True)
    assert [*map(type, outcomes)] == [RuntimeError, ZeroDivisionError, RuntimeError, str]


async def test_a_slow_row_is_passed(parrot, held, monkeypatch):
    monkeypatch.setattr(planning_queue, "MAX_HOLD_UP_SECONDS", 0.01)
    engine = await parrot()
    slow = asyncio.create_task(ask(engine.responder, seed=0, **LONG))
    await asyncio.gather(*(ask(engine.responder, seed=seed) for seed in (1, 2)))
    held.go.set()
    await slow
    assert entered(engine) == [1, 2, 0]


@pytest.mark.parametrize(
    ("fields", "inline"),
    [
        ({"stop": ["a"], "chat_template_kwargs": {"thinking": True}}, True),
        ({"messages": [{"role": "user", "content": " " * 4001}], "max_tokens": 1}, False),
        ({"messages": HELLO * 17}, False),
        ({"prompt": [1000] * 2000}, False),
        ({"tools": [TIDES]}, False),
    ],
)
async def test_only_small_rows_are_planned_on_the_event_loop(parrot, held, fields, inline):
    await (await parrot()).ask(seed=1, **fields)
    assert (held.threads[1] is threading.current_thread()) == inline
