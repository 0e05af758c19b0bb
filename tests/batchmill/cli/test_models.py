import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from batchmill.cli import models
from tests.support.models import OWN

THINKER = str(OWN / "thinker")


def run(*arguments, **options):
    app = typer.Typer()
    app.command()(models.inspect)
    app.command()(models.parse)
    return CliRunner().invoke(app, list(map(str, arguments)), **options)


def test_inspect_prints_a_line_for_each_model_and_names_one_that_is_missing():
    result = run("inspect", "--json", THINKER, "./nowhere", OWN / "plain")
    thinker, plain = map(json.loads, result.stdout.splitlines())
    assert (thinker["eos_token_ids"], thinker["turn_end_token"]) == ([1, 3], "<|done|>")
    assert plain["tool_call"] is None
    assert (result.exit_code, result.stderr.count("nowhere")) == (1, 1)


def test_inspect_says_where_each_fact_came_from(tmp_path):
    config = tmp_path / "service.yaml"
    config.write_text(
        json.dumps({"models": {"m": {"source": THINKER, "profile": {"extra_eos": [8]}}}})
    )
    shown = run("inspect", "m", "--config", config).stdout
    assert "3 <|done|>  (the template's end of a turn)" in shown
    assert "8 <|spare|>  (the config)" in shown
    assert "<think> 4 ... </think> 5  (template)" in shown


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": -1}, "`n`"),
        ({"tools": [{"function": {"name": "f"}}]}, "drops tools"),
        ({"reasoning_effort": "low"}, "not supported by this model's chat template"),
        ({"structured_outputs": {"json": {"type": "word"}}}, "structured_outputs"),
    ],
)
def test_parse_refuses_what_a_run_would(fields, cause):
    line = {"model": str(Path(THINKER).with_name("plain")), "raw": "a", "request": fields}
    assert cause in json.loads(run("parse", "-", input=json.dumps(line)).stdout)["error"]["message"]


def test_parse_gives_each_line_a_result_or_an_error(tmp_path):
    good = json.dumps({"model": THINKER, "raw": "a\u2028b!c", "request": {"stop": "!"}, "x": 1})
    file = tmp_path / "raw.jsonl"
    file.write_text(f'\ufeff{good}\r\n\n{{"model"\n{{"model": "m"}}\n{good}')
    result = run("parse", file)
    first, broken, lacking, last = map(json.loads, result.stdout.splitlines())
    assert first == last
    assert (first["message"]["content"], first["finish_reason"]) == ("a\u2028b", "stop")
    assert (broken["error"]["line"], lacking["error"]["line"]) == (3, 4)
    assert "`raw`" in lacking["error"]["message"]
    assert result.exit_code == 3
    assert run("parse", "-", input=good).exit_code == 0
