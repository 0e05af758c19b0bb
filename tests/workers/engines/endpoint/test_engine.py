"""The engine on a stand-in for SGLang's server, which can also fail as any server may."""

import asyncio
import json
import shutil

import pytest
from msgspec.structs import replace

from batchmill.config import Endpoint, ModelConfig
from batchmill.protocol import Refusal, ServiceError
from batchmill_workers.engines import EngineDead, endpoint
from batchmill_workers.engines.endpoint import engine
from batchmill_workers.engines.endpoint.survey import is_named_alike
from batchmill_workers.offline import Preflight
from batchmill_workers.profile import identity_of
from batchmill_workers.respond import Responder
from tests.support.models import CALL, HELLO, NORTH, TIDES, ask, row_of
from tests.support.sglang import SglangStandIn

pytestmark = pytest.mark.slow  # for the import of transformers

KEY = "sk-very-secret"
LONG = "One two three four five six seven."


@pytest.fixture
def server(built):
    with SglangStandIn(built("thinker")) as running:
        yield running


def config_for(*servers, key_variable=None, named=None, **config):
    urls = [server.url + "/v1/" for server in servers]
    config = {"source": servers[0].loaded, "stall_seconds": 0.01} | config
    return ModelConfig(endpoint=Endpoint(urls, key_variable, named), **config)


@pytest.fixture
async def start(server, monkeypatch):
    monkeypatch.setattr(engine, "BUSY_SECONDS", 0)
    monkeypatch.setattr(endpoint, "RETRY_SECONDS", 0.02)
    started = []

    async def start(config=None, **how):
        started.append(await Responder.start("m", config or config_for(server), **how))
        return started[-1]

    yield start
    for responder in started:
        await responder.close()


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("stop", [[], ["never"]], ids=["whole", "streamed"])
async def test_reasoning_calls_and_scores_are_read_from_token_ids(server, start, incremental, stop):
    server.settings["incremental_streaming_output"] = incremental
    server.script = f"<think>Look.</think>{CALL}<|done|> More"
    result = await ask(
        await start(), tools=[TIDES], stop=stop, logprobs=True, top_logprobs=2, temperature=0
    )
    assert (result["reasoning"], result["calls"], result["flags"]) == ("Look.", [NORTH], [])
    assert result["usage"]["prompt_tokens_details"]["cached_tokens"] == 3
    scores = result["logprobs"]["content"]
    assert {(s["logprob"], s["top_logprobs"][0]["logprob"]) for s in scores} == {(-2, -1)}
    assert server.requests[-1]["input_ids"] == result["prompt_token_ids"]


async def test_the_context_and_the_cache_are_the_servers(server, start):
    info = (await start()).engine.info
    assert (info.max_model_len, info.cache_tokens, info.identity) == (511, 18_000, "sglang 1.0.1")
    with pytest.raises(ServiceError, match="has a context of 511 tokens, and not 600"):
        await start(config_for(server, engine={"max_model_len": 600}))


async def test_a_sequence_goes_on_past_an_eos_that_only_the_server_has(server, start):
    server.own_eos, server.script = {server.tokenizer.token_to_id("X")}, "aXbXc<|done|>"
    server.holds_grammars = False
    responder = await start()
    assert (await ask(responder))["content"] == "aXbXc"
    cut = await ask(responder, max_tokens=2)
    assert (cut["content"], cut["finish_reason"]) == ("aX", "length")


async def test_a_schema_goes_as_rules_and_an_owners_name_as_a_digest(server, start):
    server.script = "true<|eos|>"
    body = {"prompt": "Is it?", "structured_outputs": {"json": {"type": "boolean"}}}
    await (await start()).respond(row_of(body), owner="ada")
    assert '"true"' in server.requests[-1]["sampling_params"]["ebnf"]
    assert len(server.requests[-1]["cache_salt"]) == 64


async def test_a_stop_string_aborts_the_request(server, start):
    responder = await start()
    server.script, server.pause = LONG * 20, 0.005
    assert (await ask(responder, stop="two"))["content"].strip() == "One"
    while not server.aborted:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert responder.engine.load.sequences == 0


@pytest.mark.parametrize("stop", [[], ["never"]], ids=["whole", "streamed"])
@pytest.mark.parametrize("faults", [[1], [502, 500], [0], [429, 503] * 4], ids=str)
async def test_a_passing_failure_leaves_the_answer_as_it_was(server, start, faults, stop):
    responder = await start()
    server.script, server.faults = LONG + "<|done|>", list(faults)
    assert (await ask(responder, stop=stop))["content"] == LONG
    assert server.faults == []


@pytest.mark.parametrize(
    ("faults", "said"),
    [([400], "refuses"), ([500] * 3, "runs others"), ([504] * 3, "runs others")],
    ids=str,
)
async def test_a_row_fails_alone_if_the_server_runs_others(server, start, faults, said):
    responder = await start()
    server.faults = list(faults)
    with pytest.raises(Refusal, match=f"{said}.*It went wrong"):
        await ask(responder)
    assert (await ask(responder))["content"] == "Hi"


@pytest.mark.parametrize("how", ["gone", "broken", "mid-grammar"])
async def test_any_other_failure_is_the_engines_death(server, start, how):
    responder, fields = await start(), {}
    server.is_broken = how == "broken"
    if how == "gone":
        server.stop()
    if how == "mid-grammar":
        server.faults, fields = [1], {"stop": "never", "structured_outputs": {"regex": "Hi"}}
    with pytest.raises(EngineDead, match=f"the server {server.url} is away"):
        await ask(responder, **fields)


async def test_a_server_that_is_busy_in_vllms_words_is_asked_again(server, start):
    responder = await start()
    server.busy, server.faults = "Please try again later or on a different instance.", [503] * 8
    assert (await ask(responder))["content"] == "Hi"


