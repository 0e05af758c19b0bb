"""Tiny scripted models of each format, through real vLLM."""

import asyncio
import contextlib
import json

import numpy as np
import psutil
import pytest
import pytest_asyncio
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from batchmill.protocol import Refusal, parse_request
from batchmill_workers.engines import admission
from batchmill_workers.engines.engine import EngineDead
from batchmill_workers.offline import Preflight
from batchmill_workers.prompt import plan_for
from tests.support import scripted_model
from tests.support.models import BINS, HELLO, NORTH, TIDES, altered, ask, row_of, running

pytestmark = [pytest.mark.engine, pytest.mark.asyncio(loop_scope="module")]

BODY = '\n{"name": "tides", "arguments": {"harbour": "North"}}\n'

SCRIPTS = {
    "ends": ["Hello", " there.", "<|done|>", " More", " again"],
    "calls": [
        "<think>",
        "Look it up.",
        "</think>",
        "\n\n",
        "<tool_call>",
        BODY,
        "</tool_call>",
        "<|eos|>",
    ],
    "stops": ["<think>", "Task: add.", "</think>", "13 Ta", "sk: next", " and on"],
    "dirty": ["Tea\x1c", " is \x1b[1mup", "<|spare|>", "\x07.", "<|eos|>"],
    "json": ["<think>", "Not JSON.", "</think>", '{"harbour": "North"}', "<|eos|>"],
}


def write_adapter(model, out):
    """An adapter under which the prompt's last token leads straight to " More"."""
    weights = load_file(model / "model.safetensors")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    state = weights["model.embed_tokens.weight"][tokenizer.token_to_id("<|done|>")].argmax()
    tensors = {}
    for name, target in (("v_proj", 0), ("o_proj", state)):
        down, up = np.zeros((8, 128), np.float32), np.zeros((128, 8), np.float32)
        down[0, 0], up[target, 0] = 1, 4
        stem = f"base_model.model.model.layers.0.self_attn.{name}"
        tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    out.mkdir()
    save_file(tensors, out / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "o_proj"], "peft_type": "LORA"}
    (out / "adapter_config.json").write_text(json.dumps(config))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("thinker")
    # vLLM would index its logits with the id that is out of range.
    metadata = altered("thinker", root, generation_config={"eos_token_id": [1, 10**6]})
    scripted_model.build(metadata, root / "model", SCRIPTS)
    write_adapter(root / "model", root / "adapter")
    async with running(root / "model", adapters={"tuned": str(root / "adapter")}) as model:
        yield model


async def test_a_turn_ends_on_an_eos_that_only_the_template_reveals(model):
    result = await model.say("ends", min_tokens=1)
    assert (result["content"], result["finish_reason"]) == ("Hello there.", "stop")
    assert (result["token_ids"][-1], result["flags"]) == (3, [])


async def test_ignore_eos_lifts_every_eos_and_leaves_the_rows_own_stops(model):
    result = await model.say("ends", ignore_eos=True, max_tokens=5)
    assert (result["content"], result["finish_reason"]) == ("Hello there. More again", "length")
    again = result["token_ids"][-1]
    for own in ({"stop": " again"}, {"stop_token_ids": [again]}):
        result = await model.say("ends", ignore_eos=True, **own)
        assert (result["content"], result["finish_reason"]) == ("Hello there. More", "stop")


async def test_the_models_own_default_limit_applies(model):
    before = model.responder.engine.steps
    result = await model.say("stops")
    assert model.responder.engine.steps >= before + 199
    assert result["usage"]["completion_tokens"] == 200
    assert result["flags"] == ["truncated", "repetition"]


async def test_a_loop_is_ended_early(model):
    result = await model.say("stops", stop_on_repetition=True, max_tokens=4000)
    assert (result["finish_reason"], result["flags"]) == ("length", ["truncated", "repetition"])
    assert result["usage"]["completion_tokens"] < 100


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "tides"}}},
        {"parallel_tool_calls": False},
    ],
)
async def test_reasoning_and_then_a_tool_call(model, fields):
    result = await model.say("calls", tools=[TIDES, BINS], **fields)
    assert (result["reasoning"], result["content"]) == ("Look it up.", None)
    assert (result["calls"], result["finish_reason"]) == ([NORTH], "tool_calls")
    assert result["usage"]["completion_tokens_details"]["reasoning_tokens"] == 1


async def test_tool_choice_decides_whatever_the_model_would_say(model):
    unwanted = await model.say("calls", tools=[TIDES], tool_choice="none")
    assert (unwanted["calls"], unwanted["content"]) == ([], f"<tool_call>{BODY}</tool_call>")
    off = {"chat_template_kwargs": {"thinking": False}}
    forced = await model.say("ends", tools=[BINS], tool_choice="required", **off)
    assert (forced["calls"][0], forced["flags"]) == (("bins", {}), [])


