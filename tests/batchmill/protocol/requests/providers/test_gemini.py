import json

import pytest

from batchmill.protocol.requests.rows import parse_row
from tests.support.files import IMAGE, PORT, PORT_FORMAT, TIDE, called, refused, request_in, said

HELLO = {"contents": [{"parts": [{"text": "Hi"}]}]}
OWN_PORT = {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}, "required": ["port"]}
DECLARED = {"name": "tide", "description": "Tides.", "parameters": OWN_PORT}


def test_a_conversation_with_calls_and_images_is_kept_whole():
    def result(hour):
        return {"functionResponse": {"name": "tide", "response": {"at": hour}}}

    def call(port):
        return {"functionCall": {"name": "tide", "args": {"port": port}}, "thoughtSignature": "x"}

    picture = {"inline_data": {"mime_type": "image/png", "data": "AA-_"}}
    request = {
        "system_instruction": {"parts": {"text": "Be brief."}},
        "contents": [
            {"role": "user", "parts": [picture]},
            {"role": "model", "parts": [{"text": "Hm.", "thought": True}, call("A"), call("B")]},
            {"role": "user", "parts": [result(1), result(2)]},
        ],
        "tools": [{"function_declarations": [DECLARED, {"name": "fare"}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["tide"]}},
    }
    calls = [called("call_1", port="A"), called("call_2", port="B")]
    assert request_in({"key": "a", "request": request}) == {
        "messages": [
            said("system", "Be brief."),
            said("user", [IMAGE]),
            said("assistant", None, reasoning="Hm.", tool_calls=calls),
            said("tool", '{"at": 1}', tool_call_id="call_1"),
            said("tool", '{"at": 2}', tool_call_id="call_2"),
        ],
        "tools": [TIDE],
        "tool_choice": "required",
    }


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {"max_output_tokens": 5, "topP": 0.5, "topK": 3.0, "candidateCount": 2, "seed": 1},
            {"max_tokens": 5, "top_p": 0.5, "top_k": 3, "n": 2, "seed": 1},
        ),
        ({"stopSequences": ["a"], "presencePenalty": 1}, {"stop": ["a"], "presence_penalty": 1}),
        ({"responseLogprobs": True, "logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"responseMimeType": "application/json"}, {"response_format": {"type": "json_object"}}),
        ({"responseSchema": OWN_PORT}, {"response_format": PORT_FORMAT}),
        ({"response_json_schema": PORT}, {"response_format": PORT_FORMAT}),
        (
            {"responseMimeType": "text/x.enum", "responseSchema": {"enum": ["a", "b"]}},
            {"structured_outputs": {"choice": ["a", "b"]}},
        ),
        (
            {"thinkingConfig": {"thinkingBudget": 0}},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            {"thinkingConfig": {"thinkingBudget": 99}},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 99},
        ),
        ({"thinkingConfig": {"thinkingLevel": "LOW"}}, {"reasoning_effort": "low"}),
    ],
)
def test_a_setting_becomes_its_equivalent(theirs, ours):
    expected = {"messages": [said("user", "Hi")]} | ours
    assert request_in({"request": HELLO | {"generationConfig": theirs}}) == expected


def test_an_inline_request_of_the_sdk_is_read():
    config = {"system_instruction": "Be brief.", "temperature": 0}
    assert request_in({"contents": ["Hi"], "config": config}) == {
        "messages": [said("system", "Be brief."), said("user", "Hi")],
        "temperature": 0,
    }


def test_a_record_with_a_column_called_contents_is_no_request():
    assert refused({"contents": "A document."}) == ("contents", "invalid_request")


def test_geminis_own_schemas_become_json_schema():
    theirs = {
        "type": "OBJECT",
        "properties": {
            "max_items": {"type": "ARRAY", "items": {"type": "STRING"}, "max_items": "2"},
            "type": {"type": "INTEGER", "format": "enum", "enum": ["1", "2"], "nullable": True},
        },
        "propertyOrdering": ["type", "max_items"],
    }
    request = request_in(HELLO | {"generationConfig": {"responseSchema": theirs}})
    assert list(request["response_format"]["json_schema"]["schema"]["properties"].items()) == [
        ("type", {"anyOf": [{"type": "integer", "enum": [1, 2]}, {"type": "null"}]}),
        ("max_items", {"type": "array", "items": {"type": "string"}, "maxItems": 2}),
    ]


def test_labels_and_a_lines_own_keys_come_back_as_metadata():
    line = {"key": 7, "gold": 1.5, "request": HELLO | {"labels": {"a": "b"}}}
    parsed = parse_row(line, {})
    assert parsed.custom_id == "7"
    assert json.loads(parsed.metadata) == {"gold": 1.5, "labels": {"a": "b"}}


@pytest.mark.parametrize(
    ("theirs", "name"),
    [
        ({"cachedContent": "c"}, "cachedContent"),
        ({"tools": [{"google_search": {}}]}, "tools[0].google_search"),
        ({"safetySettings": [{"threshold": "BLOCK_ONLY_HIGH"}]}, "safetySettings[0].threshold"),
        ({"generationConfig": {"mediaResolution": "LOW"}}, "generationConfig.mediaResolution"),
        ({"contents": {"parts": {"fileData": {"fileUri": "a"}}}}, "contents[0].parts[0].fileData"),
        (
            {"contents": {"parts": {"inlineData": {"mimeType": "application/pdf", "data": ""}}}},
            "contents[0].parts[0].inlineData.mimeType",
        ),
    ],
)
def test_a_field_with_no_equivalent_is_refused_by_name(theirs, name):
    assert refused({"request": HELLO | theirs}) == (f"request.{name}", "unsupported_parameter")


def test_a_part_without_its_text_is_refused_unless_it_is_a_signature():
    turns = [{"parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"thoughtSignature": "x"}]}]
    assert request_in({"contents": turns}) == {"messages": [said("user", "Hi")]}
    gap = {"contents": [*turns, {"parts": [{"text": None}]}]}
    assert refused(gap) == ("contents[2].parts[0].text", "invalid_request")
