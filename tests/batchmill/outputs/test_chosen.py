"""`columns` chooses what a table has."""

from pathlib import Path

import pytest

from batchmill import InvalidInput
from batchmill.outputs import checking_columns
from batchmill.protocol import RowOptions
from tests.support.files import read_csv, reader, save
from tests.support.queue import row, write_rows

ASKED = {"prompt": "{{ text }}", "choices": ["yes", "no"]}


def test_a_table_has_the_chosen_columns_in_their_order(written):
    save("in.csv", 'text,"a,b",answer\nyes,1,gold\n')
    chosen = ("--columns", 'answer, "a,b"', "--columns", "input_answer")
    table = written("out.parquet", "in.csv", *chosen, **ASKED)
    assert list(table.to_pylist()[0].items()) == [
        ("answer", "yes"),
        ("a,b", "1"),
        ("input_answer", "gold"),
    ]


def test_a_wrong_choice_leaves_the_file_as_it_was(served):
    batch = served.submit([row("hi")])
    batch.write("out.csv", columns="content")
    with pytest.raises(InvalidInput, match=r"no column `contnet`; the columns are .*'content'"):
        batch.write("out.csv", columns=["line", "contnet"])
    with pytest.raises(InvalidInput, match=r"name it \.csv"):
        batch.write("out.jsonl", columns=["line"])
    assert (read_csv("out.csv"), Path("out.jsonl").exists()) == ([{"content": "hi"}], False)


def checked(path, *chosen, **asked):
    rows = reader(asked.get("prompt")).items(str(path))
    return [each.line for each in checking_columns(rows, RowOptions(**asked), False, chosen)]


def test_the_first_rows_show_whether_a_column_exists():
    path = write_rows(Path("in.jsonl"), [{"text": "a"}, {"text": "b", "rare": 1}, {"text": "c"}])
    assert checked(path, "rare", "answer_confidence", "error", **ASKED) == [1, 2, 3]
    for name in ("rair", "raw", "embedding"):
        with pytest.raises(InvalidInput, match=f"no column `{name}`"):
            checked(path, "text", name, **ASKED)


def test_requests_for_embeddings_have_their_column():
    path = write_rows(Path("in.jsonl"), [{"url": "/v1/embeddings", "body": {"input": "a"}}])
    assert checked(path, "embedding") == [1]
