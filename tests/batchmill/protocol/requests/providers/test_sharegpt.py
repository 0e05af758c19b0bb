import json

import pytest

from batchmill.protocol.requests.rows import parse_row
from tests.support.files import TIDE, called, refused, request_in, said


def talk(*turns, **more):
    pairs = [turn.split(": ", 1) for turn in turns]
    return {"conversations": [{"from": who, "value": what} for who, what in pairs], **more}


def test_the_last_answer_and_other_columns_become_metadata():
    parsed = parse_row(talk("human: Hi", "gpt: Hello.", id=3, source="web", metadata={"a": 1}), {})
    assert (parsed.custom_id, json.loads(parsed.body)) == ("3", {"messages": [said("user", "Hi")]})
    assert json.loads(parsed.metadata) == {"a": 1, "source": "web", "reference": "Hello."}


def test_a_conversation_that_ends_with_a_question_has_no_reference():
    assert parse_row(talk("human: Hi"), {}).metadata == b"null"


def test_a_system_prompt_tools_and_calls_are_read():
    call = 'function_call: {"name": "tide", "arguments": {"port": "Quay"}}'
    line = talk("human: When?", call, "observation: 14", "gpt: At two.", system="Be brief.")
    assert request_in(line | {"tools": json.dumps([TIDE["function"]]), "max_tokens": 5}) == {
        "messages": [
            said("system", "Be brief."),
            said("user", "When?"),
            said("assistant", None, tool_calls=[called("call_1", port="Quay")]),
            said("tool", "14", tool_call_id="call_1"),
        ],
        "tools": [TIDE],
        "max_tokens": 5,
    }


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (talk("narrator: Hi"), "conversations[0].from"),
        (talk("human: <image>", image="a.png"), "image"),
        (talk("human: Hi", "gpt: Hello.", reference="mine"), "reference"),
        (talk("human: Hi", "gpt: Hello.", metadata=[1]), "metadata"),
        (talk("human: Hi", "function_call: tide()", "human: So?"), "conversations[1].value"),
        (talk("gpt: Hello."), "messages"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(line, name):
    assert refused(line)[0] == name
