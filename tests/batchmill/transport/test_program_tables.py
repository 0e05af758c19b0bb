"""`map` with a program. The model repeats what it is told."""

import asyncio
import io
import signal
import sys
import threading
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas
import pyarrow
import pytest

import batchmill
from batchmill import InvalidInput, UnknownModel
from batchmill.client import program_map
from tests.support.frames import KINDS, SOURCE, assert_intact, made_as
from tests.support.queue import until

OWN = ["flags", "error", "error_code", "calls"]
OWN += ["prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens"]
WORDS = pyarrow.table({"text": ["a", "b", "c"]})
over_redis = pytest.mark.parametrize("client", ["redis"], indirect=True)


async def repeat(row, llm):
    return {"said": (await llm.chat(row["text"])).content}


def test_a_program_makes_several_calls_for_a_row_and_its_keys_become_columns(served):
    async def solve(row, llm):
        first = await llm.chat(row["text"])
        second = await llm.chat(f"{first.content} and more", max_tokens=2)
        return {"said": second.content}

    table = served.map(WORDS, solve, model="m", overrides={"max_tokens": 50}).to_pydict()
    assert list(table) == ["text", "line", "custom_id", "said", *OWN]
    assert table["said"] == ["a and", "b and", "c and"]
    assert (table["calls"], table["flags"]) == ([2] * 3, ["truncated"] * 3)
    (status,) = served.batches()
    assert (status.state, status.program.succeeded, status.total) == ("completed", 3, 6)
    assert sum(table["prompt_tokens"]) == status.usage.prompt_tokens


@over_redis
@pytest.mark.parametrize("kind", KINDS)
def test_a_program_gets_a_copy_of_each_rows_own_values(client, kind):
    seen = []

    async def spoil(row, llm):
        seen.append({**row, "content": row["content"] and [*row["content"]]})
        (row["content"] or []).append(9.0)
        row.clear()
        return {"x": 1}

    given = made_as(kind)
    assert assert_intact(client.map(given, spoil), given)["x"] == [1] * 4
    assert_intact(given, made_as(kind))
    expected = SOURCE.to_pylist()
    if kind == "pandas":  # which has made that null a NaN
        assert str(seen[3]["content"]) == "[nan]"
        seen[3]["content"] = [None]
    assert seen == expected
    assert isinstance(seen[0]["at"], datetime) and type(seen[0]["content"]) is list


@over_redis
@pytest.mark.parametrize("kind", KINDS)
def test_a_list_repeats_its_row_none_drops_it_and_an_error_keeps_it(served, kind):
    async def solve(row, llm):
        if row["text"] is None:
            return None
        await llm.chat(row["text"])
        return [{"n": 1 / (row["id"] - 4)}] if row["id"] == 4 else [{"n": 1}, {"n": 2}]

    places = [0, 0, 2, 2, 3]
    given = made_as(kind)
    expected = given.take(places) if kind == "pandas" else made_as(kind, SOURCE.take(places))
    added = assert_intact(served.map(given, solve), expected)
    assert (added["n"], added["calls"]) == ([1, 2, 1, 2, None], [1, 0, 1, 0, 1])
    assert added["line"] == [1, 1, 3, 3, 4] and added["prompt_tokens"][1] == 0
    assert added["error_code"] == [None] * 4 + ["program_failed"]
    assert "line 4: ZeroDivisionError" in added["error"][4]


@over_redis
@pytest.mark.parametrize("kind", KINDS)
def test_a_table_with_no_rows_left_keeps_its_columns(client, kind):
    async def drop(row, llm):
        return None

    given = made_as(kind)
    for table in (given, given.select([]) if kind == "datasets" else given[:0]):
        found = client.map(table, drop)
        names = found.column_names if kind in ("arrow", "datasets") else [*found.columns]
        assert (len(found), names) == (0, [*SOURCE.column_names, "line", "custom_id", *OWN])


