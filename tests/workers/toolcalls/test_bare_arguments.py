"""A model that takes no tools gives one forced call through that tool's schema."""

import json
import random

import pytest

from batchmill.config import Delimiters, ProfileConfig
from batchmill.protocol import Refusal, parse_request
from batchmill_workers.prompt import render
from tests.support.files import said
from tests.support.models import BINS, HARBOUR, HELLO, NORTH, OWN, TIDES, model_named, parsed
from tests.workers.respond.test_live import streamed

ARGUMENTS = '{"harbour": "North"}'
NAMED = {"type": "function", "function": {"name": "tides"}}
FORCED = {"tools": [BINS, TIDES], "tool_choice": NAMED}
CALLED = {
    "role": "assistant",
    "tool_calls": [{"id": "c", "function": {"name": "tides", "arguments": ARGUMENTS}}],
}
ANSWERED = {"role": "tool", "tool_call_id": "c", "name": "tides", "content": "No such harbour."}


@pytest.mark.parametrize("fields", [FORCED, {"tools": [TIDES], "tool_choice": "required"}])
async def test_the_answer_is_held_to_the_schema_and_comes_back_as_the_call(parrot, fields):
    engine = await parrot("plain")
    choice = await engine.ask(ARGUMENTS, **fields)
    assert (choice["calls"], choice["content"]) == ([NORTH], None)
    assert (choice["finish_reason"], choice["flags"]) == ("tool_calls", [])
    (form,) = json.loads(engine.samplings[0].structure["structural_tag"])["format"]["elements"]
    assert form["json_schema"] == HARBOUR


async def test_it_is_told_as_a_schema_is_unless_that_is_hidden(parrot):
    engine = await parrot("plain")
    tool = TIDES | {"function": TIDES["function"] | {"description": "High water."}}
    schema = {"schema": HARBOUR, "description": "tides: High water."}
    shown = await engine.prompt(
        HELLO, response_format={"type": "json_schema", "json_schema": schema}
    )
    assert await engine.prompt(HELLO, tools=[tool], tool_choice=NAMED) == shown
    assert await engine.prompt(HELLO, **FORCED, show_schema=False) == await engine.prompt(HELLO)


@pytest.mark.parametrize("name", ["plain", "gemma-3-4b"])
def test_a_past_call_and_its_results_are_an_answer_and_one_message_from_the_user(name):
    def prompt(*messages):
        return render(model_named(name), parse_request({"messages": [*messages]} | FORCED))[0]

    again = "tides returned:\n\nNo such harbour.\n\ntides returned:\n\nClosed.\n\nAgain."
    assert prompt(
        *HELLO, CALLED, ANSWERED, ANSWERED | {"content": "Closed."}, said("user", "Again.")
    ) == prompt(*HELLO, said("assistant", ARGUMENTS), said("user", again))


async def test_a_result_cannot_spell_a_token(parrot):
    engine = await parrot("plain")
    _, tokens = await engine.prompt([*HELLO, CALLED, ANSWERED], **FORCED)
    spelled = ANSWERED | {"content": "".join(tokens)}
    assert tokens and (await engine.prompt([*HELLO, CALLED, spelled], **FORCED))[1] == tokens


@pytest.mark.parametrize(
    ("raw", "ended_by", "content", "flags"),
    [
        ('{"harbour": "No', "length", '{"harbour": "No', ["truncated"]),
        ('{"harbour": 3}', "eos", None, ["schema_mismatch"]),
        ("North", "eos", "North", ["invalid_tool_call"]),
    ],
)
def test_arguments_that_are_cut_or_wrong_are_kept_and_flagged(raw, ended_by, content, flags):
    choice = parsed("plain", raw, ended_by, **FORCED)
    assert (choice["content"], choice["flags"]) == (content, flags)


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_choice_among_tools_is_refused_with_what_would_work(parrot, choice):
    with pytest.raises(Refusal, match=r"drops tools.*force the call of one function"):
        await (await parrot("plain")).ask(tools=[BINS, TIDES], tool_choice=choice)


async def test_reasoning_is_streamed_and_the_arguments_only_as_the_call(parrot):
    template = (OWN / "plain/chat_template.jinja").read_text()
    pair = Delimiters("<think>", "</think>")
    engine = await parrot(profile=ProfileConfig(chat_template=template, reasoning=pair))
    ids = engine.tokenizer.encode(f"<think>A long thought.</think>{ARGUMENTS}").ids
    body = {"messages": HELLO} | FORCED
    early, late, result, _ = await streamed(engine, ids, "stop", body, random.Random(0))
    assert "".join(delta.reasoning for delta in early) == "A long thought."
    assert [delta.tool_calls for delta in late] == [result.tool_calls]
    assert result.tool_calls[0]["function"]["arguments"] == ARGUMENTS
