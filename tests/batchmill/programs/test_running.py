import asyncio
import functools
import sys
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from batchmill import InvalidInput, RowError, Usage
from batchmill.programs import ProgramRow, check_program, run_program, time_slices
from batchmill.programs.failures import TRACEBACK_CHARACTERS
from batchmill.programs.running import PAGE_ROWS
from tests.batchmill.programs.scripted import ScriptedBatch, pages, says

TOO_LONG = RowError("context_length_exceeded", "line 1: too long", status_code=400)
CANCELLED = RowError("batch_cancelled", "cancelled")


async def echo(row, llm, extra=None):
    return row["value"]


class Solver:
    async def __call__(self, row, llm):
        return None


def test_any_async_callable_of_a_row_and_an_llm_is_a_program():
    decorated = functools.wraps(echo)(lambda *args: echo(*args))
    programs = [echo, Solver(), functools.partial(Solver()), functools.partial(echo, extra=1)]
    assert [check_program(each) for each in [*programs, decorated]] == [None] * 5


def test_what_is_no_program_is_refused_with_the_reason():
    async def lonely(row): ...

    async def yields(row, llm):
        yield row

    called = echo({}, None)
    for program, reason in [
        (lambda row, llm: None, "is not async"),
        (lonely, "`lonely` cannot be called so"),
        (yields, "return a list of dicts"),
        (called, "without calling it"),
        (Solver, "is not async"),
        (7, "not a int"),
    ]:
        with pytest.raises(InvalidInput, match=reason):
            check_program(program)
    called.close()


async def test_a_dict_is_one_line_a_list_is_several_and_none_drops_the_row():
    values = [{"a": {1}}, [{"a": 1}, {"b": 2}], None, [], {}]
    found = await ScriptedBatch().outcomes(echo, [{"value": each} for each in values], page=2)
    assert [o.lines for o in found] == [[{"a": {1}}], [{"a": 1}, {"b": 2}], [], [], [{}]]
    assert [(o.index, o.error) for o in found] == [(index, None) for index in range(5)]


@pytest.mark.parametrize(
    ("value", "said"),
    [("text", "of the type str"), ([{}, 1], "a list with a value"), ({1: 2}, "the key 1")],
)
async def test_a_wrong_return_value_is_that_rows_error(value, said):
    wrong, right = await ScriptedBatch().outcomes(echo, [{"value": value}, {"value": {}}])
    assert (wrong.error.code, wrong.lines, right.error) == ("program_failed", [], None)
    assert wrong.error.message.startswith("line 1: the program returned")
    assert said in wrong.error.message


async def test_an_outcome_sums_the_rows_calls_even_if_it_fails():
    async def program(row, llm):
        for _ in range(3):
            await llm.chat("hi")

    (found,) = await ScriptedBatch(says("a", "truncated"), "b", TOO_LONG).outcomes(program)
    assert (found.calls, found.usage, found.flags) == (3, Usage(6, 0, 4), ("truncated",))
    assert (found.error.code, found.error.status_code) == ("context_length_exceeded", 400)
    assert found.error.message.startswith("line 1: too long\nTraceback")


async def test_a_failed_call_keeps_its_code_through_a_task_group():
    async def program(row, llm):
        async with asyncio.TaskGroup() as group:
            group.create_task(llm.chat("hi"))

    (found,) = await ScriptedBatch(TOO_LONG).outcomes(program)
    assert found.error.code == "context_length_exceeded"


async def test_a_bad_row_does_not_run_but_is_counted():
    batch = ScriptedBatch()
    (found,) = await batch.outcomes(echo, [ProgramRow({}, 1, error=TOO_LONG)])
    assert (found.error, batch.ends) == (TOO_LONG, [True])


async def test_a_traceback_has_the_users_frames_and_none_of_ours():
    def divide(by):
        return 1 / by

    async def program(row, llm):
        await llm.step(divide, 0)

    (found,) = await ScriptedBatch().outcomes(program, [ProgramRow({}, 7, "a.csv")])
    first, *rest = found.error.message.splitlines()
    assert first == "a.csv, line 7: ZeroDivisionError: division by zero"
    frames = [line for line in rest if "File" in line and "scripted.py" not in line]
    assert [frame.rpartition(" ")[2] for frame in frames] == ["program", "divide"]
    assert found.error.status_code == 500


