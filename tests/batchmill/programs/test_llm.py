import copy
import json
from pathlib import Path

import pytest
from pydantic import BaseModel, field_validator

from batchmill import InvalidInput, RowError, RowFailed
from batchmill.programs import llm as module
from tests.batchmill.programs.scripted import ScriptedBatch, calls, says

SYSTEM, HI = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}
LATE, EARLY = '{"hour": 25}', '{"hour": 6}'


class Tide(BaseModel):
    hour: int

    @field_validator("hour")
    @classmethod
    def within_a_day(cls, hour):
        assert hour < 24, "a day has 24 hours"
        return hour


def chat(batch, messages="hi", **options):
    return batch.returned(lambda llm: llm.chat(messages, **options))


def said(reply):
    return [(message["role"], message["content"]) for message in reply.history]


async def test_a_chat_goes_on_from_a_replys_history_and_changes_no_list_of_its_caller():
    batch = ScriptedBatch("one", "two")
    first = await chat(batch, system="Be brief.", model="judge", max_tokens=5)
    given = [*first.history, HI]
    before = copy.deepcopy(given)
    second = await chat(batch, given, system="Be kind.")
    assert batch.requests[0] == {"messages": [SYSTEM, HI], "model": "judge", "max_tokens": 5}
    assert [text for _, text in said(second)] == ["Be kind.", "hi", "one", "hi", "two"]
    assert given == before


async def test_a_continued_message_is_one_message_and_its_repair_is_a_new_turn():
    batch, begun = ScriptedBatch(" two", "fine"), {"role": "assistant", "content": "One,"}
    options = {"check": lambda reply: reply.content == "fine", "repairs": 1}
    reply = await chat(batch, [HI, begun], continue_final_message=True, **options)
    assert said(reply)[1] == ("assistant", "One, two")
    assert ["continue_final_message" in request for request in batch.requests] == [True, False]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"messages": None}, "a text or a list of messages, and not None"),
        ({"messages": HI}, "a text or a list of messages"),
        ({"max_turns": 0}, "`max_turns` is a whole number"),
        ({"repairs": None}, "`repairs` is a whole number"),
        ({"check": "yes"}, "`check` is a function"),
        ({"schema": Tide, "choices": ["a", "b"]}, "not both"),
        ({"schema": Tide, "response_format": {"type": "text"}}, "cannot go with"),
        ({"tools": said}, "a list of functions"),
        ({"tools": [said], "n": 2}, "an `n` above 1"),
    ],
)
async def test_a_wrong_argument_is_refused_before_any_call(options, reason):
    batch = ScriptedBatch()
    with pytest.raises(InvalidInput, match=reason):
        await chat(batch, **options)
    assert batch.requests == []


async def test_a_schema_is_a_class_a_mapping_or_a_file_and_choices_are_texts():
    batch, schema = ScriptedBatch(EARLY), Tide.model_json_schema()
    Path("tide.json").write_text(json.dumps(schema))  # noqa: ASYNC240
    parsed = [(await chat(batch, schema=each)).parsed for each in (Tide, schema, "tide.json")]
    assert parsed == [Tide(hour=6), {"hour": 6}, {"hour": 6}]
    assert [r["response_format"]["json_schema"]["schema"] for r in batch.requests] == [schema] * 3
    await chat(batch, choices=["a", "b"])
    assert batch.requests[-1]["structured_outputs"] == {"choice": ["a", "b"]}


async def test_a_class_is_read_once_for_all_rows(monkeypatch):
    read, type_in = [], module.type_in
    monkeypatch.setattr(module, "type_in", lambda kind: read.append(kind) or type_in(kind))

    async def program(row, llm):
        await llm.chat("hi", schema=list[Tide])

    found = await ScriptedBatch("[]").outcomes(program, [{}] * 5)
    assert (read, [o.error for o in found]) == ([list[Tide]], [None] * 5)


async def test_the_model_is_shown_why_its_class_rejected_an_answer():
    reply = await chat(ScriptedBatch(LATE, EARLY), schema=Tide, repairs=2)
    assert [role for role, _ in said(reply)] == ["user", "assistant", "user", "assistant"]
    assert "a day has 24 hours" in reply.history[2]["content"]
    assert reply.parsed == Tide(hour=6)


@pytest.mark.parametrize("repairs", [0, 2])
async def test_an_answer_that_never_fits_fails_the_row_with_the_cause(repairs):
    async def program(row, llm):
        return {"hour": (await llm.chat("hi", schema=Tide, repairs=repairs)).parsed.hour}

    (found,) = await ScriptedBatch(LATE).outcomes(program)
    assert (found.error.code, found.calls) == ("schema_mismatch", repairs + 1)
    assert found.error.message.startswith("line 1: the answer does not fit: `hour`")


