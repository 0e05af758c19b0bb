"""vLLM's real server beside our own engine, on a scripted model or on ENDPOINT_MODEL."""

import json
import os
import signal
import subprocess
import sys

import pytest
import pytest_asyncio
from tokenizers import Tokenizer

import batchmill
from batchmill.config import Endpoint, ModelConfig
from batchmill_workers.profile import locate
from batchmill_workers.respond import Responder
from benchmarks.contenders import LOCAL, flags_for
from tests.support import scripted_model
from tests.support.models import BINS, NORTH, OWN, SMALL, TIDES, ask
from tests.support.processes import free_port
from tests.support.queue import row, until
from tests.workers.engines.vllm_engine.test_engine import SCRIPTS

pytestmark = pytest.mark.engine
on_the_engines_loop = pytest.mark.asyncio(loop_scope="module")

REAL = os.environ.get("ENDPOINT_MODEL")
KEY = "sk-very-secret"
ENGINE = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "block_size": 32}
ENGINE |= {"max_num_seqs": 32}
ENGINE |= {"kv_cache_memory_bytes": 1 << 29} if REAL else SMALL
MOOD = {"type": "object", "required": ["mood", "stars"], "additionalProperties": False}
MOOD["properties"] = {"mood": {"enum": ["glad", "gloomy", "sad"]}, "stars": {"enum": [1, 2, 10]}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "mood", "schema": MOOD}}
REQUESTS = {
    "ends": ("ends", {}),
    "stop string": ("stops", {"stop": ["Task:", " you"]}),
    "sanitized": ("dirty", {"min_tokens": 1, "repetition_penalty": 1.1}),
    "call": ("calls", {"tools": [TIDES]}),
    "forced call": ("calls", {"tools": [BINS], "tool_choice": "required"}),
    "schema": ("ends", {"response_format": SCHEMA, "return_confidence": True, "max_tokens": 200}),
    "choices": (
        "ends",
        {
            "structured_outputs": {"choice": ["yes", 'yes,\t"or"\b', "no"]},
            "return_confidence": True,
        },
    ),
    "budget": ("json", {"thinking_token_budget": 0}),
    # Before its biases, the scripted model has ties among the likeliest tokens.
    "logprobs": ("ends", {"logprobs": True, "top_logprobs": 3 if REAL else 0, "n": 2}),
    "scored prompt": ("ends", {"prompt": "The mill", "echo": True, "logprobs": 2}),
    "seeded": ("ends", {"temperature": 1, "seed": 7, "top_k": 5, "logit_bias": {}}),
    "allowed": ("ends", {"allowed_token_ids": [50, 51], "logit_bias": {}}),
}
if REAL:  # which neither reasons nor has a format for several tools
    del REQUESTS["call"], REQUESTS["budget"]


class VllmServe:
    def __init__(self, folder, log):
        self.folder, self.log, self.port = folder, log, free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
        given = {"model": str(self.folder), "host": "127.0.0.1", "port": self.port, "api_key": KEY}
        given |= {"distributed_executor_backend": "uni", "served_model_name": "theirs"}
        environment = os.environ | LOCAL | {"TORCHDYNAMO_DISABLE": "1"}
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # or the CPU build overrides `uni`
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, *flags_for(given | ENGINE)],
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("endpoint")
    if not REAL:
        scripted_model.build(OWN / "thinker", root / "model", SCRIPTS)
    serving = VllmServe(locate(REAL) if REAL else root / "model", root / "log")
    serving.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHMILL_ENDPOINT_KEY", KEY)
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        yield serving
    serving.kill()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def both(server):
    folder = str(server.folder)
    own = await Responder.start("m", ModelConfig(folder, ENGINE))
    endpoint = Endpoint([server.url], "BATCHMILL_ENDPOINT_KEY")
    theirs = await Responder.start("m", ModelConfig(folder, endpoint=endpoint))
    yield own, theirs
    await own.close()
    await theirs.close()


def biases_of(server, script):
    """Off its script, the scripted model would fill any grammar with white space."""
    if REAL:
        return {}
    tokenizer = Tokenizer.from_file(str(server.folder / "tokenizer.json"))
    blanks = {str(tokenizer.encode(blank).ids[-1]): -5 for blank in "\t\n\r "}
    return blanks | json.loads((server.folder / "scripts.json").read_text())[script]


def leaves(value, path=""):
    """Without what is new in each answer."""
    if not isinstance(value, dict | list):
        return {path: value}
    own = ("id", "created", "system_fingerprint", "prompt_tokens_details")
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for n, its in parts if n not in own for k, v in leaves(its, f"{path}/{n}").items()}


@on_the_engines_loop
@pytest.mark.parametrize("name", REQUESTS)
async def test_an_answer_equals_that_of_our_own_engine(server, both, name):
    script, fields = REQUESTS[name]
    fields = {"temperature": 0, "max_tokens": 60, "logit_bias": biases_of(server, script)} | fields
    own, theirs = [await ask(responder, **fields) for responder in both]
    # A prefix that one has cached can move a last digit.
    assert leaves(theirs["body"]) == pytest.approx(leaves(own["body"]), abs=1e-3)
    if name == "call":
        assert (theirs["reasoning"], theirs["calls"]) == ("Look it up.", [NORTH])
    if "return_confidence" in fields:
        assert all(0 < (each or 0) <= 1 for each in theirs["confidence"].values()), theirs[
            "content"
        ]


@on_the_engines_loop
async def test_what_the_engine_knows_of_the_model_is_the_same(both):
    facts = ("max_model_len", "vocab_size", "defaults", "cache_tokens")
    own, theirs = ([getattr(each.engine.info, name) for name in facts] for each in both)
    assert theirs == own


@pytest.mark.skipif(not REAL, reason="it starts Ray and a second server: make check-endpoint")
def test_killing_the_server_in_a_batch_loses_and_blames_no_row(server, both, tmp_path):
    fields = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    rows = [row(f"Row {number}") | fields for number in range(200)]
    with batchmill.local(str(server.folder), endpoint=server.url, state_dir=tmp_path) as client:
        batch = client.submit(rows)
        until(lambda: batch.status().succeeded, 300)
        server.kill()
        until(lambda: f"{server.url} is away" in (batch.status().waiting or ""), 120)
        assert batch.status().pending
        server.start()
        results = list(batch.results())
    assert [(each.line, each.error, each.attempts) for each in results] == [
        (number + 1, None, 1) for number in range(len(rows))
    ]
    assert {each.usage.completion_tokens for each in results} == {fields["max_tokens"]}
    assert KEY not in (tmp_path / "service.log").read_text()
