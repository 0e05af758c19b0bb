import asyncio
import contextvars
import ntpath
import posixpath
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from pydantic import BaseModel, Field

from batchmill import InvalidInput
from batchmill.programs import ProgramRow, threads
from tests.batchmill.programs.scripted import ScriptedBatch
from tests.support.queue import ROOT


@dataclass
class Page:
    body: bytes
    at: datetime


class Hit(BaseModel):
    score: float = Field(alias="Score")


class Miss(BaseModel):
    why: str


class Span(NamedTuple):
    start: int
    end: int


def step(batch, function, *args, **kwargs):
    return batch.returned(lambda llm: llm.step(function, *args, **kwargs))


def giving(value, kind=None, ran=None):
    def give():
        (ran if ran is not None else []).append(1)
        return value

    give.__annotations__ = {} if kind is None else {"return": kind}
    return give


KEPT = {
    "plain": ({"b": [1, 2.5, None], "a": 2**70}, None),
    "nothing": (None, None),
    "tuple": ((1, b"\xff"), tuple[int, bytes]),
    "dataclass": (Page(b"\0", datetime(2020, 1, 2, tzinfo=UTC)), Page),
    "models": ([Hit(Score=1)], list[Hit]),
    "union": (Miss(why="none"), Hit | Miss),
    "text": ({1: Span(1, 2)}, "dict[int, Span]"),
    "set": ({Decimal("1.10")}, set[Decimal]),
    "path": (Path("a/b"), Path),
    "unresolved": ([1], "OnlyForCheckers"),
}


@pytest.mark.parametrize("name", KEPT)
async def test_a_value_comes_back_the_same_with_or_without_a_cache(name):
    (value, kind), ran, cached = KEPT[name], [], ScriptedBatch(cache="c")
    found = [await step(b, giving(value, kind, ran)) for b in (ScriptedBatch(), cached, cached)]
    assert (list(map(repr, found)), len(ran)) == ([repr(value)] * 3, 2)


async def test_a_numpy_number_is_a_plain_one_from_the_first_run():
    found = await step(ScriptedBatch(), giving([np.float32(0.5), np.int64(3)]))
    assert repr(found) == "[0.5, 3]"


CHANGED = {
    "tuple": ((1, 2), None),
    "bytes": (b"a", Any),
    "keys": ({1: 2}, dict),
    "nan": (float("nan"), None),
    "model": (Hit(Score=1), None),
    "array": (np.zeros(2), np.ndarray),
    "object": (object(), None),
    "surrogate": ("\ud800", str),
    "wrong": (None, str),
}


@pytest.mark.parametrize("name", CHANGED)
async def test_a_value_that_would_come_back_changed_is_refused_and_not_recorded(name):
    batch = ScriptedBatch(cache="c")
    with pytest.raises(InvalidInput, match=r"cannot be recorded.*return annotation"):
        await step(batch, giving(*CHANGED[name]))
    assert batch.recorded == {}


async def test_a_recorded_value_that_no_longer_fits_says_what_to_do():
    batch = ScriptedBatch(cache="c")
    await step(batch, giving(["text"]))
    with pytest.raises(InvalidInput, match="Rename the function"):
        await step(batch, giving(1, int))


def add(a, b=0, function=None):
    return a + b


async def test_a_step_is_kept_under_its_name_and_arguments_however_they_are_given():
    batch = ScriptedBatch(cache="c")
    ways = [(add, (1, 2), {}), (add, (), {"b": 2, "a": 1}), (partial(add, 1, b=5), (), {"b": 2})]
    assert [await step(batch, f, *args, **kwargs) for f, args, kwargs in ways] == [3, 3, 3]
    await batch.returned(lambda llm: llm.step(add, 1, function="f"))
    await step(batch, Path("nowhere").exists)
    await step(batch, max, 1, 2)
    assert [key[1] for key in batch.recorded] == ["add", "add", "Path.exists", "max"]
    assert await step(batch, Path().exists) and await step(batch, max, 1, 3) == 3


