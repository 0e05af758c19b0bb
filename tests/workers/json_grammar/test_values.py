"""What the grammar holds a model to, and the verdict on what it leaves open."""

import json

import pytest

from batchmill.protocol import Function, Refusal
from batchmill_workers.json_grammar import grammar_of, has_format, without_bounds
from tests.support.grammars import HELLO, accepts, can_write, flags_of, one_field
from tests.support.models import model_named

pytestmark = pytest.mark.slow

NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
NAMED = {"type": "object", "properties": {"n": {"type": "integer"}}}


def text(**rules):
    return {"type": "string", **rules}


@pytest.mark.parametrize(
    ("schema", "allowed", "barred"),
    [
        (text(pattern=r"\S"), ["Paris", ' "a" '], ["", " \n"]),
        (text(pattern=r"^\d{3}$|^none$"), ["123", "none"], ["1234", "123\n", "none!"]),
        (text(pattern=r"^(?!no)[a-z]+\u{1F600}$"), ["yes😀"], ["yes"]),
        (text(pattern="^a+$", minLength=2, maxLength=3), ["aa", "aaa"], ["a", "aaaa"]),
        (text(minLength=2, maxLength=3), ['"\n', "é😀\\"], ['"', 'a"\nb']),
        (text(minLength=2, maxLength=300), ['"a', "a" * 300, "a" * 290 + '"'], ["a", "a" * 301]),
        (
            text(format="date-time"),
            ["2024-02-29T09:30:00", "2024-01-31t09:30:00.5+05:30"],
            ["noon"],
        ),
        (text(format="date"), ["2024-02-29"], ["2024-02-30", "2024-04-31"]),
        (text(format="phone"), ["any"], [1]),
        (
            {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
            [0.1 + 0.2, 1e-07, 1],
            [0, -1, 85],
        ),
        ({"type": "number", "minimum": 0, "maximum": 5, "multipleOf": 0.5}, [3, 3.0, 3.5], [3.2]),
        ({"type": "integer", "multipleOf": 7}, [0, -14, 7 * 10**30], [8]),
        ({"items": {"enum": [1, 2]}, "uniqueItems": True}, [[2, 1]], [[1, 2, 1]]),
        (
            {"prefixItems": [text(), {"const": 1}], "type": "array"},
            [[], ["a"], ["a", 1, {}]],
            [[1]],
        ),
        (NODE, [{"next": {"next": None}}, {}], [{"next": 1}]),
        (NAMED, [{"n": 1}], [{"n": 1, "more": 2}]),
        (NAMED | {"additionalProperties": True}, [{"n": 1, "no": ""}, {"": 1}], [{"n": "1"}]),
        (NAMED | {"required": ["m"]}, [{"n": 1, "m": []}], [{"n": 1}]),
        (NAMED | {"dependentRequired": {"n": ["m"]}}, [{"n": 1, "m": 2}], [[]]),
        ({"allOf": [NAMED, {"properties": {"m": text()}}]}, [{"n": 1, "m": ""}], [{"m": 1}]),
        ({"type": "object", "minProperties": 1}, [{"a": {"b": []}}], [{}]),
    ],
)
def test_a_keyword_means_what_json_schema_says(schema, allowed, barred):
    grammar = grammar_of(schema)
    found = [v for v in (*allowed, *barred) if accepts(grammar, json.dumps(v, ensure_ascii=False))]
    assert found == allowed


def test_large_classes_in_many_states_stay_a_small_grammar():
    grammar = grammar_of(text(pattern=r"^[\w ]+$", maxLength=255))
    assert (accepts(grammar, '"Zoë 1"'), accepts(grammar, '"a!"')) == (True, False)
    assert len(grammar) < 100_000


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:60Z", "24:00:00"),
        ("duration", "P1DT0.5S", "PT"),
        ("decimal", "-1200.50", "1,200"),
        ("email", "zoë.o'neil+a@mill.example", "<ann@mill.example>,"),
        ("uri", "https://mill.example/a%20b?c=é", "https://mill.example/%zz"),
        ("hostname", "a-b.example", "a" * 64),
        ("ipv6", "::ffff:127.0.0.1", "1:2"),
    ],
)
def test_a_format_is_checked(name, good, bad):
    assert (has_format(good, name), has_format(bad, name)) == (True, False)
    assert can_write(one_field("x", text(format=name)), {"x": good})


def test_a_multiple_is_exact():
    request = one_field("x", {"type": "number", "multipleOf": 0.01})
    assert [flags_of(request, {"x": x}) for x in (1e22, 0.07, 0.075)] == [
        [],
        [],
        ["schema_mismatch"],
    ]


def test_a_malformed_pattern_is_refused():
    with pytest.raises(Refusal, match="is malformed"):
        can_write(one_field("x", text(pattern="(a")), {})


OLD_TAG = {"structures": [{"begin": "<", "schema": NAMED, "end": ">"}], "triggers": ["<"]}


@pytest.mark.parametrize(
    ("fields", "form"),
    [
        ({"response_format": {"type": "json_object"}}, "{}"),
        ({"structured_outputs": {"json": {"type": "object"}}}, "{}"),
        ({"structured_outputs": {"structural_tag": json.dumps(OLD_TAG)}}, "<{}>"),
    ],
)
def test_white_space_is_bounded_however_json_is_asked_for(fields, form):
    answers = (form.format(f'{{"n":{" " * spaces}1}}') for spaces in (8, 65))
    assert [can_write({"messages": HELLO} | fields, each) for each in answers] == [True, False]


def test_arguments_in_tags_lose_their_bounds_and_keep_fields_of_such_names():
    schema = {"properties": {"pattern": text(pattern="a", default={"format": 1})}}
    assert without_bounds(schema) == {"properties": {"pattern": text(default={"format": 1})}}


@pytest.mark.parametrize(("value", "allowed"), [("x", True), ("null", True), ("z", False)])
def test_a_tagged_argument_can_be_any_of_its_values(value, allowed):
    from batchmill_workers.engines.vllm_engine.internals import grammar_accepts

    schema = {"properties": {"a": {"anyOf": [text(enum=["x", "y"]), {"type": "null"}]}}}
    grammar = model_named("qwen3-coder").tool_format.grammar([Function("f", None, schema)], False)
    argument = f"<parameter=a>\n{value}\n</parameter>"
    call = f"<tool_call>\n<function=f>\n{argument}\n</function>\n</tool_call>"
    assert grammar_accepts(grammar, call) == allowed
