"""Rows with `prompt`, on an engine that says what it is told."""

import json
import re

import pytest
from openai.types.completion_create_params import CompletionCreateParamsBase
from tokenizers import processors

from batchmill.protocol.errors import Refusal
from batchmill.protocol.requests.bad_fields import IGNORED, REFUSED
from batchmill.protocol.requests.request import ChatRequest, parse_request
from batchmill.protocol.stored import Row, record_for
from tests.support import scripted_model
from tests.support.models import HELLO, TIDES, Parrot, as_openai, shared


def test_every_field_of_openais_api_is_known_by_name():
    known = {*ChatRequest.__struct_fields__, *IGNORED, *REFUSED}
    assert set(CompletionCreateParamsBase.__annotations__) <= known


@pytest.mark.parametrize(("given", "meant"), [("", ""), (["a"], "a"), ([1], [1]), ([[1]], [1])])
def test_one_prompt_is_taken_in_each_of_its_forms(given, meant):
    request = parse_request({"prompt": given, "best_of": 1, "suffix": "", "stream": False})
    assert (request.prompt, request.is_completion) == (meant, True)


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"prompt": ["a", "b"]}, "prompt", "a row of its own"),
        ({"prompt": [[1], [2]]}, "prompt", "a row of its own"),
        ({"prompt": [[]]}, "prompt", "empty"),
        ({"prompt": [1, "a"]}, "prompt[1]", "got `str`"),
        ({"prompt": 7}, "prompt", "got `int`"),
        ({"messages": HELLO}, "messages", "cannot go with `prompt`"),
        ({"tools": [TIDES]}, "tools", "cannot go with `prompt`"),
        ({"tool_choice": "required"}, "tool_choice", "lacks"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "cannot go with `prompt`"),
        ({"suffix": "end"}, "suffix", "fill-in-the-middle"),
        ({"best_of": 3}, "best_of", "`cumulative_logprob`"),
        ({"logprobs": -1}, "logprobs", "from 0"),
        ({"prompt": None, "messages": HELLO, "logprobs": 2}, "logprobs", "`bool`"),
        ({"prompt": None, "messages": HELLO, "echo": True}, "echo", "needs `prompt`"),
        ({"prompt": None, "messages": HELLO, "max_tokens": 0}, "max_tokens", ">= 1"),
    ],
)
def test_a_refusal_names_the_field(fields, param, says):
    with pytest.raises(Refusal, match=re.escape(says)) as caught:
        parse_request({"prompt": "a"} | fields)
    assert caught.value.param == param


async def test_a_prompt_gets_no_template_and_sixteen_tokens(parrot):
    engine = await parrot(defaults={"chat_template_kwargs": {"thinking": True}})
    result = await engine.ask(" x" * 20, prompt="<|turn|>a", n=2)
    assert result["prompt_token_ids"] == engine.tokenizer.encode("<|turn|>a").ids
    loaded = as_openai(result["body"])
    assert [(c.text, c.finish_reason) for c in loaded.choices] == [(" x" * 8, "length")] * 2
    assert (loaded.usage.prompt_tokens, loaded.usage.completion_tokens) == (2, 32)
    assert result["flags"] == ["truncated"]


async def test_the_text_is_stopped_and_cleaned_but_not_split(parrot):
    engine = await parrot(defaults={"max_tokens": 99})
    result = await engine.ask("\n<think>a\x1c</think>b<|done|>c", prompt="<think>")
    assert (result["text"], result["flags"]) == ("\n<think>a</think>b", ["sanitized"])
    result = await engine.ask("<think>a. b</think>", prompt="x", stop=".")
    assert (result["text"], result["finish_reason"], engine.sent) == ("<think>a", "stop", 3)
    await engine.ask("yes", prompt="x", structured_outputs={"choice": ["yes"]})
    assert engine.samplings[-1].structure == {"choice": ["yes"]}


@pytest.mark.parametrize("echo", [False, True])
async def test_logprobs_have_the_shape_of_the_completions_api(parrot, echo):
    result = await (await parrot()).ask("éc", prompt="ab", logprobs=1, echo=echo, n=2)
    choice, skip = as_openai(result["body"]).choices[1], 0 if echo else 2
    assert choice.text == "abéc"[skip:]
    assert choice.logprobs.tokens == ["a", "b", r"bytes:\xc3", r"bytes:\xa9", "c"][skip:]
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 3][skip:]
    assert choice.logprobs.token_logprobs == [0, -2, -2, -2, -2][skip:]
    assert choice.logprobs.top_logprobs[-1] == {"~": -1, "c": -2}


async def test_a_prompt_can_be_scored_with_nothing_generated(parrot):
    engine = await parrot()
    ids = engine.tokenizer.encode("ab").ids
    result = await engine.ask(prompt=ids, echo=True, logprobs=0, max_tokens=0)
    assert (result["text"], result["usage"]["completion_tokens"]) == ("ab", 0)
    assert result["logprobs"]["top_logprobs"] == [{"a": 0}, {"b": -2}]


async def test_a_base_model_completes_after_one_bos_and_refuses_a_chat(tmp_path):
    scripted_model.build(shared("models", "llama-2-7b-base"), tmp_path / "m")
    engine = Parrot(tmp_path / "m")
    with_bos = Parrot(tmp_path / "m").tokenizer
    with_bos.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    with_bos.save(str(tmp_path / "m/tokenizer.json"))
    await engine.start(tmp_path / "m")
    a = engine.tokenizer.token_to_id("a")
    for fields, ids in (
        ({"prompt": "a"}, [1, a]),
        ({"prompt": "<s>a"}, [1, a]),
        ({"prompt": ""}, [1]),
        ({"prompt": [a]}, [a]),
        ({"prompt": "a", "add_special_tokens": False}, [a]),
    ):
        result = await engine.ask("b</s>c", **fields)
        assert (result["prompt_token_ids"], result["text"]) == (ids, "b")
    echoed = await engine.ask("b", prompt="aa", echo=True, logprobs=0)
    assert (echoed["text"], echoed["logprobs"]["text_offset"]) == ("aab", [0, 0, 1, 2])
    with pytest.raises(Refusal, match=r"no chat template.*send `prompt`"):
        await engine.ask(messages=HELLO)


@pytest.mark.parametrize(
    ("prompt", "says"), [("", "empty"), ([99999], "vocabulary"), ("x" * 4096, "too long")]
)
async def test_a_prompt_that_the_model_cannot_run_is_refused(parrot, prompt, says):
    with pytest.raises(Refusal, match=says) as caught:
        await (await parrot()).ask(prompt=prompt)
    assert caught.value.param == "prompt"


async def test_a_retry_replaces_only_the_chosen_choices(parrot):
    engine = await parrot()
    respond, body = engine.responder.respond, b'{"prompt": "a", "n": 2, "max_tokens": 1}'
    first = Row(0, 1, "r", body)
    earlier = record_for(first, await respond(first), 1)
    again = Row(0, 1, "r", body, changes=b'{"max_tokens": 9}', earlier=earlier, redo=(1,))
    loaded = as_openai(json.loads((await respond(again)).body))
    assert [(c.index, c.text) for c in loaded.choices] == [(0, "H"), (1, "Hi")]
    assert loaded.usage.completion_tokens == 3
