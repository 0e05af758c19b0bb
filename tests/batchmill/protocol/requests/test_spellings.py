import json

import pytest

from batchmill.protocol import Refusal, parse_request, parse_row
from tests.support.models import HELLO, TIDES


def stored(line, **overrides):
    parsed = parse_row(line, overrides)
    if parsed.refusal:
        raise parsed.refusal
    return json.loads(parsed.body)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"min_length": 2}, {"min_tokens": 2}),
        ({"min_length": 2, "min_tokens": 2}, {"min_tokens": 2}),
        ({"end_id": 2, "stop_token_ids": [7]}, {"stop_token_ids": [7, 2]}),
        ({"end_id": 2.0}, {"stop_token_ids": [2]}),
        ({"end_id": -1}, {"ignore_eos": True}),
        ({"end_id": 2, "ignore_eos": True}, {"ignore_eos": True}),
        ({"embedding_bias": [[0, 1.5, 0.0, -3e38]]}, {"logit_bias": {"1": 1.5, "3": -100}}),
        ({"guided_json": {"type": "array"}}, {"structured_outputs": {"json": {"type": "array"}}}),
        ({"guided_choice": ["a"], "guided_regex": None}, {"structured_outputs": {"choice": ["a"]}}),
        ({"guided_decoding": {"regex": "a"}}, {"structured_outputs": {"regex": "a"}}),
        ({"use_beam_search": True, "n": 3}, {"beam_width": 3, "n": 3}),
        ({"use_beam_search": True, "best_of": 4}, {"beam_width": 4}),
        ({"use_beam_search": True}, {"temperature": 0}),
        ({"use_beam_search": False}, {}),
        ({"top_k": 1, "extra_body": {"top_k": 5, "min_length": 1}}, {"top_k": 5, "min_tokens": 1}),
        (
            {"functions": [TIDES["function"]], "function_call": "none"},
            {"tools": [TIDES], "tool_choice": "none"}
            | {"parallel_tool_calls": False, "return_function_call": True},
        ),
    ],
)
def test_a_spelling_is_stored_as_our_own_field(theirs, ours):
    assert stored({"messages": HELLO} | theirs) == {"messages": HELLO} | ours
    assert stored({"messages": HELLO}, **theirs) == {"messages": HELLO} | ours
    assert parse_request({"messages": HELLO} | theirs) == parse_request({"messages": HELLO} | ours)


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2]], "[1, 2]"])
def test_input_ids_are_a_prompt(ids):
    assert stored({"input_ids": ids}) == {"prompt_token_ids": [1, 2]}


def test_a_setting_for_every_row_wins_under_any_spelling():
    line = {"messages": HELLO, "extra_body": {"min_length": 1, "guided_regex": "a"}}
    found = stored(line, min_tokens=2, response_format={"type": "text"})
    assert found == {"messages": HELLO, "min_tokens": 2, "response_format": {"type": "text"}}


def test_beams_for_every_row_replace_its_sampling():
    assert stored({"prompt": "a", "top_p": 0.5}, beam_width=2) == {"prompt": "a", "beam_width": 2}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"min_length": 1, "min_tokens": 2}, "min_length"),
        ({"guided_json": {}, "guided_regex": "a"}, "guided_regex"),
        ({"functions": [], "tools": [TIDES]}, "functions"),
        ({"functions": "f"}, "functions"),
        ({"extra_body": [1]}, "extra_body"),
        ({"extra_body": {"extra_body": {"n": 1}}}, "extra_body"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
        ({"embedding_bias": {"1": 2}}, "embedding_bias"),
        ({"end_id": "x"}, "end_id"),
        ({"use_beam_search": "yes"}, "use_beam_search"),
    ],
)
def test_a_spelling_that_is_wrong_or_disagrees_is_refused_by_name(fields, param):
    with pytest.raises(Refusal, match=param) as caught:
        stored({"messages": HELLO} | fields)
    assert caught.value.param == param


def test_an_old_function_call_and_its_answer_are_history():
    call = {"name": "tides", "arguments": "{}"}
    past = [{"role": "assistant", "function_call": call}, {"role": "function", "content": "High"}]
    _, asked, answered = stored({"messages": HELLO + past})["messages"]
    assert asked == {"role": "assistant", "tool_calls": [{"id": "call_1", "function": call}]}
    assert answered == {"role": "tool", "content": "High", "tool_call_id": "call_1"}


def test_a_function_message_answers_the_call_of_our_own_result():
    call = {"id": "abc123xyz", "function": {"name": "tides", "arguments": "{}"}}
    asked = {"role": "assistant", "tool_calls": [call], "function_call": call["function"]}
    history = [*HELLO, asked, {"role": "function", "content": "High"}]
    assert stored({"messages": history})["messages"][-1]["tool_call_id"] == "abc123xyz"


@pytest.mark.parametrize(
    ("own", "overrides", "merged"),
    [
        ({"n": 4}, {"use_beam_search": True}, {"n": 4, "beam_width": 4}),
        ({"use_beam_search": True}, {"n": 4}, {"n": 4, "beam_width": 4}),
        ({"use_beam_search": True, "n": 4}, {"use_beam_search": False}, {"n": 4}),
        ({"stop_token_ids": [9]}, {"end_id": 5}, {"stop_token_ids": [9, 5]}),
        ({"top_p_decay": 0.9}, {"beam_width": 2}, {"beam_width": 2}),
    ],
)
def test_a_spelling_reads_the_fields_of_the_row_and_of_its_settings(own, overrides, merged):
    assert stored({"prompt": "a"} | own, **overrides) == {"prompt": "a"} | merged
