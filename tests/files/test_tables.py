"""Results as CSV and Parquet. The simulated engine's answer is its prompt."""

import gzip
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from batchmill import InvalidInput
from batchmill.inputs.schema import fields_in, labels_for, with_schema
from batchmill.outputs import parquet
from tests.files.kit import read_csv, save
from tests.spine.support import json_lines, row

SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"type": "string"},
        "score": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "content": {"type": "array"},
    },
}


@pytest.fixture
def written(served, cli, url):
    def write(name, rows, *options, **terms):
        batch = served.submit(rows, **terms)
        cli("results", batch.id, "--follow", "-o", name, "--redis", url, *options)
        write.usage = batch.status().usage
        if name.endswith(".parquet"):
            return pyarrow.parquet.read_table(name)
        return read_csv(name) if name.endswith(".csv") else Path(name).read_bytes()

    return write


def test_a_table_has_a_line_for_each_choice_and_for_each_failed_row(written):
    save("in.csv", 'id,text\n007,"one\ntwo three"\n008,a,b\n')
    options = {"prompt": "{{ text }}", "id_column": "id", "overrides": {"n": 2, "max_tokens": 3}}
    first, second, failed = lines = written("out.csv", "in.csv", **options)
    assert first == {
        "line": "2", "custom_id": "007", "id": "007", "text": "one\ntwo three", "choice": "0",
        "content": "one\ntwo", "reasoning": "", "tool_calls": "", "finish_reason": "length",
        "flags": "truncated", "error": "", "error_code": "",
        "prompt_tokens": str(written.usage.prompt_tokens), "cached_tokens": "3",
        "completion_tokens": "3", "reasoning_tokens": "0",
    }  # fmt: skip
    assert second == first | {"choice": "1", "prompt_tokens": "0", "cached_tokens": "0"}
    assert (failed["id"], failed["choice"], failed["error_code"]) == ("008", "", "invalid_request")
    assert failed["error"].startswith("line 4: the row has 3 cells")
    total = sum(int(line["completion_tokens"] or 0) for line in lines)
    assert total == written.usage.completion_tokens


def test_text_never_becomes_a_formula_and_numbers_stay(written):
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", " =1", "\t1", "- a list"]
    others = ["-1", "+4.5", "-1,5", "-2e-3", "007", "a=b"]
    records = [{"=text": text} for text in formulas + others]
    lines = written("out.csv", records, prompt="{{ row['=text'] }}")
    expected = [f"'{text}" for text in formulas] + others
    assert [line["'=text"] for line in lines] == expected
    assert lines[0]["content"] == "'=1+1"
    table = written("out.parquet", [{"=text": "=1+1"}], prompt="{{ row['=text'] }}")
    assert table["=text"].to_pylist() == ["=1+1"]


def test_shards_whose_headers_differ_in_case_share_their_columns(written):
    save("part-1.csv", "text,n\na,1\n")
    save("part-2.csv", "N,Text,n\n2,b,3\n")
    lines = written("out.csv", "part-*.csv", prompt="{{ text }}")
    assert [[line[name] for name in ("file", "text", "n", "N")] for line in lines] == [
        ["part-1.csv", "a", "1", ""],
        ["part-2.csv", "b", "3", "2"],
    ]


def test_a_json_number_goes_to_csv_as_it_was_typed(written):
    (line,) = written("out.csv", ['{"text": "a", "price": -1.10}'], prompt="{{ text }}")
    assert line["price"] == "-1.10"


def test_a_schemas_fields_become_columns_and_no_name_is_used_twice(written):
    answers = ['{"label": "yes", "score": 1, "content": ["é"]}', '{"label": "cut']
    records = [{"text": a, "Label": "gold", "error": 1, "input_error": 2} for a in answers]
    table = written("out.parquet", records, prompt="{{ text }}", schema=SCHEMA)
    whole, cut = table.to_pylist()
    assert list(whole.items())[3:9] == [
        ("input_Label", "gold"),
        ("input_input_error", 1),
        ("input_error", 2),
        ("answer_label", "yes"),
        ("score", 1.0),
        ("answer_content", '["é"]'),
    ]
    assert (whole["content"], whole["error"], table["score"].type) == (answers[0], None, "double")
    assert (cut["answer_label"], cut["flags"]) == (None, "schema_mismatch")


def test_an_answer_that_is_not_an_object_is_one_column(written):
    (line,) = written("out.csv", [row('"yes"')], schema={"enum": ["yes", "no"]})
    assert (line["answer"], line["content"]) == ("yes", '"yes"')


def test_a_parquet_column_has_the_narrowest_type_that_loses_nothing(written, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 1)
    given = [
        {"n": 1, "x": 1, "mixed": 1, "long": 2**60 + 1, "on": True},
        {"n": None, "x": 0.5, "mixed": "007", "long": 0.5, "late": {"a": 1}},
        "a note",
    ]
    table = written("out.parquet", [row("a", metadata=metadata) for metadata in given])
    assert {name: table[name].to_pylist() for name in table.column_names[2:9]} == {
        "n": [1, None, None],
        "x": [1.0, 0.5, None],
        "mixed": ["1", "007", None],
        "long": [str(2**60 + 1), "0.5", None],
        "on": [True, None, None],
        "late": [None, '{"a": 1}', None],
        "metadata": [None, None, "a note"],
    }


def test_a_text_completion_reads_like_a_chat(written, served):
    line = {"url": "/v1/completions", "body": {"prompt": "Once upon"}}
    (result,) = served.submit([line]).results()
    assert (result.content, result.body["object"]) == ("Once upon", "text_completion")
    (cells,) = written("out.csv", [line], "--raw")
    assert (cells["content"], cells["raw"]) == ("Once upon", "Once upon<|im_end|>")


def test_the_name_chooses_the_format_and_the_compression(written):
    (line,) = json_lines(gzip.decompress(written("out.jsonl.gz", [row("a")])).decode())
    assert line["custom_id"] == "line-1"
    assert gzip.decompress(written("OUT.TSV.GZ", [row("a")])).startswith(b"\xef\xbb\xbfline\tcus")


def test_a_batch_with_no_results_yet_is_a_table_with_no_lines(client, cli, url):
    batch = client.submit([row("a")], model="m", schema=SCHEMA)
    cli("results", batch.id, "-o", "out.parquet", "--redis", url)
    table = pyarrow.parquet.read_table("out.parquet")
    assert (table.num_rows, table.column_names[2:4]) == (0, ["label", "score"])


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "n", "strict": True, "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        {"$ref": "#/$defs/Answer", "$defs": {"Answer": SCHEMA}},
    ],
)
def test_a_schema_may_come_wrapped(schema):
    overrides = with_schema({}, save("schema.json", "\ufeff" + json.dumps(schema)))
    fields = fields_in(labels_for(overrides))
    assert fields == {"label": "string", "score": "number", "content": "array"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"label": "string"}', "allows any answer"), ("[]", "not a JSON schema"), ("{", "trunc")],
)
def test_a_file_that_is_no_schema_is_refused(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        with_schema({}, save("schema.json", text))
