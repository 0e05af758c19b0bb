import asyncio
import threading

from batchmill_workers.limits import NotQuick, in_a_hurry
from batchmill_workers.prompt import planner
from tests.support.models import TIDES


async def test_a_model_that_names_a_folder_loads_nothing(parrot, built):
    engine = await parrot()
    usual, named = await engine.ask(), await engine.ask(model=str(built("channels")))
    for key in ("prompt_token_ids", "system_fingerprint"):
        assert named[key] == usual[key]
    assert engine.samplings[1].adapter is None


async def test_slow_rows_hold_up_no_other_row_and_count_as_progress(parrot, monkeypatch):
    engine, waiting, free = await parrot(), threading.Event(), threading.Event()
    engine.steps, planning = 0, planner.planning

    def slow_with_a_seed(model, tokenizer, info, request, adapter):
        if request.seed and in_a_hurry():
            raise NotQuick
        if request.seed:
            waiting.set()
            free.wait()
        return planning(model, tokenizer, info, request, adapter)

    monkeypatch.setattr(planner, "planning", slow_with_a_seed)
    slow = asyncio.gather(*(engine.ask(seed=1, tools=[TIDES]) for _ in range(8)))
    try:
        await asyncio.to_thread(waiting.wait)
        for fields in ({}, {"tools": [TIDES]}):
            assert (await engine.ask(**fields))["content"] == "Hi"
    finally:
        free.set()
    assert [result["content"] for result in await slow] == ["Hi"] * 8
    assert engine.responder.steps >= 8
