import json

import pytest
from openai.types.chat import ChatCompletionMessage

from batchmill.protocol.requests.rows import parse_row
from tests.support.files import refused, request_in, said

THOUGHT = {"reasoning": "Hm."}


@pytest.mark.parametrize(
    ("saved", "kept"),
    [
        (
            {"provider_specific_fields": {"citations": None}, "thinking_blocks": [], "images": []},
            {},
        ),
        ({"prefix": False}, {}),
        ({"thinking": "Hm."}, THOUGHT),
        ({"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}]}, THOUGHT),
        ({"reasoning": "Hm.", "reasoning_details": [{"text": "Hm."}]}, THOUGHT),
        ({"content": [{"type": "output_text", "text": "Hi", "annotations": []}]}, {}),
        ({"content": [{"type": "refusal", "refusal": "Hi"}]}, {}),
    ],
)
def test_what_an_sdk_adds_to_a_message_is_read(saved, kept):
    assert request_in({"messages": [said("assistant", "Hi") | saved]}) == {
        "messages": [said("assistant", "Hi") | kept]
    }


@pytest.mark.parametrize(
    "saved",
    [
        {"audio": {"id": "a"}},
        {"prefix": True},
        {"thinking_blocks": [{"type": "redacted_thinking", "data": "x"}]},
    ],
)
def test_an_extra_that_holds_something_is_refused_by_name(saved):
    (name,) = saved
    assert refused({"messages": [said("assistant", "Hi") | saved]})[0] == f"messages[0].{name}"


def test_a_valid_request_keeps_its_bytes_so_that_a_run_resumes():
    reply = ChatCompletionMessage(role="assistant", content="Hi", annotations=[]).model_dump()
    request = {
        "max_tokens": 48.0,
        "messages": [reply, said("user", [{"type": "text", "text": "a"}])],
    }
    assert parse_row(request, {}).body == json.dumps(request, separators=(",", ":")).encode()
