import re

import pytest
from openai.types.chat import ChatCompletionMessage
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from batchmill.protocol.errors import Refusal
from batchmill.protocol.requests.bad_fields import IGNORED, NO_OP_VALUES, REFUSED
from batchmill.protocol.requests.request import (
    REQUEST_NAMES,
    ChatRequest,
    check_fields,
    overlay,
    parse_request,
)
from batchmill.protocol.results.result import FLAGS
from tests.support.models import HELLO, TIDES
from tests.support.queue import ROOT


@pytest.mark.parametrize(
    "name",
    [
        *("chat_template", "logits_processors", "mm_processor_kwargs", "media_io_kwargs"),
        *("vllm_xargs", "lora_request", "lora_path", "prompt_embeds", "kv_transfer_params"),
        *("tokenizer", "revision", "trust_remote_code", "hf_overrides", "tool_parser"),
    ],
)
def test_a_field_that_would_load_something_is_refused_by_name(name):
    for body in ({"messages": HELLO}, {"prompt": "a"}):
        with pytest.raises(Refusal) as caught:
            parse_request(body | {name: "mine"})
        assert caught.value.param == name


DOCS = ROOT / "docs"

IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/tea.png"}}


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"max_token": 5}, "max_token", "did you mean `max_tokens`"),
        ({"temperature": "hot"}, "temperature", "got `str`"),
        ({"temperature": float("nan")}, "temperature", "expected"),
        ({"max_tokens": True}, "max_tokens", "got `bool`"),
        ({"n": 0}, "n", ">= 1"),
        ({"n": 10**6}, "n", "<= 1024"),
        ({"seed": 2**64}, "seed", "expected"),
        ({"stop": [""]}, "stop[0]", "length >= 1"),
        ({"stop": ["x"] * 257}, "stop", "<= 256"),
        ({"logit_bias": {"cat": 1}}, "logit_bias", "not a token id"),
        ({"logit_bias": {"1": 101}}, "logit_bias", "<= 100"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "max_tokens", "differ"),
        ({"max_tokens": 5, "min_tokens": 6}, "min_tokens", "above"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        ({"messages": []}, "messages", "missing or empty"),
        ({"prompt_token_ids": [1]}, "messages", "cannot go with"),
        ({"messages": ["hi"]}, "messages[0]", "got `str`"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "no `content`"),
        ({"messages": [{"role": "user", "contnt": ""}]}, "messages[0].contnt", "`content`?"),
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "messages[0].content[0]",
            "image_url",
        ),
        ({"tool_choice": "required"}, "tool_choice", "`tools` lacks"),
        ({"tools": [TIDES], "tool_choice": {"function": {"name": "x"}}}, "tool_choice", "lacks"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "one of"),
        ({"continue_final_message": True}, "continue_final_message", "from the assistant"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "profile.chat_template"),
        ({"stream": True}, "stream", "direct answer"),
        ({"num_beams": 2}, "num_beams", "`beam_width`"),
        ({"eos_token_id": 2}, "eos_token_id", "`stop_token_ids`"),
        ({"bad": ["x"]}, "bad", "`bad_words`"),
        ({"beam_width": 65}, "beam_width", "<= 64"),
        ({"lora_task_id": 0}, "lora_task_id", "`adapters`"),
        (
            {"draft_logits": {"shape": [1, 2], "dtype": "float32", "data": "AAAAAA=="}},
            "draft_logits",
            "4 bytes",
        ),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(fields, param, says):
    with pytest.raises(Refusal, match=re.escape(says)) as caught:
        parse_request({"messages": HELLO} | fields)
    assert caught.value.param == param
    assert re.split(r"[\[.]", param)[0] in str(caught.value)


def test_harmless_neutral_and_null_fields_change_nothing():
    nulls = dict.fromkeys([*ChatRequest.__struct_fields__, *REFUSED])
    body = nulls | dict.fromkeys(IGNORED, "x") | NO_OP_VALUES | {"messages": HELLO}
    assert parse_request(body) == parse_request({"messages": HELLO})


def test_a_whole_float_counts_as_an_integer():
    whole = {"max_tokens": 48, "n": 2, "seed": -7, "top_k": 5, "logprobs": 1, "prompt": "a"}
    floats = {name: float(value) for name, value in whole.items() if name != "prompt"}
    assert repr(parse_request(whole | floats)) == repr(parse_request(whole))
    for name, value in (("max_tokens", 48.5), ("seed", 1e18)):  # the second has lost digits
        with pytest.raises(Refusal, match="got `float`"):
            parse_request(whole | {name: value})


def test_every_field_of_openais_api_is_known_by_name():
    assert set(CompletionCreateParamsBase.__annotations__) <= REQUEST_NAMES


def test_the_docs_name_every_field_and_every_flag():
    def named(page):
        return set(re.findall(r"`(\w+)[`:]", (DOCS / page).read_text()))

    assert named("requests.md") | named("decoding.md") >= REQUEST_NAMES
    assert set(FLAGS) <= named("errors.md")


def test_a_message_dumped_by_openais_sdk_is_valid_history():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    reply = ChatCompletionMessage(role="assistant", tool_calls=[call], annotations=[]).model_dump()
    request = parse_request({"messages": [*HELLO, reply]})
    assert request.messages[1].tool_calls[0].function.name == "f"


def test_a_partial_body_needs_no_messages_but_is_checked():
    check_fields({"max_tokens": 5, "tool_choice": "required"})
    with pytest.raises(Refusal, match="did you mean `temperature`"):
        check_fields({"temprature": 0})


@pytest.mark.parametrize(
    ("under", "over", "merged"),
    [
        ({"n": 2, "seed": 1}, {"n": 3, "seed": None}, {"n": 3, "seed": 1}),
        ({"max_tokens": 1}, {"max_completion_tokens": 2}, {"max_completion_tokens": 2}),
        ({"max_tokens": 1}, {"max_completion_tokens": None}, {"max_tokens": 1}),
        ({"response_format": 1}, {"structured_outputs": 2}, {"structured_outputs": 2}),
        (
            {"chat_template_kwargs": {"a": 1, "b": 1}},
            {"chat_template_kwargs": {"b": 2}},
            {"chat_template_kwargs": {"a": 1, "b": 2}},
        ),
    ],
)
def test_an_overlay_wins_under_either_name_unless_it_is_null(under, over, merged):
    assert overlay(under, over) == merged
