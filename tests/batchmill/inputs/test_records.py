import json

import pytest

from batchmill import InvalidInput
from batchmill.inputs.cells import MAX_COLUMNS
from batchmill.protocol.requests.limits import MAX_OBJECTS
from tests.support.files import columns, prompts, save, taken


@pytest.mark.parametrize(("name", "form"), [("in.jsonl", "%s"), ("in.json", "[%s]")])
def test_a_nan_cell_is_an_empty_one(name, form):
    save(name, form % '{"text": "NaN", "score": NaN, "price": 1.10}')
    assert prompts(name, "{{ text }} [{{ score }}] {{ price }}") == ["NaN [] 1.10"]
    assert columns(name) == [{"text": "NaN", "score": None, "price": 1.1}]


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize(
    ("more", "template", "cause"),
    [
        ({"n": [[]] * MAX_OBJECTS}, "{{ text }}", "over 500,000"),
        (dict.fromkeys(map(str, range(MAX_COLUMNS))), "{{ text }}", "over 100,000 columns"),
        ({"n": 10**12}, "{{ text * n }}", "characters"),
        ({"n": [0] * 9999, "text": "x" * 9**7}, "{% for _ in n %}{{ text }}{% endfor %}", "char"),
        ({"text": "x" * 9999}, "{{ {'b': 1}[text] }}", "the template fails"),
    ],
    ids=["lists", "columns", "product", "loop", "quoted"],
)
def test_a_record_past_a_limit_costs_only_itself(more, template, cause, in_file):
    records = [
        {"id": "a", "text": "a"} | more,
        {"id": "b", "text": "b", "n": 1 if "*" in template else [1]},
    ]
    source = save("in.jsonl", "\n".join(map(json.dumps, records))) if in_file else records
    (first, past), (_, last) = taken(source, template, id_column="id")
    assert (first.custom_id, last.refusal) == ("a", None)
    assert cause in str(past.refusal)
    assert len(str(past.refusal)) < 400


def test_whole_columns_past_a_limit_are_still_named_as_such():
    save("in.json", json.dumps({"text": dict.fromkeys(range(MAX_OBJECTS), "a")}))
    with pytest.raises(InvalidInput, match='orient="records"'):
        prompts("in.json")
