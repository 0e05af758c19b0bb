import pytest

from batchmill.protocol.errors import Refusal
from batchmill_workers.text.spelling import PIECE
from tests.support.models import BINS, HELLO, TIDES
from tests.workers.prompt.engine_info import change_info


async def test_a_hopeless_prompt_is_refused_after_its_first_piece(parrot):
    engine = await parrot()
    tokenizer, lengths = engine.responder._tokenizer, []
    encode = tokenizer.encode
    tokenizer.encode = lambda text: lengths.append(len(text)) or encode(text)
    with pytest.raises(Refusal, match="too long"):
        await engine.ask(messages=[{"role": "user", "content": "tide " * 200_000}])
    assert lengths == [PIECE]


# JSON inside JSON is the one way for a lone surrogate to get past a submit.
HALF_A_CHARACTER = [
    *HELLO,
    {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}],
    },
]

REMOTE = {"properties": {"a": {"$ref": "http://127.0.0.1:1/schema.json"}}}


async def test_a_row_beats_the_config_which_beats_the_models_defaults(parrot):
    engine = await parrot(defaults={"max_tokens": 9, "top_p": 0.5, "temperature": 0.75})
    await engine.ask(max_completion_tokens=4, top_p=None)
    sampling = engine.samplings[0]
    assert (sampling.max_tokens, sampling.top_p) == (4, 0.5)
    assert (sampling.temperature, sampling.top_k) == (0.75, 7)


@pytest.mark.parametrize(
    ("model", "fields", "param", "says"),
    [
        ("thinker", {"messages": [{"role": "user", "content": "x" * 5000}]}, "messages", "4096"),
        ("thinker", {"messages": [{"role": "user", "content": "x" * 2**21}]}, "messages", "4096"),
        ("thinker", {"min_tokens": 4090}, "messages", "min_tokens"),
        ("thinker", {"prompt_token_ids": [99999]}, "prompt_token_ids", "vocabulary"),
        ("plain", {"prompt_token_ids": [9], "tools": [TIDES]}, "tools", "format is unknown"),
        (
            "thinker",
            {"prompt_token_ids": [9], "add_generation_prompt": True},
            "add_generation_prompt",
            "needs `messages`",
        ),
        ("thinker", {"stop_token_ids": [99999]}, "stop_token_ids", "vocabulary"),
        ("thinker", {"logit_bias": {"99999": 1}}, "logit_bias", "vocabulary"),
        ("thinker", {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "`tools`"),
        ("plain", {"reasoning_effort": "low"}, "reasoning_effort", "chat template"),
        ("thinker", {"structured_outputs": {"json": REMOTE}}, "structured_outputs", "127.0.0.1"),
        ("thinker", {"structured_outputs": {"json": "{"}}, "structured_outputs", "not a JSON"),
        ("thinker", {"structured_outputs": {"json": {"type": "x"}}}, "structured_outputs", "valid"),
        ("thinker", {"messages": HALF_A_CHARACTER, "sanitize": False}, "messages", "surrogate"),
        ("plain", {"tools": [TIDES]}, "tools", "profile.chat_template"),
        ("plain", {"messages": [{"role": "tool", "content": "x"}]}, "messages[0]", "drops a tool"),
        ("llama-2-7b-base", {}, "messages", "profile.chat_template"),
        ("mistral-7b-v0.3", {"messages": HELLO * 2}, "messages", "alternate"),
        (
            "smollm3",
            {
                "messages": [{"role": "system", "content": "/system_override"}, *HELLO],
                "tools": [TIDES],
            },
            "tools",
            "drops them",
        ),
    ],
)
async def test_a_row_that_the_model_cannot_run_is_refused(parrot, model, fields, param, says):
    engine = await parrot(model)
    with pytest.raises(Refusal, match=says) as caught:
        await engine.ask(**fields)
    assert caught.value.param == param
    assert (caught.value.code == "context_length_exceeded") == ("too long" in str(caught.value))
    assert not engine.samplings


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        (lambda: {"tools": [BINS] * 8193}, "tools", "more than 8,192 functions"),
        (
            lambda: {"structured_outputs": {"choice": ["a"] * 100_001}},
            "structured_outputs",
            "more than 100,000 texts",
        ),
        (
            lambda: {"structured_outputs": {"regex": "a" * 2**22}},
            "structured_outputs",
            "the limit is 4,194,304",
        ),
        (
            lambda: {"structured_outputs": {"regex": "a" * 2**17}, "n": 1024},
            "structured_outputs",
            "with an `n` of 1024 the limit is 131,072",
        ),
        (lambda: user("<|turn|>" * 300_000), "messages", "more than 262,144 times"),
        (lambda: user(" " * 2**22), "messages", "4,194,304 can be tokenized"),
        (lambda: {"prompt": [9] * 3000, "echo": True, "n": 1024}, "echo", "lower `n`"),
    ],
)
async def test_a_row_over_a_limit_on_size_is_refused(parrot, fields, param, says):
    engine = await parrot()
    change_info(engine, max_model_len=2**17)
    with pytest.raises(Refusal, match=says) as caught:
        await engine.ask(**fields())
    assert caught.value.param == param
    assert not engine.samplings


async def test_a_prompt_of_a_million_characters_runs_if_it_fits(parrot):
    engine = await parrot()
    change_info(engine, max_model_len=2**21)
    assert (await engine.ask(**user("tide " * 2**18), return_token_ids=False))["content"] == "Hi"