async def test_a_steps_arguments_do_not_leave_the_process():
    batch = ScriptedBatch(cache="c")
    await step(batch, partial(add, function="secret"), "private", " text")
    ((_, _, sent, _),) = batch.recorded
    assert re.fullmatch(rb'{"\$digest":"[0-9a-f]{32}"}', sent)


async def test_functions_of_one_name_in_two_modules_are_two_steps():
    batch = ScriptedBatch(cache="c")
    assert await step(batch, posixpath.basename, "a\\b") == "a\\b"
    assert await step(batch, ntpath.basename, "a\\b") == "b"


async def test_the_file_of_a_program_can_be_renamed():
    batch = ScriptedBatch(cache="c")
    for name in ("__main__", "solve"):
        module = {"__name__": name}
        exec("def one(): return 1\nasync def solve(row, llm): await llm.step(one)", module)
        await batch.outcomes(module["solve"])
    assert len(batch.recorded) == 1


async def test_a_step_runs_again_for_another_reply_or_text_in_its_closure():
    ran = 0

    async def program(row, llm):
        reply = await llm.chat("hi")
        text = reply.content.upper()

        def of_reply():
            nonlocal ran
            ran += 1
            return reply.content

        def of_text():
            return text

        return {"found": [await llm.step(of_reply), await llm.step(of_text)]}

    batch = ScriptedBatch("a", "b", "a", cache="c")
    found = [(await batch.outcomes(program))[0].lines[0]["found"] for _ in range(3)]
    assert (found, ran) == ([["a", "A"], ["b", "B"], ["a", "A"]], 2)


async def test_under_an_id_only_a_function_that_may_hold_the_row_runs_again_for_new_values():
    async def program(row, llm):
        def read(row=row):
            return row["text"]

        found = [await llm.step(read), await llm.step(row.get, "text"), await llm.step(add, 1)]
        return {"found": found}

    batch = ScriptedBatch(cache="c")
    for text in ("old", "new", "new"):
        (outcome,) = await batch.outcomes(program, [ProgramRow({"text": text}, 1, id="7")])
        assert outcome.lines == [{"found": [text, text, 1]}]
    assert [key[1] for key in batch.recorded].count("add") == 1 and len(batch.recorded) == 5


async def test_what_cannot_be_a_step_is_refused_with_advice():
    batch, circle = ScriptedBatch(), []
    circle.append(circle)
    reply = await batch.returned(lambda llm: llm.chat("hi"))
    for given, reason in [
        ([lambda: 1], "define it with `def`"),
        ([partial(lambda x: x, 1)], "define it with `def`"),
        ([3], "takes a function and then its arguments"),
        ([add, [threading.Lock()]], "the type lock has no JSON"),
        ([add, reply], "the reply's `content`"),
        ([add, circle], "holds itself"),
        ([add], "`add` cannot be called so: missing"),
    ]:
        with pytest.raises((InvalidInput, TypeError), match=reason):
            await step(batch, *given)


async def test_only_so_many_blocking_steps_run_at_once_and_each_has_its_rows_context(monkeypatch):
    monkeypatch.setattr(threads, "MAX_THREADS", 4)
    together, used, own = threading.Barrier(4), set(), contextvars.ContextVar("own")

    def blocks():
        used.add(threading.current_thread())
        together.wait(60)
        return own.get()

    async def program(row, llm):
        own.set(row["n"])
        return {"n": await llm.step(blocks)}

    found = await ScriptedBatch().outcomes(program, rows := [{"n": n} for n in range(20)])
    assert ([outcome.lines[0] for outcome in found], len(used)) == (rows, 4)
    for thread in used:
        await asyncio.to_thread(thread.join)


STUCK = """
import asyncio, os, signal, threading
from tests.batchmill.programs.scripted import ScriptedBatch

def stuck():
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

asyncio.run(ScriptedBatch().returned(lambda llm: llm.step(stuck)))
"""


def test_an_interrupt_ends_the_process_though_a_step_never_returns():
    command = [sys.executable, "-c", STUCK]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stderr.endswith("KeyboardInterrupt\n")