async def test_an_error_is_bounded_and_can_be_stored():
    async def program(row, llm):
        error = None
        for _ in range(50):
            error, cause = ValueError("\ud800" + "x" * 100_000), error
            error.__cause__ = cause
        raise error

    (found,) = await ScriptedBatch().outcomes(program)
    assert len(found.error.message.encode()) < TRACEBACK_CHARACTERS + 1200
    assert "in program" in found.error.message


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, GeneratorExit])
async def test_an_exit_or_a_stray_cancellation_costs_one_row(error):
    async def program(row, llm):
        await llm.chat("hi")
        if row["bad"]:
            raise error

    bad, good = await ScriptedBatch().outcomes(program, [{"bad": True}, {"bad": False}])
    assert bad.error.message.startswith(f"line 1: {error.__name__}")
    assert good.error is None


async def test_an_exit_in_a_gathered_step_costs_one_row():
    async def program(row, llm):
        await asyncio.gather(llm.step(sys.exit, 3))

    (found,) = await ScriptedBatch().outcomes(program)
    assert "called exit(3)" in found.error.message


async def test_tasks_that_a_row_leaves_behind_make_no_more_calls():
    batch, left, late = ScriptedBatch(), [], asyncio.Event()

    async def keep_asking(llm, start):
        await start()
        while True:
            try:
                await llm.chat("again")
            except Exception:
                continue

    async def program(row, llm):
        starts = late.wait, functools.partial(asyncio.sleep, 0)
        left.extend(asyncio.create_task(keep_asking(llm, start)) for start in starts)
        await llm.chat("hi")
        await llm.chat("hi")

    await batch.outcomes(program)
    made = len(batch.requests)
    late.set()
    await asyncio.wait(left)
    assert [task.cancelled() for task in left] == [True, True]
    assert len(batch.requests) == made > 2


async def test_no_more_rows_are_open_than_the_batch_has_room_for():
    batch, most = ScriptedBatch(room=7), []

    async def program(row, llm):
        most.append(len(batch.keys) - len(batch.ends))
        await llm.chat("hi")

    assert len(await batch.outcomes(program, [{}] * 100, page=30)) == 100
    assert (max(most), len(set(batch.keys))) == (7, 100)


async def test_rows_do_not_run_far_ahead_of_a_slow_caller():
    batch = ScriptedBatch()
    rows = [ProgramRow({"value": None}, 1)] * (10 * PAGE_ROWS)
    async with aclosing(run_program(batch, echo, pages(rows, 500))) as found:
        await anext(found)
        for _ in range(1000):
            await asyncio.sleep(0)
    assert len(batch.keys) < 3 * PAGE_ROWS


async def test_a_stopped_batch_fails_the_rows_that_wait_and_those_not_begun():
    batch = ScriptedBatch(room=2)

    async def program(row, llm):
        if row["n"] == 2:
            batch.stopped = CANCELLED
        if row["n"]:
            await asyncio.Event().wait()
        return {}

    found = await batch.outcomes(program, [{"n": n} for n in range(6)])
    assert [o.error for o in found] == [None, *[CANCELLED] * 5]
    assert len(batch.ends) == len(batch.keys)


async def test_a_cancel_ends_every_open_row_and_lets_it_clean_up():
    batch, begun, cleaned = ScriptedBatch(room=3), asyncio.Event(), []

    async def program(row, llm):
        try:
            begun.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(row)

    running = asyncio.create_task(batch.outcomes(program, [{}] * 10))
    await begun.wait()
    running.cancel()
    await asyncio.wait([running])
    assert (running.cancelled(), len(cleaned), batch.ends) == (True, 3, [True] * 3)


async def test_an_error_of_the_input_is_raised():
    async def rows():
        yield [ProgramRow({"value": {}}, 1)]
        raise InvalidInput("the file is cut")

    with pytest.raises(InvalidInput, match="cut"):
        async for _ in run_program(ScriptedBatch(), echo, rows()):
            pass


@pytest.mark.parametrize("calls", [0, 1])
async def test_an_interrupt_does_not_wait_for_every_row_of_a_program_that_blocks(
    monkeypatch, calls
):
    now, blocked = [0], []
    monkeypatch.setattr(time_slices, "time", SimpleNamespace(monotonic=lambda: now[0]))

    async def program(row, llm):
        for _ in range(calls):
            await llm.chat("hi")
        now[0] += 1
        blocked.append(row)
        if len(blocked) == 1:
            run.cancel()

    run = asyncio.create_task(ScriptedBatch().outcomes(program, [{}] * 100))
    await asyncio.wait([run])
    assert run.cancelled() and len(blocked) < 10
