"""Real `batchmill serve`, with Ray Serve, vLLM and the HTTP API, which all the tests here share."""

import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import batchmill
from batchmill.config import socket_url
from batchmill.protocol import LISTED_CONTROLS
from batchmill_workers.profile import locate
from tests.support.http import KEYS
from tests.support.models import flat
from tests.support.processes import Watched, free_port
from tests.support.queue import BATCHMILL, MODEL

# In bfloat16 a near tie can fall either way, depending on which rows share a step.
EXACT = json.dumps(
    {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}
    | {"max_model_len": 1024, "block_size": 128, "num_gpu_blocks_override": 32}
)
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
STORY = [{"role": "user", "content": "Tell me a story about a harbour."}]
TABLE = np.random.default_rng(0).normal(0, 0.2, (5, 576)).astype(np.float32)


def write_config(folder):
    """The model has every control, and the adapter "tuned", as PEFT saves one of prompt tuning."""
    (adapter := folder / "tuned").mkdir()
    save_file({"prompt_embeddings": TABLE}, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "PROMPT_TUNING"}))
    model = {"source": MODEL, "controls": LISTED_CONTROLS, "adapters": {"tuned": str(adapter)}}
    (file := folder / "config.yaml").write_text(json.dumps({"models": {MODEL: model}}))
    return file


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    yield from serving(folder, write_config(folder), EXACT)


@pytest.fixture(scope="package")
def pooling_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    models = {name: {"source": name} for name in (EMBEDDER, RERANKER)}
    models[EMBEDDER] |= {"profile": {"prompts": {"query": "ask: "}}, "accept_token_ids": True}
    (config := folder / "config.yaml").write_text(json.dumps({"models": models}))
    yield from serving(folder, config, json.dumps({"dtype": "float32"}))


def serving(folder, config, engine_args):
    environment = os.environ | {"XDG_STATE_HOME": str(folder), "BATCHMILL_API_KEYS": KEYS}
    environment["TORCHDYNAMO_DISABLE"] = "1"  # or the first row with logprobs waits for a compiler
    arguments = [BATCHMILL, "serve", "--config", config, "--engine-args", engine_args]
    with Watched([*arguments, "--port", free_port()], folder / "log", env=environment) as watched:
        url = watched.event("service_ready")["url"]
        queue = socket_url((folder / "batchmill/redis.sock").resolve())
        yield SimpleNamespace(
            url=url, queue=queue, watched=watched, environment=environment, engine_args=engine_args
        )
        watched.alive()
        os.killpg(watched.process.pid, signal.SIGINT)
        assert watched.process.wait() == 0
        assert watched.alive() == []
    for log in (folder / "log", folder / "batchmill/service.log"):
        assert "-secret" not in log.read_text()


@pytest.fixture
def client(service):
    with batchmill.Client(service.queue) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(locate(MODEL))


@pytest.fixture
async def tell(service):
    """The first choice, flat, with the fields of the body."""

    async def tell(**fields):
        prompt = {} if fields.keys() & {"prompt", "prompt_token_ids"} else {"messages": STORY}
        usual = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
        body = (await client.generate(prompt | usual | fields)).body
        return body | flat(body["choices"][0]) | {"body": body}

    async with batchmill.AsyncClient(service.queue) as client:
        yield tell
