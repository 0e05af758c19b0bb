"""The model repeats its prompt, and a config then teaches the profile to read that."""

import json
import shutil
from pathlib import Path

import pytest

from batchmill import InvalidInput
from batchmill_workers.profile import locate
from tests.support.files import read_csv
from tests.support.http import running_api
from tests.support.queue import MODEL, json_lines, numbered, row

pytestmark = pytest.mark.slow  # it imports vLLM

PROFILE = {"reasoning": {"open": "((", "close": "))"}}


@pytest.fixture
def config():
    Path("config.yaml").write_text(
        json.dumps({"models": {"m": {"source": MODEL, "profile": PROFILE}}})
    )
    return ["--config", "config.yaml"]


def test_results_are_finished_again_and_the_batch_is_left(
    served, rig, cli, url, config, monkeypatch
):
    rows = [row("((Hm.))Noon.", n=2), row("((Cut"), row("raise"), {"n": 0}, *numbered(200)]
    batch = served.submit(rows, model="m")
    batch.wait()
    cli("results", batch.id, "-o", "before.jsonl", "--url", url)
    before = json_lines(Path("before.jsonl").read_text())
    ran = sum(engine.sequences for engine in rig.engines.values())
    cli("reparse", batch.id, "-o", "again.jsonl", "--url", url, *config)
    after = json_lines(Path("again.jsonl").read_text())
    body = after[0]["response"]["body"]
    assert [(c["message"]["reasoning"], c["message"]["content"]) for c in body["choices"]] == [
        ("Hm.", "Noon.")
    ] * 2
    assert body["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert after[1]["batchmill"]["flags"] == ["empty", "unclosed_reasoning"]
    assert after[2:4] == before[2:4]
    for old, new in zip(before[4:], after[4:], strict=True):
        assert old["response"]["body"].pop("system_fingerprint") != new["response"]["body"].pop(
            "system_fingerprint"
        )
        assert old == new
    assert next(batch.results()).content == "((Hm.))Noon."
    assert sum(engine.sequences for engine in rig.engines.values()) == ran
    monkeypatch.setenv("BATCHMILL_API_KEY", "secret")
    with running_api(url, "default:secret") as address:
        cli("reparse", batch.id, "-o", "again.csv", "--url", address, *config)
    assert [line["content"] for line in read_csv("again.csv")[:2]] == ["Noon."] * 2


def test_another_models_tokens_are_refused(served, cli, url):
    other = shutil.copytree(locate(MODEL), "other", ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = json.loads((file := Path(other, "tokenizer.json")).read_text())
    words = tokenizer["model"]["vocab"]
    words["."], words["!"] = words["!"], words["."]
    file.write_text(json.dumps(tokenizer))
    (batch := served.submit([row("Noon.")])).wait()
    with pytest.raises(InvalidInput, match="another tokenizer"):
        cli("reparse", batch.id, "-o", "again.jsonl", "--url", url, "--model", other)
