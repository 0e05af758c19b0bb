import json

import pytest

from tests.support.files import IMAGE, PORT, PORT_FORMAT, TIDE, called, refused, request_in, said

HELLO = {"messages": [said("user", [{"text": "Hi"}])]}
PLAIN = {"messages": [said("user", "Hi")]}


def test_a_converse_request_is_kept_whole():
    use = {"toolUse": {"toolUseId": "t1", "name": "tide", "input": {"port": "Quay"}}}
    thought = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}}
    result = {"toolUseId": "t1", "content": [{"json": {"at": 14}}], "status": "success"}
    spec = {"name": "tide", "description": "Tides.", "inputSchema": {"json": PORT}}
    form = {"type": "json_schema", "structure": {"jsonSchema": {"schema": json.dumps(PORT)}}}
    request = {
        "schemaVersion": "messages-v1",
        "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
        "messages": [
            said("user", [{"image": {"format": "png", "source": {"bytes": "AA+/"}}}]),
            said("assistant", [thought, use]),
            said("user", [{"toolResult": result}]),
        ],
        "inferenceConfig": {"maxTokens": 9, "topP": 0.5, "topK": 3, "stopSequences": ["a"]},
        "toolConfig": {"tools": [{"toolSpec": spec}], "toolChoice": {"any": {}}},
        "outputConfig": {"textFormat": form},
    }
    assert request_in({"recordId": "a", "modelInput": request}) == {
        "messages": [
            said("system", "Be brief."),
            said("user", [IMAGE]),
            said("assistant", None, reasoning="Hm.", tool_calls=[called("t1", port="Quay")]),
            said("tool", '{"at": 14}', tool_call_id="t1"),
        ],
        **{"max_tokens": 9, "top_p": 0.5, "top_k": 3, "stop": ["a"]},
        **{"tools": [TIDE], "tool_choice": "required", "response_format": PORT_FORMAT},
    }


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (HELLO, PLAIN),
        (PLAIN | {"max_completion_tokens": 5}, PLAIN | {"max_completion_tokens": 5}),
        ({"prompt": "<s>Hi", "max_gen_len": 5}, {"prompt": "<s>Hi", "max_tokens": 5}),
        ({"prompt": "Hi", "top_k": 5}, {"prompt": "Hi", "top_k": 5, "max_tokens": 512}),
        (
            {"inputText": "Hi", "textGenerationConfig": {"maxTokenCount": 5, "topP": 1}},
            PLAIN | {"max_tokens": 5, "top_p": 1},
        ),
    ],
    ids=["nova", "openai", "llama", "mistral", "titan"],
)
def test_each_family_of_models_has_its_own_form(theirs, ours):
    assert request_in({"modelInput": theirs}) == ours


@pytest.mark.parametrize(
    ("theirs", "name"),
    [
        (HELLO | {"guardrailConfig": {"trace": "enabled"}}, "guardrailConfig"),
        (HELLO | {"additionalModelRequestFields": {"x": 1}}, "additionalModelRequestFields.x"),
        ({"messages": [said("user", [{"video": {}}])]}, "messages[0].content[0].video"),
        (
            {"messages": [said("user", [{"image": {"source": {"s3Location": {}}}}])]},
            "messages[0].content[0].image.source.s3Location",
        ),
        ({"inputText": "To be embedded."}, "inputText"),
    ],
)
def test_a_field_with_no_equivalent_is_refused_by_name(theirs, name):
    assert refused({"modelInput": theirs}) == (f"modelInput.{name}", "unsupported_parameter")