async def test_structure_starts_after_reasoning(model):
    wanted = {"type": "json_schema", "json_schema": {"schema": TIDES["function"]["parameters"]}}
    result = await model.say("json", response_format=wanted)
    assert (result["reasoning"], result["content"]) == ("Not JSON.", '{"harbour": "North"}')
    result = await model.say("json", structured_outputs={"choice": ["yes"]})
    assert (result["reasoning"], result["content"]) == ("Not JSON.", "yes")


async def test_template_arguments_can_open_reasoning(model):
    result = await model.say("json", chat_template_kwargs={"thinking": True})
    assert result["prompt_token_ids"][-1] == 4
    assert (result["reasoning"], result["raw"].reasoning_open) == ("Not JSON.", True)


async def test_a_stop_is_spared_in_reasoning_and_then_ends_generation(model):
    result = await model.say("stops", stop="Task:", max_tokens=4000)
    assert (result["reasoning"], result["content"]) == ("Task: add.", "13 ")
    assert (result["finish_reason"], result["usage"]["completion_tokens"]) == ("stop", 5)
    assert model.responder.engine._llm.get_num_unfinished_requests() == 0


async def test_control_characters_are_gone(model):
    result = await model.say("dirty")
    assert (result["content"], result["flags"]) == ("Tea is up.", ["sanitized"])
    assert (await model.say("dirty", sanitize=False))["content"] == "".join(SCRIPTS["dirty"][:4])


async def test_an_adapter_is_chosen_by_name_and_changes_the_output(model):
    fields = {"temperature": 0, "max_tokens": 1}
    base = await ask(model.responder, **fields)
    tuned = await ask(model.responder, model="tuned", **fields)
    assert (tuned["model"], tuned["content"]) == ("tuned", " More")
    assert base["content"] != " More"

    # Rows of both kinds now share the engine's steps.
    long = asyncio.create_task(model.say("stops", model="tuned", ignore_eos=True, max_tokens=4000))
    for _ in range(3):
        assert (await ask(model.responder, **fields))["content"] == base["content"]
    assert long.cancel()
    await asyncio.wait([long])


async def test_fewer_long_sequences_fit_than_short_ones(model):
    max_concurrency = []
    for length in (1, 4000):
        await ask(model.responder, prompt=[1000] * length, max_tokens=3)
        max_concurrency.append(model.responder.engine.max_concurrency)
    assert max_concurrency[0] == model.responder.engine.info.max_num_seqs > max_concurrency[1] > 1


async def test_the_load_counts_sequences_until_they_end_or_are_aborted(model):
    engine = model.responder.engine
    row = asyncio.create_task(model.say("stops", ignore_eos=True, max_tokens=4000, n=2))
    while engine.load.sequences < 2:
        await model.say("ends")
    assert engine.load.sequences == 2 and row.cancel()
    await asyncio.wait([row])
    assert engine.load.sequences == 0


async def test_cancelling_aborts_the_generation(model):
    llm = model.responder.engine._llm
    row = asyncio.create_task(model.say("stops", max_tokens=4000, n=2))
    while llm.get_num_unfinished_requests() < 2:
        await model.say("ends")
    row.cancel()
    await asyncio.wait([row])
    assert (row.cancelled(), llm.get_num_unfinished_requests()) == (True, 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 2**63 - 1, "n": 2},
        {"seed": -(2**63), "top_k": 2**31 - 1, "top_p": 1e-300},
        {"temperature": 1e-300, "repetition_penalty": 0.01},
        {"min_p": 1, "repetition_penalty": 100},
        {"min_tokens": 3, "structured_outputs": {"choice": ["a"]}},
        {"bad_words": ["a"], "structured_outputs": {"choice": ["a"]}},
        {"ignore_eos": True, "structured_outputs": {"choice": ["a"]}},
        {"bad_words": [" "]},
        {"bad_words": ["x" * 4000]},
        {"logit_bias": dict.fromkeys(map(str, range(1100)), 1)},
        {"min_tokens": 1, "stop_token_ids": list(range(200))},
        {"logprobs": True, "top_logprobs": 10**6},
        {"prompt_logprobs": 10**6},
        {"prompt_token_ids": [0], "prompt_logprobs": 1},
        {"structured_outputs": {"regex": "(\x00"}},
        {"structured_outputs": {"regex": r"(?<=a)\1"}},
        {"structured_outputs": {"grammar": "root ::= missing"}},
        {"structured_outputs": {"structural_tag": '{"format": {"type": "token", "token": 99999}}'}},
        {"structured_outputs": {"json": {"$ref": "#/nowhere"}}},
        {"structured_outputs": {"json": {"$ref": "#"}}},
        {"structured_outputs": {"json": {"enum": []}}},
        {"structured_outputs": {"json": {}}},
        {"structured_outputs": {"json": {"type": "integer", "minimum": 5, "maximum": 1}}},
    ],
    ids=lambda fields: str(fields)[:70],
)
async def test_no_row_kills_the_engine(model, fields):
    modes = [{"chat_template_kwargs": {"thinking": on}} for on in (False, None)]
    for mode in [{}] if "prompt_token_ids" in fields else modes:
        with contextlib.suppress(Refusal):
            await ask(model.responder, max_tokens=6, **fields, **mode)
    assert (await model.say("ends"))["content"] == "Hello there."


