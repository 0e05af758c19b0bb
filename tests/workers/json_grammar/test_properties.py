"""The grammar bars no valid answer, and no invalid one gets through unflagged."""

import json
import math
import random
from fractions import Fraction

import jsonschema
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from batchmill_workers.json_grammar import BadSchema, grammar_of
from tests.support.grammars import accepts, can_write, flags_of
from tests.support.properties import seeded

pytestmark = pytest.mark.slow

PATTERNS = [
    *(r"\S", "^https?://", r"^[A-Z]{2}-\d{3,5}$", r"\.$", '"', r"^[^\\]*$", r"^(ab|c)+$", "é"),
    *(
        r"^[a-zé]+( [a-zé]+){0,3}$",
        r"^a|b$",
        r"\bmill\b",
        r"^.{2,400}$",
        r"(?i)^yes",
        r"^[\t\n]x?$",
    ),
]
NAMES = st.sampled_from(["a", "ab", "b", "é", 'q"', "type", "$ref", ""])
BOUNDS = st.integers(-1200, 1200) | st.sampled_from([0, 1, -1, 2**64, -(2**70), 10**25])
FRACTIONS = BOUNDS | st.sampled_from([0.1, 0.7, -0.25, 99.995, 1e-7, 1e300]) | st.floats(-3, 3)
PLAIN = st.none() | st.booleans() | FRACTIONS | st.text(max_size=3)
JSON = st.recursive(
    PLAIN,
    lambda each: st.lists(each, max_size=2) | st.dictionaries(NAMES, each, max_size=2),
    max_leaves=4,
)


def of_type(name, **optional):
    return st.fixed_dictionaries({"type": st.just(name)}, optional=optional)


def limits(values):
    return dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), values)


def counts(name, most):
    return {f"min{name}": st.integers(0, 2), f"max{name}": st.sampled_from(most)}


@st.composite
def objects(draw, inner):
    fields = draw(st.dictionaries(NAMES, inner, max_size=3))
    schema = {"type": "object", "properties": fields}
    schema["required"] = [name for name in fields if draw(st.booleans())]
    schema["additionalProperties"] = draw(st.booleans() | inner)
    patterned = st.fixed_dictionaries({"^x": inner})
    more = {"patternProperties": patterned, **counts("Properties", [2, 3])}
    return schema | draw(st.fixed_dictionaries({}, optional=more))


SCALARS = st.one_of(
    of_type("string", **counts("Length", [2, 3, 40, 300])),
    of_type("string", pattern=st.sampled_from(PATTERNS), maxLength=st.just(60)),
    of_type(
        "string", format=st.sampled_from(["date", "time", "date-time", "email", "ipv4", "ipv6"])
    ),
    of_type("integer", **limits(BOUNDS), multipleOf=st.sampled_from([2, 7, 1000])),
    of_type("number", **limits(FRACTIONS)),
    st.fixed_dictionaries({"enum": st.lists(JSON, min_size=1, max_size=3, unique_by=repr)}),
    st.sampled_from([{"type": "boolean"}, {"type": ["integer", "null"]}, {}, {"minimum": 3}]),
)
SCHEMAS = st.recursive(
    SCALARS,
    lambda inner: st.one_of(
        objects(inner),
        of_type("array", items=inner, uniqueItems=st.booleans(), **counts("Items", [2, 3, 200])),
        of_type(
            "array",
            items=st.lists(inner, min_size=1, max_size=2),
            additionalItems=inner | st.booleans(),
        ),
        st.sampled_from(["anyOf", "oneOf"]).flatmap(
            lambda word: st.fixed_dictionaries({word: st.lists(inner, min_size=1, max_size=2)})
        ),
        st.fixed_dictionaries(
            {"allOf": st.lists(SCALARS.filter(lambda s: "format" not in s), min_size=2, max_size=2)}
        ),
    ),
    max_leaves=5,
)
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def is_valid(value, schema):
    return jsonschema.Draft7Validator(schema).is_valid(value)