@over_redis
def test_rows_of_any_arrow_type_can_be_repeated(client):
    async def twice(row, llm):
        return [{"seen": repr(row)}] * 2

    columns = {
        "view": pyarrow.array(["a"], pyarrow.string_view()),
        "runs": pyarrow.RunEndEncodedArray.from_arrays([1], [7]),
        "map": pyarrow.array([[("k", b"\xff")]], pyarrow.map_(pyarrow.string(), pyarrow.binary())),
        "far": pyarrow.array([4_000_000], pyarrow.date32()),
    }
    found = client.map(given := pyarrow.table(columns), twice)
    assert found.select([*columns]).equals(pyarrow.concat_tables([given] * 2))
    own = {"view": "a", "runs": 7, "map": {"k": b"\xff"}, "far": "12921-08-18"}
    assert found["seen"].to_pylist() == [repr(own)] * 2


@over_redis
def test_a_rows_own_values_make_no_second_column_and_changed_ones_overwrite_nothing(client):
    async def solve(row, llm):
        if row["id"] == 2:
            row["tags"].append("new")
        return {**row, "Text": "other", "error": "mine", "when": date(2024, 1, row["id"])}

    given = pandas.DataFrame({"id": [1, 2], "text": ["a", "b"], "tags": [["x"], []]})
    given = given.assign(calls=[5, 6], thing=[object(), threading.Lock()])
    added = assert_intact(client.map(given, solve), given.assign(tags=[["x"], []]))
    assert list(added)[2:6] == ["answer_Text", "answer_error", "when", "answer_tags"]
    assert added["answer_tags"] == [["x"], ["new"]] and added["answer_error"] == ["mine"] * 2
    assert (added["error"], added["result_calls"]) == ([None] * 2, [0, 0])


@over_redis
def test_an_answer_that_equals_the_inputs_cell_still_has_its_column(served):
    async def guess(row, llm):
        return {"text": (await llm.chat(row["text"])).content}

    found = served.map(pyarrow.table({"text": ["yes", "no"]}), guess)
    assert found["answer_text"].to_pylist() == ["yes", "no"]


@over_redis
@pytest.mark.parametrize("kind", KINDS)
def test_each_library_takes_the_types_that_a_program_returns(client, kind):
    values = {"when": datetime(2024, 1, 2, tzinfo=UTC), "sum": Decimal("1.5"), "raw": b"\xff"}
    values |= {"turns": [{"day": date(2024, 1, 2)}], "took": values["when"] - values["when"]}

    async def solve(row, llm):
        return values

    added = assert_intact(client.map(given := made_as(kind, WORDS), solve), given)
    assert {name: added[name][2] for name in values} == values


@over_redis
def test_a_mistake_that_fails_every_row_is_logged_once_with_its_traceback(client, caplog):
    async def solve(row, llm):
        return row["txet"]

    assert client.map(WORDS, solve)["error_code"].to_pylist() == ["program_failed"] * 3
    (logged,) = caplog.messages
    assert "line 1: KeyError" in logged and 'return row["txet"]' in logged


@over_redis
def test_a_name_starts_every_new_column(served):
    found = served.map(WORDS, repeat, name="draft")
    names = ["line", "custom_id", "said", *OWN]
    assert found.column_names == ["text", *(f"draft_{name}" for name in names)]
    with pytest.raises(InvalidInput, match="has a column `draft_line` already"):
        served.map(found, repeat, name="draft")


@over_redis
def test_a_row_with_no_id_or_with_anothers_does_not_run(served):
    given = pandas.DataFrame({"Id": [7, None, 7, 8], "text": [*"abcd"]})
    added = assert_intact(served.map(given, repeat, id_column="id"), given)
    assert added["custom_id"] == ["7", "line-2", "line-3", "8"]
    assert added["said"] == ["a", None, None, "d"]
    assert added["error_code"] == [None, "invalid_request", "duplicate_custom_id", None]


