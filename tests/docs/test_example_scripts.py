"""The examples as processes, on the real queue and replica code. The engine reads a script."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from batchmill.config.model import ModelConfig
from batchmill_workers.engines.engine import EngineLoad
from batchmill_workers.respond.responder import Responder
from tests.support import simulated
from tests.support.files import read_csv
from tests.support.http import running_api
from tests.support.models import Parrot
from tests.support.queue import ROOT

pytestmark = pytest.mark.slow


class Actor(Parrot):
    """An engine that says what `lines` makes of the prompt."""

    steps = 0
    max_concurrency = 16
    load = EngineLoad()

    async def generate(self, prompt, sampling):
        self.script = self.lines(self.tokenizer.decode(prompt, skip_special_tokens=False))
        self.script += "<|done|>"
        async for output in super().generate(prompt, sampling):
            yield output


@pytest.fixture(params=["redis", "http"])
def address(request, url):
    """The variables that name the service."""
    if request.param == "redis":
        yield {"BATCHMILL_REDIS_URL": url}
    else:
        with running_api(url) as base:
            yield {"BATCHMILL_URL": base.removesuffix("/v1"), "BATCHMILL_API_KEY": "ada-secret"}


@pytest.fixture
def example(rig, address, built, monkeypatch):
    engine = Actor(built("thinker"))

    async def factory(_):
        return engine

    def run(lines, *command):
        engine.lines = lines
        rig.add_replica()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | address | {"PATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout, engine.samplings

    config = ModelConfig(str(built("thinker")))
    monkeypatch.setattr(simulated, "responder", lambda m, _: Responder.start(m, config, factory))
    return run


def test_classifying_a_csv_gives_a_column_for_each_field(example):
    def lines(prompt):
        liked = bool(re.search("Kettle: Boils|Café press: The best", prompt))
        sentiment = "positive" if liked else "negative"
        return json.dumps({"sentiment": sentiment, "wants_refund": "money back" in prompt})

    _, samplings = example(lines, ROOT / "examples/classify_csv.sh", "m", "labels.csv")
    wanted = ("custom_id", "Stars", "sentiment", "wants_refund", "flags")
    assert [tuple(line[name] for name in wanted) for line in read_csv("labels.csv")] == [
        ("001", "5", "positive", "false", ""),
        ("002", "1", "negative", "true", ""),
        ("003", "5", "positive", "false", ""),
        ("007", "1", "negative", "false", ""),
    ]
    assert all("wants_refund" in str(sampling.structure) for sampling in samplings)


def test_the_second_round_of_tool_calling_has_each_rows_own_result(example):
    def lines(prompt):
        if result := re.search(r"<\|turn\|>tool\n(.*?)<\|done\|>", prompt):
            return f"At {result[1]}."
        if asked := re.search(r"at (\w+) harbour\?", prompt):
            call = {"name": "high_tide", "arguments": {"harbour": asked[1]}}
            return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
        return "Morning!"

    said, _ = example(lines, sys.executable, ROOT / "examples/tool_rounds.py", "m")
    assert said.splitlines() == ["greeting: Morning!", "north: At 06:12.", "south: At 07:40."]
