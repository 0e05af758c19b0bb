"""Rows through the wheel's own front end and scheduler, with a worker that computes nothing."""

import asyncio
import json
import random

import pytest

from batchmill.config import ModelConfig
from batchmill_workers.profile import locate
from batchmill_workers.respond.responder import Responder
from benchmarks import paced
from tests.support.machine import h100, with_gpus
from tests.support.models import HELLO, ask, flat
from tests.support.queue import MODEL

ENGINE = {"worker_cls": paced.ENGINE["worker_cls"]}  # all else is as on a GPU
DOCUMENT, QUESTION = 400, 100  # tokens
WORDS = range(1000, 3000)  # which the worker writes


@pytest.fixture
def model_with(tmp_path):
    (folder := tmp_path / "model").mkdir()
    return lambda layout: paced.write_model(locate(MODEL), layout, folder)


def test_a_run_gives_each_kind_of_row_its_answer(cli, model_with, tmp_path, monkeypatch):
    schema = {"type": "object", "properties": {"ripe": {"const": True}}, "required": ["ripe"]}
    shape = {"name": "fruit", "schema": schema | {"additionalProperties": False}}
    system = {"role": "system", "content": "Say a word. " * 100}
    rows = {
        "plain": {"max_tokens": 5},
        "samples": {"max_tokens": 3, "n": 2},
        "choice": {"structured_outputs": {"choice": ["yes", "no"]}},
        "schema": {"response_format": {"type": "json_schema", "json_schema": shape}},
        "stop ids": {"stop_token_ids": [*WORDS[:256]], "max_tokens": len(WORDS)},
        "control": {"no_repeat_ngram_size": 2, "max_tokens": 4},
    }
    for number in range(4):
        question = {"role": "user", "content": f"Number {number}"}
        rows[f"shared {number}"] = {"messages": [system, question], "max_tokens": 1}
    envelope = {"method": "POST", "url": "/v1/chat/completions"}
    usual = {"messages": HELLO, "max_tokens": 200, "return_token_ids": True}
    lines = (envelope | {"custom_id": id, "body": usual | row} for id, row in rows.items())
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))

    with_gpus(monkeypatch, h100(0))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    model = "--model", model_with("full attention"), "--engine-args", json.dumps(ENGINE)
    assert cli("run", "in.jsonl", "-o", "out.jsonl", *model).exit_code == 0

    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    bodies = {result["custom_id"]: result["response"]["body"] for result in results}
    assert [*bodies] == [*rows]
    written = [bodies[id]["usage"]["completion_tokens"] for id in ("plain", "samples", "control")]
    assert written == [5, 6, 4]
    first = {id: flat(body["choices"][0]) for id, body in bodies.items()}
    assert first["choice"]["content"] in ("yes", "no")
    assert json.loads(first["schema"]["content"]) == {"ripe": True}
    assert first["stop ids"]["finish_reason"] == "stop"
    assert sorted(cached(bodies[f"shared {number}"]) for number in range(4)) == [0, 384, 384, 384]


@pytest.mark.parametrize(("layout", "shared"), [("sliding window", 384), ("hybrid", DOCUMENT)])
async def test_rows_share_a_document_in_each_other_layout(model_with, layout, shared):
    draw = random.Random(0)
    documents = [draw.choices(WORDS, k=DOCUMENT) for _ in range(3)]
    prompts = [each + draw.choices(WORDS, k=QUESTION) for each in documents for _ in range(4)]
    responder = await Responder.start("m", ModelConfig(model_with(layout), ENGINE))
    try:
        bodies = await asyncio.gather(*(ask(responder, prompt=p, max_tokens=6) for p in prompts))
    finally:
        await responder.close()
    assert [body["usage"]["completion_tokens"] for body in bodies] == [6] * 12
    assert [*map(cached, bodies)] == [0, shared, shared, shared] * 3


def cached(body):
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]