async def test_a_cut_answer_is_returned_flagged_unless_it_has_a_schema():
    batch = ScriptedBatch(says("12", "truncated"))
    assert (await chat(batch)).flags == ("truncated",)
    with pytest.raises(RowFailed, match="cut short; raise `max_tokens`") as raised:
        await chat(batch, schema=int)
    assert raised.value.result.content == "12"


async def test_of_several_answers_one_must_fit():
    reply = await chat(ScriptedBatch([LATE, LATE], [LATE, EARLY]), schema=Tide, n=2, repairs=1)
    assert [choice.parsed for choice in reply.choices] == [None, Tide(hour=6)]


def raises(reply):
    if reply.content != "good":
        raise ValueError("say good")


async def raises_later(reply):
    raises(reply)


@pytest.mark.parametrize("check", [raises, raises_later, lambda reply: reply.content == "good"])
async def test_a_check_gets_its_repairs_and_then_its_error_is_raised(check):
    reply = await chat(ScriptedBatch("bad", "good"), check=check, repairs=1)
    assert (reply.content, len(reply.history)) == ("good", 4)
    with pytest.raises(ValueError, match=r"say good|did not pass"):
        await chat(ScriptedBatch("bad", "bad", "good"), check=check, repairs=1)


async def test_a_failed_call_inside_a_check_is_not_the_models_to_repair():
    batch = ScriptedBatch("answer", RowError("model_not_found", "no judge", status_code=404))
    with pytest.raises(RowFailed, match="no judge"):
        await batch.returned(lambda llm: llm.chat("hi", check=lambda _: llm.chat("ok?"), repairs=3))
    assert len(batch.requests) == 2


def tide(harbour: str):
    return 6


CALL = calls(("tide", {"harbour": "North"}))


async def test_tools_and_repairs_go_together_and_a_repair_takes_no_turn():
    batch = ScriptedBatch(LATE, CALL, EARLY)
    reply = await chat(batch, tools=[tide], schema=Tide, repairs=1, max_turns=2)
    assert (reply.parsed, said(reply)[-2]) == (Tide(hour=6), ("tool", "6"))
    assert all({"tools", "response_format"} <= request.keys() for request in batch.requests)


async def test_the_last_turns_calls_come_back_unanswered_and_flagged():
    async def program(row, llm):
        reply = await llm.chat("hi", tools=[tide], max_turns=3)
        return {"flags": reply.flags, "left": len(reply.tool_calls), "said": len(reply.history)}

    (found,) = await ScriptedBatch(CALL).outcomes(program)
    assert found.lines == [{"flags": ("max_turns",), "left": 1, "said": 6}]
    assert (found.calls, found.flags) == (3, ("max_turns",))


async def test_running_out_of_turns_is_an_error_where_an_answer_must_fit():
    with pytest.raises(RowFailed, match="no answer in 10 turns") as raised:
        await chat(ScriptedBatch(CALL), tools=[tide], schema=Tide)
    assert raised.value.result.error.code == "max_turns"


async def test_a_call_is_forced_only_until_there_is_one_that_can_be_read():
    batch = ScriptedBatch(says("<tool_call>{", "invalid_tool_call"), CALL, "At six.")
    reply = await chat(batch, tools=[tide], tool_choice="required")
    assert [r["tool_choice"] for r in batch.requests] == ["required", "required", "auto"]
    assert said(reply)[2] == ("user", module.UNREADABLE_CALL)


async def test_tools_given_as_json_are_left_to_the_program():
    batch, tools = ScriptedBatch(CALL), [{"type": "function", "function": {"name": "tide"}}]
    reply = await chat(batch, tools=tools)
    assert (len(reply.tool_calls), batch.requests) == (1, [{"messages": [HI], "tools": tools}])


async def test_equal_conversations_have_equal_histories_though_call_ids_are_random():
    def batch():
        return ScriptedBatch(*(calls(*[("tide", {"harbour": "N"})] * 2) for _ in "12"), "Six.")

    first, second = [(await chat(batch(), tools=[tide])).history for _ in "12"]
    asked = [call["id"] for message in first for call in message.get("tool_calls", ())]
    assert (first, len(set(asked))) == (second, 4)
    assert [message["tool_call_id"] for message in first if message["role"] == "tool"] == asked
