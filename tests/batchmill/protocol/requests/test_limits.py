import json
import tracemalloc

import pytest

from batchmill.protocol.requests.limits import (
    MAX_DEPTH,
    MAX_OBJECTS,
    MAX_ROW_CHARACTERS,
    MAX_VALUES,
)
from batchmill.protocol.requests.rows import parse_row
from tests.support.files import said


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("form", [dict, json.dumps], ids=["mapping", "line"])
@pytest.mark.parametrize(
    ("metadata", "most", "cause"),
    [
        # The rest of the row has 6 objects, and 3 values.
        (lambda n: [[]] * n, MAX_OBJECTS - 7, "over 500,000 strings, lists and objects"),
        (lambda n: [""] * n, MAX_OBJECTS - 7, "over 500,000 strings, lists and objects"),
        (lambda n: [0] * n, MAX_VALUES - 3, "over 2,000,000 values"),
        (nested, MAX_DEPTH - 1, "more than 128 levels"),
    ],
    ids=["lists", "strings", "numbers", "depth"],
)
def test_a_row_at_a_limit_runs_and_one_past_it_keeps_its_id(form, metadata, most, cause):
    def parsed(size):
        return parse_row(form({"custom_id": "a", "prompt": "x", "metadata": metadata(size)}), {})

    assert parsed(most).refusal is None
    past = parsed(most + 1)
    assert (past.custom_id, past.metadata) == ("a", b"null")
    assert cause in str(past.refusal)


def test_brackets_commas_and_quotes_in_text_count_for_nothing():
    assert parse_row({"prompt": '[{,"\\' * MAX_VALUES}, {}).refusal is None


@pytest.mark.parametrize(
    "line",
    [
        '{"prompt": "x", "metadata": %s}',
        '{"messages": "%s"}',
        '{"tools": [{"function": {"parameters": "%s"}}]}',
        '{"conversations": [{"from": "function_call", "value": "%s"}, '
        '{"from": "user", "value": ""}]}',
    ],
    ids=["row", "column", "schema", "call"],
)
def test_lists_past_the_limit_are_never_built(line):
    line %= "[" + "[]," * 3 * MAX_OBJECTS + "[]]"
    tracemalloc.start()
    refusal = parse_row(line, {}).refusal
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (refusal.status, refusal.__traceback__) == (413, None)
    assert peak < 12 * len(line)  # as lists, it takes over 20 times its length


def test_a_programs_row_is_measured_before_it_is_written():
    circle = []
    circle.append(circle)
    assert "levels deep" in str(parse_row({"metadata": circle}, {}).refusal)
    same = ["x" * MAX_ROW_CHARACTERS] * 100_000
    assert "characters" in str(parse_row({"metadata": same}, {}).refusal)


LONG = "x" * 100_000


@pytest.mark.parametrize(
    "row",
    [
        {LONG: 1},
        {"body": {}, LONG: 1},
        {"body": {}, "url": LONG},
        {"messages": [said(LONG, "")]},
        {"messages": [said("user", "") | {LONG: 1}]},
        {"messages": [said("user", [{"type": LONG}])]},
        {"prompt": "x", "logit_bias": {LONG: 1}},
    ],
    ids=range(7),
)
def test_an_error_quotes_only_the_start_of_a_users_text(row):
    refusal = parse_row(row, {}).refusal
    assert 0 < len(str(refusal)) < 300
    assert len(refusal.param) < 300
