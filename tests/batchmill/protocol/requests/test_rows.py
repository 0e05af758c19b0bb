"""Input rows, good and bad, through submit and back out as results."""

import json

import pytest

from batchmill.protocol.results.result import output_line
from tests.support.queue import ENVELOPE, GOOD, row, write_rows


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"messages": [', "one whole JSON object"),
        ("[1, 2]", "got `array`"),
        (GOOD + GOOD, "trailing characters"),
        ("[" * 100_000, "nested more than 128"),
        (row("x", metadata=json.loads("[" * 200 + "]" * 200)), "nested more than 128"),
        (row("x" * (33 << 20)), "over 33,554,432 characters"),
        (row("x", n=10**6), "`n`"),
        (row("x", stop=["s"] * 10**4), "`stop`"),
        (row("x", custom_id="first"), "already the id of line 1"),
        (row("x", custom_id=["a"]), "`custom_id` must be a string"),
        (row("x", temprature=0), "did you mean `temperature`"),
        (row("x", max_tokens="many"), "`max_tokens`"),
        (row("x", model="other"), "it knows 'alias', 'm'"),
        (row("long " * 3000), "tokens"),
        (row("\ud800"), "lone surrogate"),
        ({"custom_id": "only"}, "`messages` is missing"),
        (ENVELOPE | {"url": "/v1/moderations"}, "`url` must be '/v1/chat/completions'"),
        (ENVELOPE | {"url": "/v1/completions"}, "the body has no `prompt`"),
        (ENVELOPE | {"body": {"prompt": "x"}}, "the body has `prompt`"),
        (ENVELOPE | {"temperature": 0}, "unknown field `temperature` beside `body`"),
        (ENVELOPE | {"body": "text"}, "`body` must be a JSON object"),
        (ENVELOPE | {"metadata": 1, "body": row("x", metadata=2)}, "keep one"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "row",
)
def test_a_bad_row_costs_only_itself(served, tmp_path, bad, cause):
    path = write_rows(tmp_path / "in.jsonl", [row("a", custom_id="first"), "", bad, row("b")])
    first, middle, last = served.submit(path).results()
    assert (first.content, last.content, last.custom_id) == ("a", "b", "line-4")
    assert middle.error.message.startswith("line 3: ")
    assert cause in middle.error.message
    assert 400 <= middle.error.status_code < 500
    assert middle.custom_id != "first"


def test_python_values_that_json_lacks_are_refused_not_converted(served):
    results = served.submit([row(b"bytes"), row("x", temperature=float("inf")), 5]).results()
    assert [r.error.status_code for r in results] == [400, 400, 400]


def test_metadata_comes_back_byte_for_byte_even_with_an_error(served):
    metadata = '{"z": 1.10, "a": [], "big": 123456789012345678901234567890}'
    lines = [GOOD[:-1] + f', "metadata": {metadata}}}', f'{{"metadata": {metadata}, "n": 0}}']
    records = [
        record
        for page in served._thread.iterate(served.submit(lines)._inner._ordered(True, None))
        for record in page
    ]
    assert [metadata.encode() in output_line(record) for record in records] == [True, True]
    assert [record.error is None for record in records] == [True, False]
