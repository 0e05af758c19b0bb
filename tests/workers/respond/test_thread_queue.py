"""Planning beside the event loop, and the order in which rows enter the engine."""

import asyncio
import itertools
import sys
import threading
from types import SimpleNamespace

import pytest

from batchmill_workers.model import Tokenizer
from batchmill_workers.prompt import planner
from batchmill_workers.respond import responder, thread_queue
from batchmill_workers.respond.thread_queue import GROUP_ROWS, ThreadQueue, outcome_of
from tests.support.models import HELLO, TIDES, ask

LONG = {"chat_template_kwargs": {"unused": "x" * 5000}}


@pytest.fixture
def held(monkeypatch):
    """The row with seed 0 is planned only once `held.go` is set."""
    planning = planner.planning

    def plan(*arguments):
        seed = arguments[3].seed
        plan.threads[seed] = threading.current_thread()
        assert seed != 0 or plan.go.wait(60)
        return planning(*arguments)

    plan.go, plan.threads = threading.Event(), {}
    monkeypatch.setattr(planner, "planning", plan)
    yield plan
    plan.go.set()


def entered(engine):
    return [sampling.seed for sampling in engine.samplings]


async def test_rows_enter_the_engine_in_the_order_that_they_came(parrot, held, monkeypatch):
    monkeypatch.setattr(responder, "MAX_HOLD_UP_SECONDS", 600)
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


async def test_a_trip_takes_neighbours_of_one_company_up_to_a_limit():
    queue = ThreadQueue("test", lambda items, _: [len(items)] * len(items))
    companies = ["a", "a", "b", None, None, *["a"] * (GROUP_ROWS + 1)]
    sizes = await asyncio.gather(*(queue.run(0, company) for company in companies))
    assert sizes == [2, 2, 1, 1, 1, *[GROUP_ROWS] * GROUP_ROWS, 1]


async def test_any_error_goes_to_its_own_row():
    queue = ThreadQueue("test", lambda works, _: [*map(outcome_of, works)])
    works = (lambda: next(iter(())), lambda: 1 / 0, sys.exit, lambda: "planned")
    outcomes = await asyncio.gather(*(queue.run(w, "a") for w in works), return_exceptions=True)
    assert [*map(type, outcomes)] == [RuntimeError, ZeroDivisionError, RuntimeError, str]


@pytest.fixture
def slow_steps(monkeypatch):
    """There is one thread, and a trip has time for one step."""
    clock = itertools.count(step=thread_queue.TRIP_SECONDS * 0.6)
    monkeypatch.setattr(thread_queue, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    monkeypatch.setattr(thread_queue, "_THREADS", 1)


async def test_a_slow_group_lets_others_pass_and_its_cancelled_rows_are_dropped(slow_steps):
    queue, ran = ThreadQueue("test", responder._each_quickly), []
    rows = [
        asyncio.create_task(queue.run(lambda name=name: ran.append(name), company=name[0]))
        for name in ("a1", "a2", "a3", "a4", "b1")
    ]
    await rows[0]
    rows.pop(3).cancel()
    await asyncio.gather(*rows)
    assert ran == ["a1", "b1", "a2", "a3"]


async def test_rows_that_take_several_trips_get_their_own_prompts(parrot, slow_steps):
    engine = await parrot()
    rows = [saying(text) for text in ("one", "two", "three")]
    alone = [(await engine.ask(**row))["prompt_token_ids"] for row in rows]
    together = await asyncio.gather(*(engine.ask(**row) for row in rows))
    assert [result["prompt_token_ids"] for result in together] == alone


@pytest.fixture
def tokenized(monkeypatch):
    """How many texts each call had. A text with the word "panic" fails as Rust code does."""
    sizes = []

    def watched(encode):
        def call(self, given):
            if isinstance(given, list):
                sizes.append(len(given))
            if "panic" in str(given):
                raise SystemExit("panic")
            return encode(self, given)

        return call

    for name in ("encode", "encode_all"):
        monkeypatch.setattr(Tokenizer, name, watched(getattr(Tokenizer, name)))
    return sizes


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


async def test_rows_that_are_tokenized_together_get_the_prompts_that_they_have_alone(
    parrot, tokenized
):
    engine = await parrot()
    rows = [saying("one"), saying("<|im_end|>"), {"prompt": [5, 6]}, {"prompt": "two"}]
    alone = [(await engine.ask(**row))["prompt_token_ids"] for row in rows]
    tokenized.clear()
    together = await asyncio.gather(*(engine.ask(**row) for row in rows))
    assert [result["prompt_token_ids"] for result in together] == alone
    assert tokenized[0] == 3


async def test_a_text_that_the_tokenizer_fails_on_costs_only_its_row(parrot, tokenized):
    engine = await parrot()
    rows = (engine.ask(**saying(text)) for text in ("one", "panic", "two"))
    outcomes = await asyncio.gather(*rows, return_exceptions=True)
    assert [*map(type, outcomes)] == [dict, RuntimeError, dict]


async def test_a_slow_row_is_passed(parrot, held, monkeypatch):
    monkeypatch.setattr(responder, "MAX_HOLD_UP_SECONDS", 0.01)
    engine = await parrot()
    slow = asyncio.create_task(ask(engine.responder, seed=0, **LONG))
    await asyncio.gather(*(ask(engine.responder, seed=seed) for seed in (1, 2)))
    held.go.set()
    await slow
    assert entered(engine) == [1, 2, 0]


@pytest.mark.parametrize(
    ("fields", "is_held_up"),
    [
        ({"stop": ["a"], "chat_template_kwargs": {"thinking": True}}, True),
        ({"messages": [{"role": "user", "content": " " * 4001}], "max_tokens": 1}, False),
        ({"messages": HELLO * 17}, False),
        ({"prompt": [1000] * 2000}, False),
        ({"tools": [TIDES]}, False),
    ],
)
async def test_only_small_rows_share_a_thread(parrot, held, fields, is_held_up):
    engine = await parrot()
    rows = asyncio.gather(engine.ask(seed=0), engine.ask(seed=1, **fields))
    while (0 if is_held_up else 1) not in held.threads:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    held.go.set()
    await rows
    assert (held.threads[0] is held.threads[1]) == is_held_up
