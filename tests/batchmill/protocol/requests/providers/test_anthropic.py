import pytest

from tests.support.files import IMAGE, PORT, PORT_FORMAT, TIDE, called, refused, request_in, said

ASKED = {"max_tokens": 9, "messages": [said("user", "Hi")]}
CACHED = {"cache_control": {"type": "ephemeral"}}
OFFERED = {"name": "tide", "description": "Tides.", "input_schema": PORT}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA+/"}}


def text(words):
    return {"type": "text", "text": words}


def saying(*blocks):
    return {"messages": [said("user", list(blocks))]}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda params: {"custom_id": "a", "params": params},
        lambda params: {"recordId": "a", "modelInput": params | {"anthropic_version": "bedrock"}},
        lambda params: {"custom_id": "a", "request": params | {"anthropic_version": "vertex"}},
    ],
    ids=["anthropic", "bedrock", "vertex"],
)
def test_a_conversation_with_tools_images_and_thoughts_is_kept_whole(wrap):
    use = {"type": "tool_use", "id": "t1", "name": "tide", "input": {"port": "Quay", "day": None}}
    thought = {"type": "thinking", "thinking": "Look it up.", "signature": "x"}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "14", "is_error": False}
    params = {
        "system": [text("Be brief.") | CACHED, text("Be kind.")],
        "messages": [
            said("user", [PICTURE, text("When?")]),
            said("assistant", [thought, text("A moment.") | {"citations": None}, use]),
            said("user", [result, text("Well?")]),
        ],
        "tools": [OFFERED | CACHED],
    }
    assert request_in(wrap(params)) == {
        "messages": [
            said("system", [text("Be brief."), text("Be kind.")]),
            said("user", [IMAGE, text("When?")]),
            said(
                "assistant",
                "A moment.",
                reasoning="Look it up.",
                tool_calls=[called("t1", port="Quay", day=None)],
            ),
            said("tool", "14", tool_call_id="t1"),
            said("user", "Well?"),
        ],
        "tools": [TIDE],
    }


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"temperature": 0, "top_p": 0.5, "top_k": 3, "model": "m"}, None),
        ({"stop_sequences": ["a"]}, {"stop": ["a"]}),
        ({"metadata": {"user_id": "u"}, "service_tier": "auto", "stream": False}, {}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": PORT}}},
            {"response_format": PORT_FORMAT},
        ),
        ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False}}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 1024},
        ),
        (
            {"tools": [OFFERED], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tools": [TIDE], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": [OFFERED], "tool_choice": {"type": "tool", "name": "tide"}},
            {"tools": [TIDE], "tool_choice": {"type": "function", "function": {"name": "tide"}}},
        ),
    ],
)
def test_a_setting_becomes_its_equivalent(theirs, ours):
    assert request_in({"params": ASKED | theirs}) == ASKED | (theirs if ours is None else ours)


def test_a_last_message_from_the_assistant_is_continued():
    messages = [said("user", "Hi"), said("assistant", "{")]
    assert request_in({"params": {"messages": messages}}) == {
        "messages": messages,
        "continue_final_message": True,
    }


@pytest.mark.parametrize(
    ("theirs", "name"),
    [
        ({"container": "c"}, "container"),
        ({"stream": True}, "stream"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [OFFERED | {"input_examples": [{}]}]}, "tools[0].input_examples"),
        (saying({"type": "document", "source": {}}), "messages[0].content[0].type"),
        (saying({"type": "redacted_thinking", "data": "x"}), "messages[0].content[0].type"),
        (
            saying({"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:1/a"}}),
            "messages[0].content[0].source.type",
        ),
        (
            saying({"type": "tool_result", "tool_use_id": "t", "is_error": True}),
            "messages[0].content[0].is_error",
        ),
    ],
)
def test_a_field_with_no_equivalent_is_refused_by_name(theirs, name):
    assert refused({"params": ASKED | theirs}) == (f"params.{name}", "unsupported_parameter")
