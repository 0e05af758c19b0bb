import copy
import random

import pytest

from batchmill.protocol.requests.providers.foreign import MAX_TRANSLATED
from batchmill.protocol.requests.rows import parse_row
from tests.support.files import PORT, TIDE, called, said

USE = {"type": "tool_use", "id": "t", "name": "tide", "input": {}}
LINES = [
    {
        "custom_id": "a",
        "params": {
            "messages": [
                said("assistant", [USE]),
                said("user", [{"type": "tool_result", "tool_use_id": "t", "content": "14"}]),
            ],
            "tools": [{"name": "tide", "input_schema": PORT}],
            "tool_choice": {"type": "tool", "name": "tide"},
        },
    },
    {
        "key": "a",
        "request": {
            "model": "models/m",
            "contents": [{"role": "model", "parts": [{"functionCall": {"name": "tide"}}]}, "Hi"],
            "tools": [{"functionDeclarations": [{"name": "tide", "parameters": PORT}]}],
            "toolConfig": {"functionCallingConfig": {"allowedFunctionNames": ["tide"]}},
            "generationConfig": {
                "responseMimeType": "text/x.enum",
                "responseSchema": {"type": "STRING", "enum": ["a"], "propertyOrdering": ["a"]},
                "thinkingConfig": {"thinkingBudget": 0},
            },
        },
    },
    {
        "recordId": "a",
        "modelInput": {
            "messages": [said("user", [{"text": "Hi"}])],
            "toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": PORT}}}]},
        },
    },
    {"id": "a", "conversations": [{"from": "human", "value": "Hi"}], "tools": [TIDE], "x": 1},
    {
        "custom_id": "a",
        "messages": [
            said("assistant", [{"type": "refusal", "refusal": "No."}], tool_calls=[called("c")]),
            said("assistant", "Hi", thinking_blocks=[{"thinking": "Hm."}]),
        ],
        "tools": [TIDE],
    },
]
ODD = [None, 0, 1.5, True, "", "x" * 5000, "[", '{"a": 1}', [], [[]], [1], {}, {"x" * 5000: {}}]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_any_wrong_value_costs_a_short_refusal_and_keeps_the_id(line):
    assert parse_row(line, {}).refusal is None
    chance = random.Random(0)
    for _ in range(1000):
        changed = copy.deepcopy(line)
        holder, key = chance.choice(list(places(changed))[1:])
        holder[key] = chance.choice(ODD)
        parsed = parse_row(changed, {})
        assert len(str(parsed.refusal)) < 600
        if parsed.custom_id != "a":  # then nothing tells whose line it is
            assert holder is changed


def test_a_line_of_too_many_objects_is_refused():
    parsed = parse_row({"key": "a", "request": {"contents": ["a"] * MAX_TRANSLATED}}, {})
    assert (parsed.custom_id, parsed.refusal.status) == ("a", 413)


def test_a_field_beside_the_request_is_refused_by_name():
    assert parse_row(LINES[0] | {"temperature": 0}, {}).refusal.param == "temperature"


@pytest.mark.parametrize(
    ("url", "body"), [("/chat/completions", {"messages": ["x"]}), ("/completions", {"prompt": "x"})]
)
def test_azures_urls_have_no_version(url, body):
    assert parse_row({"url": url, "body": body}, {}).url == f"/v1{url}"
