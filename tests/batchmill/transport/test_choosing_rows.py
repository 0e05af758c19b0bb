"""One filter chooses the rows to read, to write and to run again."""

import asyncio
import json
import os
from pathlib import Path

import pyarrow.parquet
import pydantic
import pytest

import batchmill
from tests.support.files import read_csv
from tests.support.queue import json_lines, numbered, row, until, write_rows

LABELS = {"choices": ["spam", "ham"], "show_schema": False}
ROWS = [
    row("spam", custom_id="a", metadata={"from": "Zoë"}),
    row("ham", custom_id="b", metadata={"from": "zoë"}),
    row("spam", custom_id="c"),
    row("spam", custom_id="d", stop_token_ids=[10**8]),
]
FILTERS = [
    ({"where": ["label:answer=spam"]}, "ac"),
    ({"where": "state:failed"}, "d"),
    ({"where": ["error:invalid_request", "state:succeeded"]}, ""),
    ({"where": []}, "abcd"),
    ({"text": "ZOË"}, "ab"),
    ({"text": "zoë", "where": ["label:answer=spam"]}, "a"),
]


@pytest.mark.parametrize(("wanted", "ids"), FILTERS)
def test_results_write_and_retry_choose_the_same_rows(served, wanted, ids):
    batch = served.submit(ROWS, **LABELS)
    assert [result.custom_id for result in batch.results(**wanted)] == list(ids)
    assert batch.write("out.csv", **wanted).rows == len(ids)
    assert [line["custom_id"] for line in read_csv("out.csv")] == list(ids)
    batch.retry(**wanted)
    assert [result.custom_id for result in batch.results() if result.attempts == 2] == list(ids)


def test_the_commands_take_the_same_filter(served, cli):
    batch = served.submit(ROWS, **LABELS)
    batch.wait()
    wanted = ["--where", "label:answer=spam", "--text", "zoë"]
    assert cli("results", batch.id, "-o", "out.jsonl", *wanted).exit_code == 0
    assert [each["custom_id"] for each in json_lines(Path("out.jsonl").read_text())] == ["a"]
    cli("retry", batch.id, *wanted, "--wait")
    assert [result.attempts for result in batch.results()] == [2, 1, 1, 1]
    assert cli("results", batch.id, "--where", "truncated").exit_code == 2


@pytest.mark.parametrize(
    "where", [["truncated"], ["state:done"], ["label:spam"], [3], {"flag": "empty"}, 5]
)
def test_what_is_no_facet_is_refused_and_not_taken_for_one_that_no_row_has(client, where):
    batch = client.submit(ROWS, model="m")
    for ask in (batch.results, batch.retry, lambda **wanted: batch.write("out.csv", **wanted)):
        with pytest.raises(batchmill.InvalidInput, match="flag:truncated"):
            ask(where=where)


def test_rows_that_a_cancel_left_are_unfinished_and_not_failed(client):
    batch = client.submit(numbered(3), model="m")
    batch.cancel()
    assert batch.summary() == {"state:unfinished": 3}
    assert len(list(batch.results(where="state:unfinished"))) == 3
    assert list(batch.results(where="state:failed")) == []


class Shout(pydantic.BaseModel):
    word: str

    @pydantic.field_validator("word")
    @classmethod
    def louder(cls, word):
        return word.upper()


def test_write_waits_for_the_end_in_either_client_and_asks_the_class(served):
    rows = [row(json.dumps({"word": f"w{n}"})) for n in range(200)]
    batch = served.submit(rows, schema=Shout, show_schema=False)
    assert batch.write("one.parquet") == batchmill.Exported(200, 0)

    async def again():
        async with batchmill.AsyncClient() as client:
            return await client.batch(batch.id, schema=Shout).write(Path("other.parquet"))

    assert asyncio.run(again()).rows == 200
    one, other = map(pyarrow.parquet.read_table, ("one.parquet", "other.parquet"))
    assert one == other and one["word"].to_pylist() == [f"W{n}" for n in range(200)]


async def test_a_cancelled_write_has_cleared_up_when_it_ends(client):
    id = await asyncio.to_thread(lambda: client.submit(numbered(1), model="m").id)
    async with batchmill.AsyncClient() as waiting:
        writing = asyncio.create_task(waiting.batch(id).write("out.jsonl", writer="me"))
        await asyncio.to_thread(until, Path(".batchmill-me.part").exists)
        writing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await writing
        assert await asyncio.to_thread(os.listdir) == []


@pytest.mark.parametrize("name", ["out/", "part-*.parquet", "out.xlsx", "missing/out.csv"])
def test_write_refuses_a_name_before_it_waits(client, name):
    with pytest.raises(batchmill.InvalidInput, match="cannot write"):
        client.submit(numbered(1), model="m").write(name)


def test_limit_takes_the_first_rows_of_any_source(served):
    first, second = (write_rows(Path(name), [row(name)] * 2) for name in ("a.jsonl", "b.jsonl"))
    endless = ({"text": n} for n in range(10**12))

    def said(rows, **options):
        return [result.content for result in served.submit(rows, limit=3, **options).results()]

    assert said([first, second]) == ["a.jsonl", "a.jsonl", "b.jsonl"]
    assert said(endless, prompt="{{ text }}") == ["0", "1", "2"]
    assert said(pyarrow.table({"text": list("wxyz")}), prompt="{{ text }}") == ["w", "x", "y"]
    for wrong in (0, -1, 1.5, "3"):
        with pytest.raises(batchmill.InvalidInput, match="`limit` must be"):
            served.submit(first, limit=wrong)


def test_the_client_reports_models_fleet_and_refused_rows(served):
    refused = []
    batch = served.submit([row("x"), "{oops"], on_refusal=refused.append, key="Weekly run")
    batch.wait()
    assert [message[:7] for message in refused] == ["line 2:"]
    assert sorted(served.models()) == ["alias", "m"]
    assert [(model.model, model.ready) for model in served.fleet()] == [("m", 1)]
    assert [status.id for status in served.batches(search="weekly")] == [batch.id]
    assert list(served.batches(search="daily")) == []
