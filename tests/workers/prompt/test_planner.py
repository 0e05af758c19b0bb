"""Chats and embeddings on their way from a row to the engine."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from batchmill.protocol import EMBEDDINGS_URL, Refusal, Row, parse_row
from batchmill_workers.engines import Pooled, Pooler
from tests.support.models import HELLO, Parrot, row_of

TEXTS = pytest.mark.parametrize("texts", [["Hi"], ["Hi" * 500] * 5], ids=["inline", "in a thread"])


def embedding_row(texts, **fields):
    parsed = parse_row({"url": EMBEDDINGS_URL, "body": {"input": texts} | fields}, {})
    return Row(0, 1, "a", parsed.body, kind=parsed.kind)


@pytest.fixture
async def embedder(built):
    async def run(given, urgent):
        engine.samplings.append(given)
        return Pooled(bytes(4))

    engine = Parrot(built("thinker"))
    tokenizer = SimpleNamespace(backend_tokenizer=engine.tokenizer)
    engine.info = replace(engine.info, tokenizer=tokenizer, pooler=Pooler("embed", 1, False, run))
    return await engine.start(built("thinker"))


async def test_a_chat_gets_the_models_name_and_its_owners_salt(parrot):
    engine = await parrot()
    row = row_of({"messages": HELLO, "cache_salt": "own"})
    completion = await engine.responder.respond(row, urgent=True, owner="ada")
    assert json.loads(completion.body)["model"] == "m"
    assert [(each.cache_salt, each.urgent) for each in engine.samplings] == [("3 ada own", True)]


@TEXTS
async def test_embeddings_get_the_models_name_and_their_owners_salt(embedder, texts):
    row = embedding_row(texts, cache_salt="own")
    completion = await embedder.responder.respond(row, owner="ada")
    assert json.loads(completion.body)["model"] == "m"
    assert [given.cache_salt for given in embedder.samplings] == ["3 ada own"] * len(texts)


@TEXTS
async def test_a_row_for_the_other_kind_of_model_is_refused(parrot, embedder, texts):
    with pytest.raises(Refusal, match="this model generates text"):
        await (await parrot()).responder.respond(embedding_row(texts))
    with pytest.raises(Refusal, match="this model only embeds text"):
        await embedder.ask(prompt="".join(texts))