def test_only_the_edited_step_of_three_is_computed_again(rig, client):
    engine, looked_up = rig.engines[rig.add_replica()], []

    def program(last):
        async def solve(row, llm):
            first = await llm.chat(row["text"])
            second = await llm.step(look_up, first.content)
            return {"said": (await llm.chat(f"{second} {last}")).content}

        return solve

    def look_up(text):
        looked_up.append(text)
        return text.upper()

    client.map(WORDS, program("one"), cache="steps")
    found = client.map(WORDS, program("two"), cache="steps")
    assert found["said"].to_pylist() == ["A two", "B two", "C two"]
    assert (engine.sequences, sorted(looked_up)) == (9, ["a", "b", "c"])


@over_redis
def test_a_slow_row_holds_up_no_other_and_keeps_its_place(served):
    rows, last_has_ended = 17_000, asyncio.Event()

    async def solve(row, llm):
        if row["n"] == 0:
            await llm.chat("slow")
            await last_has_ended.wait()
        elif row["n"] == rows - 1:
            last_has_ended.set()
        return {"m": row["n"]}

    found = served.map(pyarrow.table({"n": range(rows)}), solve)
    assert found["m"].equals(found["n"])


async def test_the_async_client_runs_a_program_on_its_callers_loop(served):
    loop = asyncio.get_running_loop()

    async def solve(row, llm):
        return await repeat(row, llm) | {"here": asyncio.get_running_loop() is loop}

    async with batchmill.AsyncClient() as client:
        found = await client.map(WORDS, solve)
    assert found.select(["said", "here"]).to_pydict() == {"said": [*"abc"], "here": [True] * 3}


def test_an_interrupt_has_cancelled_the_batch_when_it_reaches_the_caller(rig, client):
    async def solve(row, llm):
        if row["text"] == "c":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await llm.chat("nobody answers")

    with pytest.raises(KeyboardInterrupt):
        client.map(WORDS, solve)
    assert [status.state for status in client.batches()] == ["cancelled"]


@over_redis
def test_a_program_that_calls_its_own_client_gets_an_error(served):
    async def solve(row, llm):
        return {"models": served.models() if row["text"] == "a" else await llm.step(served.models)}

    found = served.map(WORDS, solve)
    assert "cannot call the client that runs it" in found["error"][0].as_py()
    assert sorted(found["models"][1].as_py()) == ["alias", "m"]


@over_redis
def test_the_bar_counts_rows_and_calls_and_says_why_the_batch_waits(rig, client, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def answer():
        until(lambda: "no replica of 'm' is up yet" in shown.getvalue())
        rig.add_replica()

    monkeypatch.setattr(sys, "stderr", shown := Terminal())
    monkeypatch.setattr(program_map, "REFRESH_SECONDS", 0.02)
    (answering := threading.Thread(target=answer)).start()
    client.map(WORDS, repeat)
    answering.join()
    last = shown.getvalue().rpartition("\r")[2]
    assert "3/3" in last and "3 calls" in last


@over_redis
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "{{ text }}"}, "`prompt` cannot go with a program: the program asks"),
        ({"schema": {}}, "`schema` cannot go with a program"),
        ({"key": "k"}, "give a `cache`"),
        ({"limit": 1}, "`limit`, give it fewer rows"),
        ({"cach": "c"}, "no option `cach`.*`cache`"),
        ({"temperature": 0}, "request fields go in `overrides`"),
        ({"id_column": "id"}, "no column `id`"),
        ({"program": "{{ text }}"}, "give a template as `prompt=`"),
        ({"program": print}, "is not async"),
        ({"table": [{"text": "a"}]}, "takes a table"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_queued(client, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.map(**{"table": WORDS, "program": repeat} | options)
    assert not list(client.batches())


def test_a_model_that_the_service_lacks_is_refused(rig, client):
    with pytest.raises(UnknownModel):
        client.map(WORDS, repeat, model="other")
