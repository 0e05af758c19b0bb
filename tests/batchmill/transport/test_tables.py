"""Tables in and out, classes as schemas, and choosing by confidence. The model repeats a prompt."""

import asyncio
import dataclasses
import json
from datetime import date
from pathlib import Path
from typing import Literal

import msgspec
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pydantic
import pytest

import batchmill
from batchmill import InvalidInput, KeyConflict, UnknownModel
from batchmill.client import mapping
from tests.support.files import read_csv
from tests.support.frames import KINDS, SOURCE, assert_intact, made_as
from tests.support.queue import Rig, row, until

SAY = {"prompt": "{{ text }}", "model": "m"}
CHOICES = {"choices": ["sure", "maybe"], "model": "m"}


@pytest.mark.parametrize("kind", KINDS)
def test_map_keeps_the_table_and_adds_the_results(served, kind):
    given = made_as(kind)
    added = assert_intact(served.map(given, prompt="{{ text }}{{ day }}"), given)
    answers = ["Fine flour.2024-02-29", None, "Damp oats.0001-01-01", "Fine flour.1999-01-02"]
    assert added["result_content"] == answers
    assert added["error_code"] == [None, "invalid_request", None, None]
    assert added["completion_tokens"][1] is None
    newest = served.batch(next(served.batches()).id)
    assert [list(result.metadata) for result in newest.results()] == [["text", "day"]] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_submit_takes_a_table_of_records_or_of_requests(served, kind):
    results = list(served.submit(made_as(kind), prompt="{{ id }}!", id_column="id").results())
    assert [r.content for r in results] == [f"{2**63 - 1}!", f"{-(2**62) - 1}!", None, "4!"]
    assert results[0].custom_id == str(2**63 - 1)
    assert results[0].metadata["at"] == "2024-01-02T03:04:05.000006+00:00"
    requests = pyarrow.Table.from_pylist([row("a", n=2), row("b", n=None)])
    results = served.submit(made_as(kind, requests)).results()
    assert [[c.content for c in r.choices] for r in results] == [["a", "a"], ["b"]]
    with pytest.raises(InvalidInput, match=r"needs a prompt.*'id', 'text'"):
        served.submit(made_as(kind))
    with pytest.raises(InvalidInput, match="no column `txet`"):
        served.map(made_as(kind), prompt="{{ txet }}")


def test_a_dataset_of_prompts_is_text_completions(served):
    (result,) = served.submit(made_as("datasets", pyarrow.table({"prompt": ["a"]}))).results()
    assert result.body["object"] == "text_completion"


