"""Three formats that are learned from their templates, written by a scripted model in real vLLM."""

import json

import pytest
import pytest_asyncio

from batchmill.config import ModelConfig, ProfileConfig
from batchmill_workers.model import load_model
from batchmill_workers.respond import Responder
from census.turns import Writer
from tests.support import scripted_model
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


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    Writer(TEMPLATES["ids"]).write_folder(root / "metadata", [TEMPLATES[name] for name in SCRIPTS])
    scripted_model.build(root / "metadata", folder := root / "model", SCRIPTS)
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
