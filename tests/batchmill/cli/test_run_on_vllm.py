"""Everything real: the commands, Redis, Ray Serve and vLLM."""

import json
import re
import shutil

import pytest

from batchmill_workers.profile.source import locate
from tests.support.queue import (
    CHATS,
    MODEL,
    ROOT,
    as_computed,
    command,
    json_lines,
    row,
    write_rows,
)

pytestmark = pytest.mark.engine


def test_run_answers_the_example_and_refuses_only_the_bad_rows(tmp_path):
    example = (ROOT / "examples/questions.jsonl").read_text().splitlines()
    rows = write_rows(tmp_path / "in.jsonl", [*example, "{oops", row("long " * 9000)])
    arguments = ["run", rows, "-o", tmp_path / "out.jsonl", "--model", MODEL]
    done = command(*arguments)
    assert (done.returncode, done.stdout) == (3, ""), done.stderr
    logs = json_lines(done.stderr)
    assert any("loading" in line.get("waiting", "") for line in logs)

    written = (tmp_path / "out.jsonl").read_text()
    bodies = {line["custom_id"]: line["response"]["body"] for line in json_lines(written)}
    texts = {
        id: [c["message"]["content"] for c in b.get("choices", [])] for id, b in bodies.items()
    }
    assert "Paris" in texts["capital"][0]
    assert len(texts["two-samples"]) == 2
    assert texts["one-of"][0] in ("positive", "negative")
    assert set(json.loads(texts["json"][0])) == {"name", "city"}
    assert bodies["line-8"]["error"]["code"] == "context_length_exceeded"
    tokens = sum(body["usage"]["completion_tokens"] for body in bodies.values() if "usage" in body)
    assert logs[-1]["usage"]["completion_tokens"] == tokens

    write_rows(rows, [*example, "{oops"])
    again = command(*arguments, "--engine-args", '{"max_num_seqs": 4}')
    assert [line["event"] for line in json_lines(again.stderr)] == ["rows_refused", "batch_ended"]
    assert (
        as_computed(json_lines((tmp_path / "out.jsonl").read_text()))[:6] == json_lines(written)[:6]
    )


def test_a_strict_run_finds_a_prompt_that_is_too_long_before_anything_starts(tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [row("fine"), row("long " * 9000)])
    done = command("run", rows, "-o", tmp_path / "out.jsonl", "--model", MODEL, "--strict")
    first, cause = done.stderr.splitlines()
    assert (done.returncode, first) == (1, "error: nothing was queued: 1 of 2 rows cannot run")
    assert cause.startswith("  line 2: the prompt is too long")
    assert "8192 tokens" in cause
    assert list(tmp_path.glob("**/service.log")) == []


def test_a_model_that_cannot_load_gives_one_message(tmp_path):
    broken = tmp_path / "broken"
    shutil.copytree(locate(MODEL), broken, ignore=shutil.ignore_patterns("*.safetensors"))
    (broken / "model.safetensors").write_text("not weights")
    rows = write_rows(tmp_path / "in.jsonl", CHATS)
    done = command("run", rows, "-o", tmp_path / "out.jsonl", "--model", broken)
    *logs, message = done.stderr.splitlines()
    assert done.returncode == 1
    assert {line["event"] for line in json_lines("\n".join(logs))} == {"progress"}
    assert message.startswith(f"error: the model {broken} cannot load: ")
    assert "model.safetensors is damaged" in message
    assert re.search("cannot load.*header", message)
    assert not (tmp_path / "out.jsonl").exists()
