import json

import pytest
from openai.types.responses import Response

from batchmill.protocol import Row, output_line, parse_row, record_for, result_of
from tests.support.models import CALL, HARBOUR

TOOL = {"type": "function", "name": "tides", "parameters": HARBOUR}


def parsed(**body):
    return parse_row({"url": "/v1/responses", "body": {"input": "Hi"} | body}, {})


async def answered(engine, script, **body):
    engine.script, found = script, parsed(**body)
    assert found.refusal is None
    row = Row(0, 1, "a", found.body, found.metadata)
    record = record_for(row, await engine.responder.respond(row), 1)
    assert json.loads(output_line(record))["response"]["body"] == result_of(record).body
    return Response.model_validate(result_of(record).body), result_of(record)


async def test_a_response_goes_back_into_the_next_input(parrot):
    engine, asked = await parrot(), [{"role": "user", "content": "When?"}]
    choice = {"type": "function", "name": "tides"}
    options = {"tools": [TOOL], "tool_choice": choice, "metadata": {"a": "b"}}
    first, result = await answered(engine, f"<think>Hm.</think>{CALL}", input=asked, **options)
    thought, call = first.output
    assert (thought.content[0].text, call.name) == ("Hm.", "tides")
    assert (first.tools[0].name, first.tool_choice.name, first.metadata) == (
        "tides",
        "tides",
        {"a": "b"},
    )
    assert first.usage.output_tokens_details.reasoning_tokens == result.usage.reasoning_tokens > 0
    second, _ = await answered(engine, "At noon.")
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "12:00"}
    items = [
        *asked,
        thought.model_dump(),
        call.model_dump(by_alias=True),
        output,
        second.output[0].model_dump(),
    ]
    assert json.loads(parsed(input=items).body)["messages"] == [
        *asked,
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": result.tool_calls},
        {"role": "tool", "content": "12:00", "tool_call_id": call.call_id},
        {"role": "assistant", "content": "At noon."},
    ]


async def test_a_format_and_our_own_fields_go_through(parrot):
    form = {"type": "json_schema", "name": "n", "schema": HARBOUR, "strict": True}
    options = {
        "text": {"format": form},
        "reasoning": {"summary": "auto"},
        "top_k": 3,
    }
    response, result = await answered(engine := await parrot(), '{"harbour": "North"}', **options)
    assert (response.text.format.schema_, response.reasoning.effort) == (HARBOUR, None)
    assert (result.parsed, response.status) == ({"harbour": "North"}, "completed")
    assert json.loads(parsed(reasoning={"effort": "low"}).body)["reasoning_effort"] == "low"
    assert engine.samplings[0].top_k == 3 and engine.samplings[0].structure


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"stream": True}, "stream"),
        ({"n": 2}, "n"),
        ({"input": None}, "input"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"include": ["file_search_call.results"]}, "include"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
            "input[0].encrypted_content",
        ),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"instruction": "Be brief."}, "instruction"),
    ],
)
def test_state_and_hosted_tools_are_refused_by_name(body, param):
    assert parsed(**body).refusal.param == param


def test_an_empty_input_is_refused_by_its_own_name():
    parsed = parse_row({"url": "/v1/responses", "body": {"input": []}}, {})
    assert "`input` is missing or empty" in str(parsed.refusal)
