import enum
import json
from dataclasses import dataclass

import pytest

from batchmill import InvalidInput
from batchmill.inputs import columns_in, labels_for, with_schema
from tests.support.files import SCHEMA, save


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
    labels = labels_for(overrides)
    assert columns_in(labels).kinds == {"label": "string", "score": "number", "content": [None]}
    as_released = columns_in({"fields": '{"label": "string", "score": "number", "content": ""}'})
    assert as_released.kinds == {"label": "string", "score": "number", "content": None}


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"label": "string"}', "allows any answer"), ("[]", "not a JSON schema"), ("{", "trunc")],
)
def test_a_file_that_is_no_schema_is_refused(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        with_schema({}, save("schema.json", text))


@dataclass
class Tree:
    name: str = ""
    below: "list[Tree] | None" = None


def test_every_field_of_a_class_is_required_and_it_may_hold_itself():
    overrides = with_schema({}, Tree)
    (tree,) = overrides["response_format"]["json_schema"]["schema"]["$defs"].values()
    assert tree["required"] == ["name", "below"]
    assert columns_in(labels_for(overrides)).kinds["below"] == [{"name": "string", "below": None}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": Tree()}, "an instance of Tree"),
        ({"schema": InvalidInput}, "InvalidInput gives no JSON schema"),
        ({"schema": Tree, "confidence": True}, "the schema has none"),
        ({"schema": Tree, "choices": ["a", "b"]}, "not both"),
        ({"choices": "a,b"}, "two or more"),
        ({"choices": ["a", "a"]}, "two or more"),
        ({"choices": ["a", "b", ""]}, "none is empty"),
    ],
)
def test_a_form_that_cannot_be_asked_for_is_refused(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        with_schema({}, **{"schema": None} | options)


@pytest.mark.parametrize("choices", [enum.Enum("E", {"X": "a", "Y": "b"}, type=str), {"b", "a"}])
def test_choices_can_be_an_enum_or_a_set(choices):
    assert with_schema({}, None, choices)["structured_outputs"] == {"choice": ["a", "b"]}
