import json
import os
import signal
import subprocess
from pathlib import Path

import httpx
import pandas
import pytest
from playwright.sync_api import expect

from batchmill import InvalidInput
from batchmill.outputs import records_in
from batchmill.protocol import RowFilter
from batchmill_router.console import OutputIndex
from tests.support.browser import HOSTILE, card, follow, rows_are, shows, tabs, viewing
from tests.support.http import line
from tests.support.processes import Watched
from tests.support.queue import BATCHMILL, numbered, row, until

ROWS = [
    *(row(text, custom_id=f"r{n}") for n, text in enumerate(["yes", "no", "yes", "yes"])),
    row("one two", custom_id="cut", max_tokens=1, n=2, metadata={"note": HOSTILE}),
    row("x", custom_id=HOSTILE, temperature=-1),
]


@pytest.fixture
def export(served, cli, url):
    def write(name, rows=ROWS, *options, **settings):
        (batch := served.submit(rows, **settings)).wait()
        cli("results", batch.id, "-o", name, "--redis", url, *options)
        return batch

    return write


def ids(index, *facets, text="", after=None, limit=50):
    page, after = index.page(RowFilter(facets, text), after, limit)
    return [each["custom_id"] for each in page], after


@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "csv", "tsv", "parquet"])
def test_an_output_of_any_format_has_its_batchs_counts_and_rows(export, extension):
    batch = export(name := f"out.{extension}", ROWS, "--raw")
    index = OutputIndex(records_in(name))
    assert (index.rows, index.usage) == (6, batch.status().usage)
    counts = {"state:succeeded": 5, "state:failed": 1, "flag:truncated": 1, "label:answer=yes": 3}
    assert counts.items() <= index.facets.items()
    assert ids(index, "label:answer=yes", limit=2) == (["r0", "r2"], "3")
    assert ids(index, "label:answer=yes", after="3") == (["r3"], None)
    assert ids(index, text="ONERROR") == (["cut", HOSTILE], None)
    assert ids(index, "state:failed") == ([HOSTILE], None)
    assert ids(index, "flag:truncated", "finish:stop") == ([], None)
    assert [choice["content"] for choice in index.row("5")["choices"]] == ["one", "one"]
    assert index.row("1")["choices"][0]["raw"][0].text == "yes"
    assert "temperature" in index.row("6")["error"].message
    assert index.row("7") is None


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_confidence_and_a_tables_own_columns_are_read_back(export, extension):
    records = [{"text": "maybe", "town": "Genève"}, {"text": "yes", "town": "Bern"}]
    asked = {"prompt": "{{ text }}", "choices": ["yes", "maybe"], "confidence": True}
    low, high = (
        r.confidence["answer"] for r in export(f"o.{extension}", records, **asked).results()
    )
    index = OutputIndex(records_in(f"o.{extension}"))
    assert [index.row(id)["confidence"] for id in "12"] == pytest.approx([low, high], abs=1e-3)
    assert "town: Genève" in index.row("1")["asked"]


def test_a_table_that_was_saved_again_is_read_back(export):
    export("out.csv", [row("maybe"), row("raise")], choices=["maybe", "no"], confidence=True)
    pandas.read_csv("out.csv").to_csv("again.csv", sep=";", index=False)
    Path("again.csv").write_text(Path("again.csv").read_text().replace("0.5", "0,5"))
    before, after = (OutputIndex(records_in(name)) for name in ("out.csv", "again.csv"))
    assert (after.facets, after.usage) == (before.facets, before.usage)
    assert after.row("1")["confidence"] == 0.5


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_input_columns_with_names_like_our_own_stay_the_rows_data(export, extension):
    record = dict.fromkeys(["relevance_score", "embedding", "file", "document", "raw"], "mine")
    record |= {"label": "a", "label_confidence": "0.5", "text": "- a list"}
    export(f"out.{extension}", [record], prompt="{{ text }}")
    found = OutputIndex(records_in(f"out.{extension}")).row("1")
    assert json.loads(bytes(found["metadata"])) == record
    (choice,) = found["choices"]
    assert (choice["content"], choice["raw"], choice["confidence"]) == ("- a list", None, {})


