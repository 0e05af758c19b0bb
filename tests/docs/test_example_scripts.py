"""The examples as processes, on the real queue and replica code. The engine reads a script."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import read_csv
from tests.support.http import running_api
from tests.support.models import Actor
from tests.support.queue import ROOT

pytestmark = pytest.mark.slow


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
    engine = Actor(built("thinker"), monkeypatch)

    def run(lines, *command):
        engine.lines = lines
        rig.add_replica()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | address | {"PATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout, engine.samplings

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


@pytest.mark.parametrize("address", ["http"], indirect=True)
def test_the_agent_calls_tools_until_it_can_answer(example):
    def call(name, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    def lines(prompt):
        told = ["", *re.findall(r"<\|turn\|>tool\n(.*?)<\|done\|>", prompt)][-1]
        if told:
            return call("high_tide", harbour=told) if told.isalpha() else f"{told}."
        if asked := re.search(r"at (\w+) harbour\?", prompt):
            return call("high_tide", harbour=asked[1])
        return call("harbour_of", ship="Heron") if "Heron" in prompt else "Morning!"

    said, _ = example(lines, sys.executable, ROOT / "examples/agent.py", "m")
    assert [line.partition(" -> ")[2] for line in said.splitlines()] == [
        "06:12.",
        "07:40.",
        "Error: LookupError: the harbours are North and South.",
        "Morning!",
    ]


@pytest.mark.parametrize("address", ["redis"], indirect=True)
def test_the_best_answers_are_kept_and_a_second_run_pays_for_nothing(example):
    scores = {"bread": iter("2513"), "millstone": iter("4444")}

    def lines(prompt):
        if graded := re.search(r"Answer: Worth (\d)", prompt):
            return f'{{"score": {graded[1]}}}'
        return next((f"Worth {next(left)}" for word, left in scores.items() if word in prompt), "")

    def written(folder):
        _, samplings = example(lines, sys.executable, ROOT / "examples/best_of.py", "m", folder)
        files = [Path(folder, name).read_text() for name in ("sft.jsonl", "dpo.jsonl")]
        return [list(map(json.loads, text.splitlines())) for text in files], len(samplings)

    (sft, (pair,)), _ = first = written("first")
    assert [[message["content"] for message in line["messages"]] for line in sft] == [
        ["Why does bread rise?", "Worth 5"],
        ["What does a millstone do?", "Worth 4"],
    ]
    assert [*pair["prompt"], *pair["chosen"]] == sft[0]["messages"]
    assert pair["rejected"] == [{"role": "assistant", "content": "Worth 1"}]
    assert written("second") == first


@pytest.mark.parametrize("address", ["redis"], indirect=True)
def test_a_long_document_is_summarized_in_chunks_and_then_as_a_whole(example, url):
    def lines(prompt):
        return " ".join(dict.fromkeys(re.findall(r"#\d+", prompt)))

    Path("notes").mkdir()
    Path("notes/long.md").write_text("".join(f"#{n} {'x' * 1400}\n" for n in range(24)))
    Path("notes/short.md").write_text("#99")
    program = ["--program", ROOT / "examples/summarize.py", "--model", "m", "--url", url]
    example(lines, "batchmill", "run", "notes", "--documents", *program, "-o", "out.csv")
    assert [(line["summary"], line["chunks"], line["calls"]) for line in read_csv("out.csv")] == [
        (" ".join(f"#{n}" for n in range(24)), "12", "15"),
        ("#99", "1", "1"),
    ]
