"""Formats that are learned from a template, tried as the census tries other people's."""

import re

import pytest

from batchmill.protocol import parse_request
from batchmill_workers.engines import vllm_engine
from batchmill_workers.profile import TOOLS as PROBE_TOOLS
from batchmill_workers.prompt import render
from census.trials import report_on
from census.turns import TOOLS
from tests.support.formats import TEMPLATES
from tests.support.models import HELLO, model_named, parsed

CALLS = {"call", "two calls", "call after text", "nested arguments", "awkward text", "repeated key"}
REASONS = ("addressed", "compound", "plain words")


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_that_the_template_writes_is_read_back(name, tmp_path):
    report = report_on(f"own/{name}", TEMPLATES[name], tmp_path / "model")
    assert [outcome for outcome in report.outcomes.values() if outcome.verdict != "right"] == []
    assert ("reasoning" in report.outcomes) == (name in REASONS)
    if name != "plain words":
        assert (report.reader, CALLS - report.outcomes.keys()) == ("template", set())


@pytest.mark.parametrize(
    ("name", "raw", "ended_by", "calls", "content", "flags"),
    [
        (
            "ids",
            '[USE]berths[KEY]a1[WITH]{"harbour": "a"}[USE]berths[KEY]b[WITH]{"ha',
            "length",
            1,
            'berthsb{"ha',
            ["truncated", "sanitized"],
        ),
        (
            "ids",
            '[USE]berths[KEY]a1[WITH]{"harbour": }',
            "eos",
            0,
            'berthsa1{"harbour": }',
            ["invalid_tool_call", "sanitized"],
        ),
        ("bare names", 'chat\nberth\n{"harbour": "a"}', "eos", 0, 'berth\n{"harbour": "a"}', []),
        ("bare names", "chatter", "eos", 0, "chatter", []),
        (
            "python",
            "<|run|>[berths('a')]<|/run|>",
            "eos",
            0,
            "[berths('a')]",
            ["invalid_tool_call", "sanitized"],
        ),
        (
            "python",
            "<|run|>[berths(harbour=open('a'))]<|/run|>",
            "eos",
            0,
            "[berths(harbour=open('a'))]",
            ["invalid_tool_call", "sanitized"],
        ),
    ],
)
def test_what_is_no_whole_call_stays_text(name, raw, ended_by, calls, content, flags):
    found = parsed(name, raw, ended_by, tools=TOOLS)
    assert (len(found["calls"]), found["content"], found["flags"]) == (calls, content, flags)


def test_a_python_call_has_its_values_as_written():
    raw = """<|run|>[berths(harbour='4\n2', from="1", days="3", depth={'a': null, 'b': -1.5})]"""
    expected = {"harbour": "4\n2", "from": "1", "days": 3, "depth": {"a": None, "b": -1.5}}
    assert parsed("python", raw, tools=TOOLS)["calls"] == [("berths", expected)]


def test_a_model_is_told_of_the_tools_that_its_template_drops():
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    text, _ = render(
        model_named("drops tools"), parse_request({"messages": messages, "tools": TOOLS})
    )
    assert "system: Be brief.\n\n## Tools\n" in text and "\n### berths\nDescription: Looks" in text
    assert "<|with|>tool_call_arguments{additional_tool_calls}<|calls_end|>" in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ids", "tagged", "glm-4.5", "kimi-k2", "deepseek-v3.1"])
def test_a_grammar_takes_the_templates_own_calls_and_needs_what_is_required(name):
    model, accepts = model_named(name), vllm_engine.load("internals").grammar_accepts
    one, two = model.call_samples.one, model.call_samples.two
    one, two = (re.sub(r"call_\w{24}", "x" * 9, text) for text in (one, two))
    several, single = (model.tool_format.grammar(PROBE_TOOLS, flag) for flag in (True, False))
    assert [accepts(several, one), accepts(several, two), accepts(single, two)] == [
        True,
        True,
        False,
    ]
    assert not accepts(several, re.sub(r"call_\w{24}", "x" * 9, model.call_samples.no_arguments))
    assert not accepts(several, re.sub(r"(?<=[\s>])3(?=[\s<,])", "many", one))


def test_a_turn_whose_end_is_no_eos_stops_where_the_user_would_speak():
    found = parsed("own message", "Noon.<|over|><|who|>user: And low water?", "length")
    assert (found["content"], found["finish_reason"], found["flags"]) == ("Noon.", "stop", [])
