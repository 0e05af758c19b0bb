import json

import pytest
from structlog.testing import capture_logs

from batchmill_workers.finish import matching, message
from batchmill_workers.limits import Budget, budget, quickly
from tests.support.models import CALL, NORTH, TIDES

ENDLESS = "a" * 99 + "!"
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}


def fits(value, schema, budget):
    return matching.mismatch_of(value, schema, budget) is None


def offering(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"a": {"pattern": "^(a+)+$"}}}, {"a": ENDLESS}),
        ({"properties": {"a": {"pattern": "^(a|aa)+$"}}}, {"a": ENDLESS}),
        ({"patternProperties": {"^(a|aa)+$": {}}}, {ENDLESS: 1}),
        ({"properties": {"a": DRAFT_7 | {"pattern": "^(a+)+$"}}}, {"a": ENDLESS}),
        (DRAFT_7 | {"pattern": "^(a+)+$", "properties": {"a": {"$ref": "#"}}}, {"a": ENDLESS}),
        ({"properties": {"a": {"pattern": "((a{1000}){1000}){1000}"}}}, {"a": "b"}),
        ({"$defs": DOUBLING | {"d40": {}}, "$ref": "#/$defs/d0"}, {}),
    ],
)
async def test_a_check_that_would_never_end_flags_the_call_and_keeps_it(
    parrot, monkeypatch, schema, arguments
):
    engine = await parrot()
    call = f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>"
    with monkeypatch.context() as patch:
        patch.setattr(message, "FINISH_SECONDS", 0.3)
        result = await engine.ask(call, tools=offering(schema))
    assert (result["calls"], result["flags"]) == ([("f", arguments)], ["schema_mismatch"])
    result = await engine.ask(CALL, tools=[TIDES])
    assert (result["calls"], result["flags"]) == ([NORTH], [])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{Lu}"}, "Ærø", "ærø"),
        (json.dumps({"pattern": "^a"}).replace("p", r"\u0070"), "ab", "ba"),
        ({"patternProperties": {"^n": {"type": "integer"}}}, {"n1": 1}, {"n1": "1"}),
        (DRAFT_7 | {"items": [{"pattern": "^a"}, {"$ref": "#"}]}, ["a", ["a"]], ["a", ["b"]]),
        ({"pattern": "^a", "default": {"pattern": "("}}, "a", "b"),
    ],
)
def test_patterns_match_alike_in_this_process_and_in_a_child(monkeypatch, schema, good, bad):
    monkeypatch.setattr(budget, "QUICK_SECONDS", 60)

    def answers():
        return [fits(value, schema, Budget(60)) for value in (good, bad)]

    assert answers() == [True, False]
    assert quickly(answers) == [True, False]


def test_a_check_that_raises_is_logged_once_for_its_schema():
    schema = {"$ref": "#/" + "nowhere" * 1000}
    with capture_logs() as logs:
        assert [fits(1, schema, Budget(60)) for _ in range(3)] == [False] * 3
    (entry,) = logs
    assert entry["event"] == "schema_match_failed"
    assert "PointerToNowhere" in entry["cause"]
    assert len(str(entry)) < 500


@pytest.mark.parametrize(
    ("items", "unique"),
    [
        ([1, True, "1", "True", [1], {"1": 1}, 0, False, None, [], {}, 1.5], True),
        ([{"at": n} for n in range(20_000)], True),
        ([[1, 2], [2, 1]], True),
        ([1, 1.0], False),
        ([{"a": [0], "b": 2}, {"b": 2, "a": [-0.0]}], False),
        ("aa", True),
    ],
)
def test_unique_items_are_told_apart_as_json_values_however_many(items, unique):
    assert fits(items, {"uniqueItems": True}, Budget(10)) == unique
    assert fits(items, {"uniqueItems": False}, Budget(10))
