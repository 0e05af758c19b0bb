"""Templates, and the records that fill them."""

import json
from datetime import date

import numpy as np
import pytest

from batchmill import InvalidInput
from tests.support.files import columns, prompts, save, taken


def test_a_cells_text_is_never_evaluated():
    texts = ["{{ 7 * 7 }}", "{% raise %}", "<b> & 'é' \\n {0} %s"]
    assert prompts([{"text": text} for text in texts]) == texts


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ price }} {{ on }} [{{ nil }}{{ nil | trim }}]\n", "1.10 true []\n"),
        ("{{ tags }} {{ tags | join('+') }} {{ tags | tojson }}", '["é", "<"] é+< ["é", "<"]'),
        ("{{ order.items }} {{ row.range }} {{ range }}", "2 far far"),
        ("{{ note | default('-') }}{% if more is defined %}!{% endif %}{{ range }}", "-far"),
        ("{% for name, _ in row.items() %}{{ name[0] }}{% endfor %}", "pontor"),
    ],
)
def test_json_values_print_as_they_were_typed(template, expected):
    line = '{"price": 1.10, "on": true, "nil": null, "tags": ["é", "<"], "order": {"items": 2}, '
    line += '"range": "far"}'
    assert prompts(save("in.jsonl", line), template) == [expected]
    assert taken("in.jsonl", template)[0][0].metadata == line.encode()


def test_a_system_message_is_a_template_too():
    ((row, _),) = taken([{"text": "a", "tongue": "Welsh"}], system="Use {{ tongue }}.")
    assert json.loads(row.body)["messages"] == [
        {"role": "system", "content": "Use Welsh."},
        {"role": "user", "content": "a"},
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "{{ txet }}"}, "no column `txet`; the columns are 'text', 'n'"),
        ({"prompt": "{% if n %}{{ row['a b'] }}{% endif %}"}, "no column `a b`"),
        ({"prompt": "{{ namespace }}"}, "no column `namespace`"),
        ({"system": "{{ role }}"}, "no column `role`"),
        ({"id_column": "key"}, "no column `key`"),
        ({"prompt": "Summarise: {text}"}, "names no column"),
        ({"prompt": "{{ Product name }}"}, "is {{ product_name }} or"),
        ({"prompt": "{{ text | shout }}"}, "No filter named 'shout'"),
        ({"prompt": None, "system": "Be brief."}, "`system` needs `prompt`"),
        ({"encoding": "ansi-ish"}, "no text encoding called"),
    ],
)
def test_a_mistake_in_the_options_stops_the_whole_input(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        prompts(save("in.jsonl", '{"text": "a", "n": 0}\n'), **options)


@pytest.mark.parametrize(
    "template",
    ["{{ text.__class__ }}", "{% include text %}", "{{ row.clear() }}", "{{ text.upper }}"],
)
def test_a_template_reaches_only_the_rows_values(template):
    ((line, cause),) = prompts([{"text": "in.jsonl"}], template)
    assert (line, cause[:18]) == (1, "the template fails")


def test_a_bad_record_costs_only_itself_and_keeps_its_columns():
    lines = ['{"other": 1}', "{oops", "[1]", '{"text": " "}', "", '{"TEXT": "fine"}']
    *bad, good = prompts(save("in.jsonl", "\n".join(lines)))
    causes = ("no column `text`", "whole JSON object", "must be an object", "is empty in 'text'")
    assert [cause in why for cause, (_, why) in zip(causes, bad, strict=True)] == [True] * 4
    assert (good, columns("in.jsonl")[0]) == ("fine", {"other": 1})


def test_a_line_of_totals_is_not_asked_about():
    save("in.csv", "id,name,text,price\n1,kettle,,4\nTotal,,,4\n")
    assert prompts("in.csv", "Judge {{ name }}: {{ text }}") == [
        "Judge kettle: ",
        (3, "the row is empty in 'name', 'text'"),
    ]
    assert prompts("in.csv", "{{ text }}{{ id | default('') }}") == ["1", "Total"]


def test_records_with_no_prompt_are_told_to_have_one():
    notes = []
    prompts(save("in.jsonl", '{"text": "a"}'), None, tell=notes.append)
    assert notes == ["in.jsonl does not start with a request; for records, give `prompt`"]


def test_a_programs_records_may_hold_what_a_dataframe_gives():
    records = [
        {"id": 7.0, "text": np.array([1, 2]), "day": date(2026, 1, 2), "n": np.int64(3)},
        {"id": float("nan"), "text": "b"},
        {"id": 9, "text": object()},
    ]
    assert columns(records)[0] == {"id": 7, "text": [1, 2], "day": "2026-01-02", "n": 3}
    assert [row.custom_id for row, _ in taken(records[:2], id_column="id")] == ["7", "line-2"]
    assert "not a JSON value" in prompts(records)[2][1]
