"""Three formats that are learned from their templates, written by a scripted model in real vLLM.

Row programs run on the same engine, so that it need not load again.
"""

import asyncio
import json

import pyarrow
import pydantic
import pytest
import pytest_asyncio

from batchmill import AsyncClient
from batchmill.config import ModelConfig, ProfileConfig
from batchmill_workers.model import load_model
from batchmill_workers.respond import Responder
from census.turns import Writer
from tests.support import scripted_model, simulated
from tests.support.formats import TEMPLATES
from tests.support.models import BINS, NORTH, TIDES, Scripted, running

pytestmark = [pytest.mark.engine, pytest.mark.asyncio(loop_scope="module")]

ARGUMENTS = json.dumps(NORTH[1])
# The model is a table of each piece's successor, so no script has a token twice.
SCRIPTS = {
    "addressed": [" for=tides", "<|say|>", "<|do|>", ARGUMENTS, "<|over|>"],
    "plain words": ["Mus", "ing: ", "Hm.", "\nRep", "ly: ", "Noon.", "<|over|>"],
    "ids": ["Soon.", "[USE]", "tides", "[KEY]", "k3x9q7w10", "[WITH]", ARGUMENTS, "<|over|>"],
}
# The prompt of any turn but the first ends with a plus, so the model says something else then.
TURNS = TEMPLATES["ids"] + "{{ '+' if add_generation_prompt and messages | length > 2 }}"
LATER = {
    "told": ["+", "Noon.", "<|over|>"],
    "wrong": ['{"hour": 25}', "<|over|>"],
    "mended": ["+", '{"hour": 6}', "<|over|>"],
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    Writer(TEMPLATES["ids"]).write_folder(root / "metadata", [TEMPLATES[name] for name in SCRIPTS])
    scripted_model.build(root / "metadata", folder := root / "model", SCRIPTS | LATER)
    async with running(folder) as first:
        found = {}
        for name in SCRIPTS:
            config = ModelConfig(str(folder), profile=ProfileConfig(chat_template=TEMPLATES[name]))
            responder = Responder("m", config, load_model(config), first.responder.engine)
            found[name] = Scripted(folder, responder)
        yield found


async def test_a_message_that_is_addressed_to_a_tool(models):
    result = await models["addressed"].say("addressed", tools=[TIDES], max_tokens=20)
    assert (result["content"], result["calls"], result["flags"]) == (None, [NORTH], [])


async def test_reasoning_between_plain_words(models):
    result = await models["plain words"].say("plain words", stop="m.", max_tokens=20)
    assert (result["reasoning"].strip(), result["content"].strip()) == ("Hm.", "Noon.")
    assert (result["finish_reason"], result["flags"]) == ("stop", [])


async def test_a_call_with_its_own_id_freely_and_under_its_grammar(models):
    free = await models["ids"].say("ids", tools=[TIDES], max_tokens=20)
    assert (free["content"], free["calls"], free["flags"]) == ("Soon.", [NORTH], [])
    assert free["tool_calls"][0]["id"] == "k3x9q7w10"
    fields = {"tools": [BINS], "tool_choice": "required", "parallel_tool_calls": False}
    forced = await models["ids"].say("ids", **fields, max_tokens=200)
    assert (forced["calls"], forced["flags"]) == ([("bins", {})], [])
    assert forced["raw"].text.startswith("[USE]bins[KEY]")


class OnItsLoop:
    """An engine for a replica on another thread."""

    def __init__(self, engine):
        self.engine, self.loop = engine, asyncio.get_running_loop()

    def __getattr__(self, name):
        return getattr(self.engine, name)

    async def generate(self, *arguments, **named):
        async def whole():
            return [output async for output in self.engine.generate(*arguments, **named)]

        done = asyncio.run_coroutine_threadsafe(whole(), self.loop)
        for output in await asyncio.wrap_future(done):
            yield output

    async def close(self):
        """The module's other tests still need it."""


@pytest_asyncio.fixture(loop_scope="module")
async def mapped(models, rig, url, monkeypatch):
    """Runs a program on one row, by way of the queue and a replica, and with these scripts."""
    scripted = models["ids"]
    config = ModelConfig(str(scripted.folder), profile=ProfileConfig(chat_template=TURNS))
    engine = OnItsLoop(scripted.responder.engine)

    async def responder(name, _):
        return Responder(name, config, load_model(config), engine)

    async def run(program, first, later):
        bias = scripted.biases[first] | scripted.biases[later]
        del bias[str(scripted.tokenizer.token_to_id("+"))]  # only a prompt has it
        overrides = {"logit_bias": bias, "temperature": 0, "max_tokens": 20}
        async with AsyncClient(url) as client:
            table = await client.map(pyarrow.table({"n": [1]}), program, overrides=overrides)
        return table.to_pylist()[0]

    monkeypatch.setattr(simulated, "responder", responder)
    rig.add_replica(stall_seconds=120)
    return run


async def test_a_program_answers_the_models_call_and_gets_its_reply(mapped):
    def tides(harbour: str):
        return f"{harbour}: 12:00"

    async def program(row, llm):
        reply = await llm.chat("When?", tools=[tides])
        return {"said": [message["content"] for message in reply.history]}

    row = await mapped(program, "ids", "told")
    assert (row["error"], row["flags"], row["calls"]) == (None, "", 2)
    assert row["said"] == ["When?", "Soon.", "North: 12:00", "Noon."]


async def test_a_program_has_the_model_repair_what_its_class_rejects(mapped):
    class Tide(pydantic.BaseModel):
        hour: int

        def model_post_init(self, _):
            assert self.hour < 24, "a day has 24 hours"

    async def program(row, llm):
        reply = await llm.chat("When?", schema=Tide, repairs=1, show_schema=False)
        return {"hour": reply.parsed.hour, "told": reply.history[2]["content"]}

    row = await mapped(program, "wrong", "mended")
    assert (row["error"], row["hour"], row["calls"]) == (None, 6, 2)
    assert "a day has 24 hours" in row["told"]