def in_order(value, schema):
    """The same value, with its keys in the schema's order."""
    if not isinstance(schema, dict):
        return value
    for listed in schema.get("enum", ()):
        if is_valid(value, {"const": listed}):
            return listed
    for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        if is_valid(value, branch):
            return in_order(value, branch)
    for branch in schema.get("allOf", ()):
        if "enum" in branch:
            return in_order(value, branch)
    if isinstance(value, list):
        items, rest = schema.get("items", {}), schema.get("additionalItems")
        each = [*items, *[rest] * len(value)] if isinstance(items, list) else [items] * len(value)
        return list(map(in_order, value, each))
    if isinstance(value, dict):
        fields, patterned = schema.get("properties", {}), schema.get("patternProperties")
        other = schema.get("additionalProperties")
        names = [name for name in (fields | value) if name in value]
        return {
            n: in_order(
                value[n], fields.get(n, patterned["^x"] if patterned and n[:1] == "x" else other)
            )
            for n in names
        }
    return value


def request_with(schema):
    return {
        "messages": [{"role": "user", "content": "Hi"}],
        "structured_outputs": {"json": DRAFT_7 | schema},
        "show_schema": True,
        "sanitize": False,
    }


def has_answers(schema):
    try:
        return bool(grammar_of(DRAFT_7 | schema))
    except BadSchema:
        return False


@seeded(250)
@given(SCHEMAS, st.data())
def test_the_engines_grammar_accepts_every_valid_answer(schema, data):
    value = in_order(data.draw(from_schema(DRAFT_7 | schema)), schema)
    # Python's `$` also matches before a last newline, and JSON Schema's does not.
    assume('\\n"' not in (text := json.dumps(value, ensure_ascii=False)) or "$" not in repr(schema))
    assert can_write(request_with(schema), text)
    assert can_write(request_with(schema), json.dumps(value, ensure_ascii=False, indent=2))
    assert "schema_mismatch" not in flags_of(request_with(schema), value)


@seeded(250)
@given(SCHEMAS, st.data())
def test_no_invalid_answer_goes_unflagged(schema, data):
    nearly = {key: value for key, value in schema.items() if data.draw(st.booleans())}
    value = data.draw(from_schema(DRAFT_7 | nearly) | JSON)
    assume(not is_valid(value, schema))
    assert "schema_mismatch" in flags_of(request_with(schema), value)


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_written_out_is_allowed_exactly_within_its_bounds(kind):
    draw = random.Random(kind)

    def number():
        return (
            round(
                draw.choice([-1, 1, 1]) * draw.random() * 10 ** draw.randint(0, 4),
                draw.randint(0, 3),
            )
            + 0
        )

    for _ in range(120):
        low, high = sorted([number(), number()])
        bounds = {draw.choice(["minimum", "exclusiveMinimum"]): low}
        bounds[draw.choice(["maximum", "exclusiveMaximum"])] = high
        schema = {"type": kind} | dict(draw.sample(sorted(bounds.items()), draw.choice([1, 2, 2])))
        near = [
            Fraction(str(at)) + Fraction(step, 1000)
            for at in (low, high)
            for step in (-1000, -1, 0, 1, 1000)
        ]
        values = [*map(float, near), *(number() for _ in range(10)), 0]
        values = [math.floor(v) for v in values] if kind == "integer" else values
        grammar = grammar_of(schema) if has_answers(schema) else None
        for value in values:
            # Below 10, a digit that could start 8e-05 may also stand alone, and is then flagged.
            may_be_flagged = (
                kind == "number"
                and 1 <= abs(value) < 10
                and max(-low, high)
                and min(abs(low), abs(high)) < 10
            )
            allowed = bool(grammar) and accepts(grammar, json.dumps(value))
            assert allowed == is_valid(value, schema) or (allowed and may_be_flagged), (
                schema,
                value,
            )
