"""Results as CSV and Parquet. The simulated engine's answer is its prompt."""

from pathlib import Path

import msgspec
import pyarrow.parquet

from batchmill.inputs import AnswerColumns
from batchmill.outputs import ResultWriter
from batchmill.processes import ProcessPool
from batchmill.protocol import Completion, RawChoice, Row, Usage, facets_of, record_for
from tests.support.files import SCHEMA, read_csv, save
from tests.support.queue import row


def test_a_table_has_a_line_for_each_choice_and_for_each_failed_row(written):
    save("in.csv", 'id,text\n007,"one\ntwo three"\n008,a,b\n')
    options = {"prompt": "{{ text }}", "id_column": "id", "overrides": {"n": 2, "max_tokens": 3}}
    first, second, failed = lines = written("out.csv", "in.csv", **options)
    assert first == {
        "line": "2", "custom_id": "007", "id": "007", "text": "one\ntwo three", "choice": "0",
        "content": "one\ntwo", "reasoning": "", "tool_calls": "", "finish_reason": "length",
        "flags": "truncated", "error": "", "error_code": "",
        "prompt_tokens": str(written.usage.prompt_tokens), "cached_tokens": "3",
        "completion_tokens": "3", "reasoning_tokens": "0", "shared_answer": "",
    }  # fmt: skip
    assert second == first | {"choice": "1", "prompt_tokens": "0", "cached_tokens": "0"}
    assert (failed["id"], failed["choice"], failed["error_code"]) == ("008", "", "invalid_request")
    assert failed["error"].startswith("line 4: the row has 3 cells")
    total = sum(int(line["completion_tokens"] or 0) for line in lines)
    assert total == written.usage.completion_tokens


def test_shards_whose_headers_differ_in_case_share_their_columns(written):
    save("part-1.csv", "text,n\na,1\n")
    save("part-2.csv", "N,Text,n\n2,b,3\n")
    lines = written("out.csv", "part-*.csv", prompt="{{ text }}")
    assert [[line[name] for name in ("file", "text", "n", "N")] for line in lines] == [
        ["part-1.csv", "a", "1", ""],
        ["part-2.csv", "b", "3", "2"],
    ]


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
        ("answer_content", ["é"]),
    ]
    assert (whole["content"], whole["error"], table["score"].type) == (answers[0], None, "double")
    assert (cut["answer_label"], cut["flags"]) == (None, "schema_mismatch")


def test_an_answer_that_is_not_an_object_is_one_column(written):
    (line,) = written("out.csv", [row('"yes"')], schema={"enum": ["yes", "no"]})
    assert (line["answer"], line["content"]) == ("yes", '"yes"')


def test_a_text_completion_reads_like_a_chat(written, served):
    line = {"url": "/v1/completions", "body": {"prompt": "Once upon"}}
    (result,) = served.submit([line]).results()
    assert (result.content, result.body["object"]) == ("Once upon", "text_completion")
    (cells,) = written("out.csv", [line], "--raw")
    assert (cells["content"], cells["raw"]) == ("Once upon", "Once upon<|im_end|>")


def test_a_batch_with_no_results_yet_is_a_table_with_no_lines(client, cli, url):
    batch = client.submit([row("a")], model="m", schema=SCHEMA)
    cli("results", batch.id, "-o", "out.parquet", "--redis", url)
    table = pyarrow.parquet.read_table("out.parquet")
    assert (table.num_rows, table.column_names[2:4]) == (0, ["label", "score"])


def test_discarded_tokens_are_in_the_column_and_not_in_the_answers_length():
    choice = {"index": 0, "message": {"content": "x"}, "finish_reason": "stop", "flags": []}
    body = msgspec.json.encode({"choices": [choice]})
    completion = Completion(body, Usage(5, 0, 40), raw=(RawChoice([1] * 10, "x", "stop"),))
    result = record_for(Row(0, 1, "a", b"{}"), completion, 1)
    writer = ResultWriter(Path("out.csv"), AnswerColumns())
    writer.write([[writer.render(result)]], ProcessPool(0))
    assert [line["completion_tokens"] for line in read_csv("out.csv")] == ["40"]
    assert "tokens:8" in facets_of(result)