async def test_a_servers_cap_on_tokens_cuts_no_answer(server, start):
    responder = await start()
    server.script, server.cap = LONG + "<|done|>", 3
    assert (await ask(responder))["content"] == LONG
    with pytest.raises(Refusal, match="ends every answer after 3 tokens"):
        await ask(responder, presence_penalty=0.5)


async def test_a_server_that_fails_as_it_is_met_is_not_taken_to_lack_grammars(server, start):
    server.is_broken = True
    with pytest.raises(ServiceError, match="is away"):
        await start()
    server.is_broken, server.faults = False, [500]
    assert (await ask(await start(), structured_outputs={"regex": "Hi"}))["content"] == "Hi"


async def test_an_idle_engine_notices_that_its_server_is_away(server, start, monkeypatch):
    monkeypatch.setattr(engine, "IDLE_SECONDS", 0.01)
    responder = await start()
    server.stop()
    with pytest.raises(EngineDead):
        while not responder.engine.check():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_a_start_waits_for_its_own_server_and_says_so(server, start, built):
    with SglangStandIn(built("thinker")) as second:
        second.stop()
        config, causes = config_for(server, second), []
        assert [second.url in cause for cause in endpoint.check_servers(config)] == [True]
        with pytest.raises(ServiceError, match=f"{second.url} is away"):
            await start(config, rank=1)

        def on_wait(cause):
            causes.append(cause)
            second.start()

        await ask(await start(replace(config, stall_seconds=60), rank=1, on_wait=on_wait))
        assert (len(causes), server.requests) == (1, [])
        with pytest.raises(ServiceError, match="has not stopped yet"):
            await start(config, rank=2)
    server.stop()
    with pytest.raises(ServiceError, match="check the URL"):
        endpoint.check_servers(config)


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["a"]},
        {"beam_width": 2},
        {"no_repeat_ngram_size": 2},
        {"draft_input_ids": [5]},
        {"allowed_token_ids": [5]},
        {"prompt_logprobs": 1},
        {"seed": 1, "temperature": 1},
        {"temperature": 0.5, "logprobs": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_what_the_server_cannot_do_is_refused_by_name(start, fields):
    with pytest.raises(Refusal) as refused:
        await ask(await start(), **fields)
    assert (refused.value.param, refused.value.code) == (
        next(iter(fields)),
        "unsupported_parameter",
    )


async def test_a_server_that_holds_no_grammar_gets_none(server, start):
    server.holds_grammars = False
    with pytest.raises(Refusal, match=r"`response_format`.*--reasoning-parser"):
        await ask(await start(), response_format={"type": "json_object"})


async def test_another_model_tokenizer_or_adapter_is_refused_at_the_start(server, start, tmp_path):
    config = config_for(server)
    with pytest.raises(ServiceError, match="has no adapter tuned"):
        await start(replace(config, adapters={"tuned": server.loaded}))
    other = shutil.copytree(server.loaded, tmp_path / "other")
    with pytest.raises(ServiceError, match=r"as served, and not .*other.*`endpoint.model`"):
        await start(replace(config, source=str(other)))
    await start(config_for(server, source=str(other), named="served"))
    state = json.loads((other / "tokenizer.json").read_text())
    words = state["model"]["vocab"]
    words["m"], words["w"] = words["w"], words["m"]
    (other / "tokenizer.json").write_text(json.dumps(state))
    with pytest.raises(ServiceError, match="has another tokenizer"):
        await start(config_for(server, source=str(other), named="served"))


@pytest.mark.parametrize(
    ("loaded", "is_alike"),
    [
        ("Qwen/Qwen3-8B", True),
        ("/models/qwen3-8b/", True),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/0a1b", True),
        ("Qwen/Qwen3-8B-FP8", False),
        ("someone/Qwen3-8B", False),
        ("/model", False),
    ],
)
def test_a_model_is_known_by_its_name_wherever_it_lies(loaded, is_alike):
    assert is_named_alike(loaded, "Qwen/Qwen3-8B") == is_alike


async def test_the_key_reaches_its_server_and_nothing_else(server, start, built, monkeypatch):
    config = config_for(server, key_variable="THE_KEY")
    with pytest.raises(ServiceError, match="set THE_KEY"):
        await start(config)
    monkeypatch.setenv("THE_KEY", f"{KEY}\n")
    with pytest.raises(ServiceError, match=r"wants another key \(Unauthorized: Bearer \[its key\]"):
        await start(config)
    server.key = KEY
    assert (await ask(await start(config)))["content"] == "Hi"
    with SglangStandIn(built("thinker"), KEY) as elsewhere:
        server.redirect = elsewhere.url
        with pytest.raises(ServiceError, match="answers 307"):
            await start(config)


async def test_a_cache_keeps_no_answer_that_the_servers_context_has_cut(server, start, built):
    responder = await start()
    server.script = "xy" * 600
    row = replace(row_of({"prompt_token_ids": [50] * 400}), cache_key=b"key")
    assert (await responder.respond(row)).identity is None
    server.script = "Hi<|done|>"
    identity = (await responder.respond(row)).identity
    moved = replace(config_for(server), endpoint=Endpoint(["http://127.0.0.1:1"]))
    assert identity == identity_of(moved, built("thinker"))
    assert identity.key != identity_of(replace(moved, endpoint=None), built("thinker")).key


def test_rows_are_checked_with_no_server(server):
    server.stop()
    preflight = Preflight(config_for(server, engine={"max_model_len": 64}))
    assert preflight.plan(row_of({"messages": HELLO})).sampling.max_tokens < 64
    with pytest.raises(Refusal, match="bad_words"):
        preflight.plan(row_of({"messages": HELLO, "bad_words": ["a"]}))
