"""A thinking budget on scripted models of three formats, through real vLLM and its grammars."""

import json

import pytest
import pytest_asyncio

from batchmill.config import Delimiters, ModelConfig, ProfileConfig
from batchmill_workers.model import load_model
from batchmill_workers.respond import Responder
from tests.support import scripted_model
from tests.support.models import BINS, OWN, Scripted, altered, running

pytestmark = [pytest.mark.engine, pytest.mark.asyncio(loop_scope="module")]

THOUGHTS = ["One.", " Two.", " Three."]
# One model knows all three, and each profile reads it in one of them.
SCRIPTS = {
    "channels": ["<|channel|>", "analysis", "<|message|>", *THOUGHTS, "<|end|>", "<|return|>"],
    "tokens": ["<think>", *THOUGHTS, "</think>", "Prose.", "<|return|>"],
    "spelled": ["[[th", "ink]]", *THOUGHTS, "[[/think]", "]", "Prose.", "<|return|>"],
}
PLAIN = "{% for m in messages %}{{ m.content }}<|return|>{% endfor %}Answer:"
PROFILES = {
    "channels": ProfileConfig(),
    "tokens": ProfileConfig(chat_template=PLAIN, reasoning=Delimiters("<think>", "</think>")),
    "spelled": ProfileConfig(chat_template=PLAIN, reasoning=Delimiters("[[think]]", "[[/think]]")),
}
SCHEMA = {"properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("thinking")
    added = json.loads((OWN / "channels/tokenizer_config.json").read_text())["added_tokens_decoder"]
    for text in ("<think>", "</think>"):
        added[str(len(added))] = {"content": text, "special": False}
    metadata = altered("channels", root, tokenizer_config={"added_tokens_decoder": added})
    scripted_model.build(metadata, folder := root / "model", SCRIPTS)
    async with running(folder) as first:
        configs = {name: ModelConfig(str(folder), profile=p) for name, p in PROFILES.items()}
        yield {
            name: Scripted(
                folder, Responder("m", config, load_model(config), first.responder.engine)
            )
            for name, config in configs.items()
        }


@pytest.mark.parametrize("budget", [0, 2])
@pytest.mark.parametrize("name", SCRIPTS)
async def test_the_budget_holds_and_the_answer_obeys_its_schema(models, name, budget):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "object"} | SCHEMA}}
    fields = {"thinking_token_budget": budget, "response_format": wanted, "max_tokens": 400}
    result = await models[name].say(name, **fields)
    assert (result["reasoning"] or "") == "".join(THOUGHTS[:budget])
    assert result["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget
    assert (json.loads(result["content"]), result["flags"]) == ({"ok": 1}, [])


@pytest.mark.parametrize("name", ["tokens", "spelled"])
async def test_the_model_answers_freely_after_its_budget(models, name):
    for budget, reasoning in ((1, "One."), (9, "One. Two. Three.")):
        result = await models[name].say(name, thinking_token_budget=budget)
        assert (result["reasoning"], result["content"], result["flags"]) == (
            reasoning,
            "Prose.",
            [],
        )


async def test_a_call_can_follow_the_budget(models):
    fields = {"tools": [BINS], "tool_choice": "required", "max_tokens": 400}
    result = await models["channels"].say("channels", thinking_token_budget=1, **fields)
    assert (result["reasoning"], result["calls"][0], result["flags"]) == ("One.", ("bins", {}), [])