async def solve(row, llm):
    said = (await llm.chat(row["text"])).content
    return [{"n": n, "share": 1 / len(said.strip("x"))} for n in range(2)]


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_a_programs_output_has_its_columns_and_tracebacks(served, cli, url, extension):
    Path("in.csv").write_text("text,choice,file\nx,a,b\nyes,c,d\n")
    output, program = f"out.{extension}", f"{__name__}:solve"
    cli("run", "in.csv", "--program", program, "-o", output, "--url", url)
    index = OutputIndex(records_in(output))
    assert ids(index, "error:program_failed") == (["line-2"], None)
    failed, answered = index.row("1"), index.row("2")
    assert "\nTraceback (most recent call last):\n" in failed["error"].message
    assert failed["asked"] == "text: x · choice: a · file: b · calls: 1"
    lines = [json.loads(choice["content"]) for choice in answered["choices"]]
    assert [(each["choice"], int(each["n"])) for each in lines] == [("c", 0), ("c", 1)]
    assert (index.rows, answered["file"], answered["usage"].completion_tokens) == (2, None, 2)


def test_text_completions_and_responses_are_read_back(export):
    response = line("b") | {"url": "/v1/responses", "body": {"input": "two"}}
    export("out.jsonl", [line("a", "<|im_start|>user\none", "/v1/completions"), response])
    index = OutputIndex(records_in("out.jsonl"))
    assert [index.row(id)["answer"] for id in "12"] == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no results|empty"),
        ('{"messages": []}\n', "line 1, is not a result"),
        ('{"said": "a", "error_code": null}\n', "no column `line`; write it without --columns"),
        ('{"custom_id": "a", "response": {"body": {"choices": 3}}}\n', "line 1, is not a result"),
        (
            '{"custom_id": "a", "response": null, "error": {"message": "m"}}\n{"cust',
            "^cannot.*line 2",
        ),
    ],
)
def test_a_file_that_is_no_output_says_why(cli, tmp_path, content, cause):
    (tmp_path / "out.jsonl").write_text(content)
    with pytest.raises(InvalidInput, match=cause):
        cli("view", "out.jsonl")


@pytest.mark.slow
def test_the_rows_that_a_cancel_left_are_unfinished(served, tmp_path):
    held = [row(f"hold {tmp_path}/never", custom_id=f"held{n}") for n in range(2)]
    batch = served.submit([*numbered(2), row("x", custom_id="bad", n=0), *held])
    until(lambda: batch.status().succeeded == 2)
    batch.cancel()
    for file in (tmp_path / "out.jsonl", tmp_path / "out.csv"):
        batch.write(file)
        assert ids(OutputIndex(records_in(str(file))), "state:unfinished")[0] == ["held0", "held1"]
    with viewing(file, tmp_path) as origin, tabs(origin) as visit:
        shows(page := visit(owner=None), "Rows done360% of 5", "Failed133% of those done")
        follow(page, "Unfinished 2")
        rows_are(page, ["held0", "held1"])


@pytest.mark.slow
def test_view_opens_an_output_in_a_browser(export, tmp_path):
    export(name := "<b>out.jsonl", ROWS)
    with Watched([BATCHMILL, "view", name], tmp_path / "log", stdout=subprocess.PIPE) as viewer:
        origin = viewer.process.stdout.readline().decode().strip().removesuffix("/console")
        for headers in ({"host": "other.example"}, {"origin": "https://other.example"}):
            assert httpx.get(f"{origin}/v1/batches/file/rows", headers=headers).status_code == 403
        with tabs(origin) as visit:
            shows(page := visit(owner=None), name, HOSTILE)
            expect(page.get_by_role("button", name="Rerun")).to_have_count(0)
            follow(page, "Cut short 1")
            rows_are(page, ["cut"])
            follow(page, "cut")
            shows(card(page, "Answer 2"), "one")
            shows(card(page, "The row's own data"), HOSTILE)
        os.killpg(viewer.process.pid, signal.SIGINT)
        assert viewer.process.wait() == 0
