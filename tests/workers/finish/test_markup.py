"""Wrappers and reasoning that a template never renders, and what is flagged and not lost."""

import json

import pytest

from batchmill_workers.model import Model
from census.turns import Writer
from tests.support.formats import TEMPLATES
from tests.support.models import HELLO, NORTH, TIDES, parsed, thinker_with

THOUGHT = "<think>\nHm.\n</think>\n"


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.fixture
def model(tmp_path):
    """Its template has no reasoning, and only mentions what it is given."""

    def of(mention="", tokens=()):
        writer = Writer(f"{{# {mention} #}}{TEMPLATES['ids']}")
        writer.write_folder(folder := tmp_path / f"model{len([*tmp_path.iterdir()])}", tokens)
        return Model(folder)

    return of


def parts(found):
    return found["reasoning"], found["content"], found["flags"]


def test_a_model_that_reasons_may_wrap_its_answer_unless_the_row_asks_for_that():
    raw = f"{THOUGHT}<answer>\nNoon.\n</answer>"
    assert parts(parsed("thinker", raw)) == ("Hm.", "Noon.", [])
    asked = parsed("thinker", raw, **asking("End with <answer>TIME</answer>."))
    assert parts(asked) == ("Hm.", "<answer>\nNoon.\n</answer>", [])
    assert parsed("thinker", f"{THOUGHT}So: <answer>Noon.</answer>")["flags"] == ["stray_markup"]


def test_a_wrapper_that_the_template_mentions(model):
    raw = "<response>Noon.</response>"
    assert parts(parsed(model("<response></response>"), raw)) == (None, "Noon.", [])
    assert parts(parsed(model(), raw)) == (None, raw, [])


def test_all_before_a_final_response_is_reasoning(model):
    final = model("[BEGIN FINAL RESPONSE]")
    raw = "Hm.\n[BEGIN FINAL RESPONSE]\nNoon.\n[END FINAL RESPONSE]"
    assert parts(parsed(final, raw, stop="m.")) == ("Hm.", "Noon.", [])
    assert parts(parsed(final, "Hm.")) == ("Hm.", None, ["unclosed_reasoning", "empty"])
    called = parsed(final, 'Hm.[USE]tides[KEY]a[WITH]{"harbour": "North"}', tools=[TIDES])
    assert (called["reasoning"], called["calls"], called["flags"]) == ("Hm.", [NORTH], [])


def test_reasoning_that_the_template_never_shows(model):
    plain, with_tokens = model(), model(tokens=["<think>", "</think>"])
    assert parts(parsed(plain, f"{THOUGHT}Noon.")) == ("Hm.", "Noon.", [])
    assert parts(parsed(with_tokens, "<think>Hm.</think>Noon.")) == ("Hm.", "Noon.", [])
    asked = parsed(with_tokens, f"{THOUGHT}Noon.", **asking("Muse in <think> tags."))
    assert parts(asked) == (None, f"{THOUGHT}Noon.", [])


def test_markup_that_is_left_in_an_answer_is_flagged():
    assert parts(parsed("thinker", "Hm.</think>Noon.")) == (
        None,
        "Hm.</think>Noon.",
        ["stray_markup"],
    )
    assert parts(parsed("thinker", "</think>Noon.")) == (None, "Noon.", [])
    assert parts(parsed("thinker", "Noon.<tool_call>\n</tool_call>", tools=[TIDES])) == (
        None,
        "Noon.",
        [],
    )
    tabled = thinker_with(("{%- for", "<td>{%- for"))
    assert parsed(tabled, "<td>Noon.")["flags"] == []


@pytest.mark.parametrize(
    ("more", "id", "flags"),
    [
        ('"id": "own-1", "type": "function"', "own-1", []),
        ('"id": 7', "7", []),
        ('"id": ["a"]', None, ["invalid_tool_call"]),
        ('"type": "lookup"', None, ["invalid_tool_call"]),
        ('"name": "tides"', None, ["invalid_tool_call"]),
    ],
)
def test_a_calls_own_keys_are_kept_or_flagged(more, id, flags):
    call = (
        f'<tool_call>{{"name": "tides", "arguments": {json.dumps(NORTH[1])}, {more}}}</tool_call>'
    )
    found = parsed("thinker", call, tools=[TIDES])
    assert (found["calls"], found["flags"]) == ([NORTH], flags)
    assert found["tool_calls"][0]["id"] == id or (
        id is None and "call_" in found["tool_calls"][0]["id"]
    )
    twice = parsed("thinker", call * 2, tools=[TIDES])
    assert (len({c["id"] for c in twice["tool_calls"]}), twice["flags"]) == (
        2,
        ["invalid_tool_call"],
    )


@pytest.mark.parametrize(
    "fields",
    [
        asking("Put it in answer tags."),
        {"stop": ["<answer>?"]},
        {"messages": [*HELLO, {"role": "assistant", "content": "<answer>2</answer>"}, *HELLO]},
    ],
)
def test_a_row_can_ask_for_a_wrapper_in_other_ways(fields):
    raw = "<answer>Noon.</answer>"
    assert parts(parsed("thinker", raw, **fields)) == (None, raw, [])


def test_tags_that_an_answer_speaks_of_are_kept():
    raw = '{"a": "<tool_call></tool_call>", "b": "<answer>1</answer>"}'
    found = parsed("thinker", raw, response_format={"type": "json_object"})
    assert parts(found) == (None, raw, [])
    empty = "<tool_call></tool_call>"
    assert parsed("thinker", empty, **asking("Show an empty <tool_call>."))["content"] == empty
    assert parsed("gemma-3-4b", "<footer><iframe></iframe></footer>")["flags"] == []


def test_a_stop_string_does_not_match_inside_a_delimiter():
    call = f'<tool_call>{{"name": "tides", "arguments": {json.dumps(NORTH[1])}}}</tool_call>'
    assert parsed("thinker", call, tools=[TIDES], stop=["call", ">"])["calls"] == [NORTH]