def test_an_arrow_stream_is_a_table_too(served):
    results = served.submit(SOURCE.to_reader(), **SAY).results()
    assert [result.content for result in results] == SOURCE["text"].to_pylist()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("rows.csv", "not a str"),
        ({"text": ["a"]}, "not a dict"),
        ([{"text": "a"}], "not a list"),
        (pandas.Series(["a"]), "not a Series"),
        (polars.LazyFrame({"text": ["a"]}), "collect"),
        (pandas.DataFrame({"text": ["a", object()]}), "the column `text`.*astype"),
        (
            polars.DataFrame({"text": polars.Series([object()], dtype=polars.Object)}),
            "the column `text`.*astype",
        ),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "could be any of the columns"),
        (pandas.DataFrame({"text": []}), "no rows"),
    ],
)
def test_what_is_no_usable_table_is_refused(client, given, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.map(given, **SAY)


def test_columns_that_no_template_names_can_hold_anything(served):
    frame = pandas.DataFrame({0: [object(), 1], "Text": pandas.Categorical(["a", "b"])})
    found = served.map(served.map(frame, **SAY), **SAY)
    assert found["content"].tolist() == found["result_content"].tolist() == ["a", "b"]
    assert list(frame.columns) == [0, "Text"]


def test_map_gives_one_answer_a_row(served):
    for table, options in (
        (SOURCE, SAY | {"overrides": {"n": 2}}),
        (polars.DataFrame([row("a", n=2)]), {}),
    ):
        with pytest.raises(InvalidInput, match="one answer for each row"):
            served.map(table, **options)


@pytest.mark.parametrize("key", [None, "cell"])
def test_an_interrupted_map_is_cancelled_or_with_a_key_resumed(client, rig, monkeypatch, key):
    def interrupt(bar, status):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(mapping.RowBar, "show", interrupt)
        client.map(SOURCE, key=key, **SAY)
    (status,) = client.batches()
    assert status.state == ("queued" if key else "cancelled")
    if key:
        client.batch(status.id).cancel()
        engine = rig.engines[rig.add_replica()]
        for _ in range(2):
            found = client.map(SOURCE, key=key, **SAY)
            assert (found["result_content"].to_pylist(), engine.sequences) == (
                SOURCE["text"].to_pylist(),
                3,
            )
        with pytest.raises(KeyConflict):
            client.map(SOURCE[:2], key=key, **SAY)


def test_the_async_client_maps_too(served):
    async def mapped():
        async with batchmill.AsyncClient() as client:
            return await client.map(SOURCE, **SAY)

    assert asyncio.run(mapped())["result_content"].to_pylist() == SOURCE["text"].to_pylist()


def test_a_bar_shows_in_a_notebook_and_not_in_a_log(served, capsys, monkeypatch):
    served.map(SOURCE, **SAY)
    assert "4/4" not in capsys.readouterr().err
    monkeypatch.setitem(mapping.sys.modules, "ipykernel", None)
    served.map(SOURCE, **SAY)
    assert "4/4" in capsys.readouterr().err


class Sack(pydantic.BaseModel):
    kilos: float
    due: date | None = None


class Order(pydantic.BaseModel):
    text: Literal["a", "b"]
    sacks: list[Sack]


@dataclasses.dataclass
class PlainSack:
    kilos: float
    due: date | None = None


@dataclasses.dataclass
class PlainOrder:
    text: Literal["a", "b"]
    sacks: list[PlainSack]


class StructOrder(msgspec.Struct):
    text: Literal["a", "b"]
    sacks: list[PlainSack]


@pytest.mark.parametrize("schema", [Order, PlainOrder, StructOrder])
def test_a_class_types_the_results_and_the_columns(served, schema):
    said = ['{"text": "a", "sacks": [{"kilos": 2, "due": "2024-02-29"}]}', '{"text": "b", "sac']
    table = pyarrow.table({"text": said})
    batch = served.submit(table, schema=schema, **SAY)
    whole, cut = batch.results()
    assert isinstance(whole.parsed, schema)
    assert (whole.parsed.sacks[0].due, cut.parsed) == (date(2024, 2, 29), None)
    assert next(served.batch(batch.id).results()).parsed == json.loads(said[0])
    assert next(served.batch(batch.id, schema=schema).results()).parsed == whole.parsed
    for rows in (table, table[1:]):
        found = served.map(rows, schema=schema, confidence=True, **SAY)
        sack = pyarrow.struct({"kilos": pyarrow.float64(), "due": pyarrow.date32()})
        assert found["sacks"].type == pyarrow.list_(sack)
        assert found["answer_text"].to_pylist() == ["a", None][-len(rows) :]
        assert "sacks_confidence" not in found.column_names
    assert found["text_confidence"].type == pyarrow.float64()


@pytest.fixture
def two_models(url, rig):
    """The rig's own model is "m"."""
    rig.add_replica()
    return Rig(url, {"large": "large"}, "other")


def test_doubtful_rows_are_listed_and_go_to_a_larger_model(client, two_models, cli):
    rows = [row(word) for word in ["sure", "maybe"] * 70] + [row("raise")]
    batch = client.submit(rows, **CHOICES)
    doubtful = list(batch.results(confidence_below=0.8))
    assert [(r.line, r.confidence) for r in doubtful] == [
        (n, {"answer": 0.5}) for n in range(2, 141, 2)
    ]
    assert cli("results", batch.id, "-o", "out.csv", "--confidence-below", 0.8).exit_code == 0
    assert [(r["answer"], r["answer_confidence"]) for r in read_csv("out.csv")] == [
        ("maybe", "0.5")
    ] * 70
    with pytest.raises(UnknownModel):
        batch.retry(confidence_below=0.8, model="huge")
    status = batch.retry(confidence_below=0.8, model="large")
    assert (status.pending, status.failed, status.models) == (70, 1, ("large", "m"))
    engine = two_models.engines[two_models.add_replica("large", certainty=0.9)]
    *answered, _ = batch.results()
    found = [(r.body["model"], r.confidence["answer"], r.attempts) for r in answered]
    assert (found, engine.sequences) == ([("m", 1, 1), ("large", 0.9, 2)] * 70, 1)
    assert list(batch.results(confidence_below=0.8)) == []
    assert (
        cli("retry", batch.id, "--confidence-below", 0.95, "--flag", "failed", "--wait").exit_code
        == 3
    )
    assert engine.sequences == 2  # the failed row has stayed with its own model


def test_unfinished_rows_move_to_the_other_model_too(client, two_models, raw):
    batch = client.submit(
        [row("maybe"), *[row(f"hold {Path('never').resolve()}")] * 300], **CHOICES
    )
    until(lambda: batch.status().succeeded)
    batch.cancel()
    batch.retry(confidence_below=0.8, model="large")
    assert raw.hgetall("batchmill:backlog") == {"large": "301"}
    assert not raw.exists(f"batchmill:todo:{batch.id}:m")
    Path("never").touch()
    two_models.add_replica("large")
    assert {result.body["model"] for result in batch.results()} == {"large"}
    assert (batch.status().succeeded, raw.hgetall("batchmill:backlog")) == (301, {})


def test_only_a_batch_with_confidence_can_be_chosen_from(served):
    batch = served.submit([row("maybe")])
    for choose in (lambda **by: list(batch.results(**by)), batch.retry):
        with pytest.raises(InvalidInput, match="submit it with `confidence`"):
            choose(confidence_below=0.8)
        with pytest.raises(InvalidInput, match="at most 1"):
            choose(confidence_below=80)


def test_a_model_for_text_refuses_to_embed(served):
    found = served.map(SOURCE[:1], embed="{{ text }}")
    assert "runner: pooling" in found["error"][0].as_py()
    assert (found["embedding"].to_pylist(), "reasoning" in found.column_names) == ([None], False)


def test_calls_follow_each_other_under_their_names(served):
    table = pyarrow.table({"text": ['{"score": 1}'], "content": ["mine"]})
    table = served.map(table, name="draft", prompt="{{ text }}")
    schema = {"properties": {"score": {"enum": [1, 2]}}}
    table = served.map(table, name="judge", prompt="{{ draft }}", schema=schema, confidence=True)
    table = served.map(table, name="last", prompt="{{ judge_score }}", choices=["1", "2"])
    (found,) = table.to_pylist()
    expected = {"content": "mine", "draft": '{"score": 1}', "judge": '{"score": 1}', "last": "1"}
    expected |= {"judge_score": 1, "judge_error": None, "last_confidence": 1, "draft_flags": ""}
    assert found.items() >= expected.items()
    assert "judge_score_confidence" in found
    assert all(name.startswith(("draft", "judge", "last")) for name in list(found)[2:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": lambda row: "Hi"}, "`prompt` must be a template.*not a function"),
        (SAY | {"system": ["Hi"]}, "`system` must be a template"),
        (SAY | {"id_column": 0}, "`id_column` must be a name"),
        (SAY | {"shema": {}}, "no option `shema`; did you mean `schema`"),
        (SAY | {"temperature": 0}, "request fields go in `overrides`"),
        (SAY | {"overrides": "n=2"}, "`overrides` must be a mapping"),
        (SAY | {"embed": "{{ text }}"}, "`embed` cannot go with `prompt`"),
        (SAY | {"name": "Text"}, "has a column `text` already"),
        ({}, "such as prompt='Summarise"),
    ],
)
def test_a_wrong_option_is_named_as_python_spells_it(client, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.map(SOURCE, **options)
    assert list(client.batches()) == []


def test_types_reach_the_output_by_either_way(served, cli):
    table = pyarrow.table(
        {"text": ["a"], "x": pyarrow.array([b"test"]), "n": pyarrow.array([1], "int8")}
    )
    cli("results", served.submit(table, **SAY).id, "--follow", "-o", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet", columns=table.column_names) == table


@pytest.mark.parametrize("name", ["out/", "part-*.parquet", "part-{i}.csv", "part-%03d.csv"])
def test_an_output_that_is_not_one_file_is_refused(served, cli, name):
    batch = served.submit([row("a")])
    done = cli("results", batch.id, "-o", name)
    assert (done.exit_code, "cannot write" in done.stderr, list(Path().iterdir())) == (2, True, [])
    assert cli("results", batch.id, "-o", "100%done.csv").exit_code == 0


def test_a_format_that_is_not_written_is_refused(served, cli):
    with pytest.raises(InvalidInput, match=r"name it \.jsonl"):
        cli("results", served.submit([row("a")]).id, "-o", "out.feather")


def test_a_name_is_refused_if_any_of_its_columns_exists(client):
    table = pyarrow.table({"text": ["a"], "j_id": [1], "j_confidence": [1]})
    with pytest.raises(InvalidInput, match="has a column `j_confidence` already"):
        client.map(table, name="j", choices=["a", "b"], **SAY)