@pytest.fixture(scope="module")
def preflight(model):
    return Preflight(model.responder._config)


def forced(schema):
    return {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}


def token(name):
    tag = {"type": "structural_tag", "format": {"type": "token", "token": name}}
    return {"structural_tag": json.dumps(tag)}


NOWHERE = {"type": "object", "properties": {"at": {"$ref": "#/definitions/time"}}}
USABLE = [
    {"json": NOWHERE | {"definitions": {"time": {"type": "string", "format": "time"}}}},
    {"json": {}},
    {"json": {"type": "array", "uniqueItems": True}},
    {"json": {"type": "object", "default": {"type": "string", "format": {}}}},
    {"json": {"type": "object", "properties": {"next": {"$ref": "#"}}}},
    {"json": '{"type": "string", "pattern": "^(a+)+$"}'},
    {"json_object": True},
    {"regex": r"\d{3}-é"},
    {"choice": ['"', "a\nb", "\\"]},
    {"grammar": 'root ::= "a" | "b"'},
    token("<tool_call>"),
    forced(TIDES["function"]["parameters"]),
]
UNUSABLE = [
    {"json": NOWHERE},
    {"json": "false"},
    {"json": {"enum": []}},
    {"json": {"type": "integer", "minimum": 5, "maximum": 1}},
    {"json": {"type": "array", "minItems": 3, "maxItems": 1}},
    {"json": {"type": "string", "pattern": "(a"}},
    {"json": '{"const": ' + "[" * 400 + "]" * 400 + "}"},
    {"regex": "(a"},
    {"regex": r"(a)\1"},
    {"grammar": "root ::= missing"},
    {"grammar": "start: missing"},
    {"grammar": " "},
    {"structural_tag": '{"type": "structural_tag", "format": {"type": "none"}}'},
    token("<no such token>"),
    forced(NOWHERE),
]


async def runs_in_vllm_alone(model, preflight, body):
    """Whether the row passes vLLM's own check, and the engine then compiles its grammar."""
    from vllm.exceptions import VLLMClientError
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    engine, info = model.responder.engine, replace(preflight.info, admit=None)
    plan = plan_for(preflight.model, preflight.tokenizer, info, parse_request(body), None)
    asked = SamplingParams(structured_outputs=StructuredOutputsParams(**plan.sampling.structure))
    config = engine._llm.vllm_config
    try:
        asked.verify(config.model_config, None, config.structured_outputs_config, info.tokenizer)
        return all(
            [output.ended_by async for output in engine.generate(plan.prompt, plan.sampling)]
        )
    except (VLLMClientError, Refusal):
        return False


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("given", [*USABLE, *UNUSABLE], ids=lambda given: str(given)[:70])
async def test_check_refuses_the_grammars_that_the_engine_does(model, preflight, given, thinking):
    body = given if "tools" in given else {"structured_outputs": given}
    body = body | {"messages": HELLO, "max_tokens": 2}
    body["chat_template_kwargs"] = {"thinking": thinking}
    if given in USABLE:
        preflight.plan(row_of(body))
        assert (await ask(model.responder, **body))["token_ids"]
        return
    with pytest.raises(Refusal, match="does not compile") as in_check:
        preflight.plan(row_of(body))
    with pytest.raises(Refusal) as in_replica:
        await ask(model.responder, **body)
    assert str(in_check.value) == str(in_replica.value)
    assert not await runs_in_vllm_alone(model, preflight, body)


async def test_a_grammar_that_is_too_slow_to_compile_never_reaches_the_engine(model, monkeypatch):
    monkeypatch.setattr(admission, "GRAMMAR_SECONDS", 0.01)
    bounded = {f"p{n}": {"type": "string", "maxLength": 50 + n} for n in range(3000)}
    with pytest.raises(Refusal, match="cannot be compiled: it takes too long"):
        await ask(model.responder, structured_outputs={"json": {"properties": bounded}})
    assert (await model.say("ends"))["content"] == "Hello there."


async def test_the_engines_death_is_reported(model):
    row = asyncio.create_task(model.say("stops", max_tokens=4000))
    await model.say("ends")
    (core,) = model.responder.engine._llm.engine_core.resources.engine_manager.processes
    psutil.Process(core.pid).kill()
    with pytest.raises(EngineDead):
        await row
    with pytest.raises(EngineDead):
        model.responder.engine.check()
    with pytest.raises(EngineDead):
        await model.say("ends")
