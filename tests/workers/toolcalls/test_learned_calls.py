"""Formats that are learned from a template, tried as the census tries other people's."""

import re
import time

import pytest

from batchmill.protocol import Function, parse_request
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
    assert [outcome for outcome in report.outcomes.values() if outcome.verdict != "exact"] == []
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


FIELDS = {
    "a": {"type": "string"},
    "b": {"type": "boolean"},
    "u": {"type": ["string", "array"]},
    "n": {"type": "array"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "additionalProperties": {"type": "string"}}
NAMES = ("f", "mcp:f", "Get Tides")
ODD = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in NAMES]
A = "<parameter=a>\nx\n</parameter>\n"
F = ("f", {"a": "x"})


def tagged(body, name="f"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def given(key, value):
    return tagged(f"<parameter={key}>\n{value}\n</parameter>\n")


def numbered(name, arguments):
    return f"<|tool_call_begin|>{name}:0<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"


@pytest.mark.parametrize(
    ("name", "raw", "calls"),
    [
        ("tagged", tagged(A) + "</tool_call>", [F]),
        ("tagged", tagged(A).removesuffix("</tool_call>") + tagged(A), [F, F]),
        ("tagged", tagged(f"{A}</function>\n<function=f>\n{A}"), [F, F]),
        ("tagged", tagged(f"<parameter=u>\ny\n{A}"), [("f", {"u": "y", "a": "x"})]),
        ("tagged", tagged("", "mcp:f") + tagged("", "Get Tides"), [(n, {}) for n in NAMES[1:]]),
        ("tagged", given("b", "TRUE"), [("f", {"b": True})]),
        ("tagged", given("u", '["y"]'), [("f", {"u": ["y"]})]),
        ("tagged", given("u", "3"), [("f", {"u": "3"})]),
        ("tagged", given("more", "3"), [("f", {"more": "3"})]),
        (
            "tagged",
            given("a", "<parameter>1</parameter>"),
            [("f", {"a": "<parameter>1</parameter>"})],
        ),
        ("kimi-k2", numbered("f", '{"a": "x"}'), [F]),
        ("kimi-k2", numbered("functions.mcp:f", ""), [("mcp:f", {})]),
        (
            "quote tokens",
            '<|run|>f{a:"x",my key:<|q|><|q|>,}<|/run|>',
            [("f", {"a": "x", "my key": ""})],
        ),
        ("python", '<|run|>[f(a="x\\\ny\\ud83d\\ude00")]', [("f", {"a": "xy😀"})]),
        (
            "python",
            '<|run|>[f(a=r"""x\n\\y""", u="""1\r\n2""")]',
            [("f", {"a": "x\n\\y", "u": "1\r\n2"})],
        ),
    ],
)
def test_a_call_that_departs_a_little_from_its_template_is_read(name, raw, calls):
    found = parsed(name, raw, tools=ODD)
    assert (found["calls"], found["content"], found["flags"]) == (calls, None, [])


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        pytest.param("tagged", tagged(f"{A}</parameter>\n"), id="closed twice"),
        pytest.param(
            "tagged", tagged("<parameter=u>\ny\n") + "\n" + tagged(A)[:-30] + A, id="unclosed"
        ),
        pytest.param("tagged", given("n", "[" * 900 + "]" * 900), id="deep"),
        pytest.param("python", f"<|run|>[f(n=0x{'f' * 5000})]", id="huge number"),
        pytest.param("quote tokens", "<|run|>f{n:[1 2]}<|/run|>", id="two numbers"),
    ],
)
def test_a_call_that_cannot_be_read_for_certain_is_flagged(name, raw):
    found = parsed(name, raw, tools=ODD)
    assert found["calls"] == [] and "invalid_tool_call" in found["flags"]


def test_a_long_run_of_one_character_is_read_in_time():
    spaces, word = "x" + " " * 200_000 + "y", "x" * 200_000
    assert parsed("tagged", given("a", spaces), tools=ODD)["calls"] == [("f", {"a": spaces})]
    started = time.process_time()
    parsed("python", f"<|run|>[f(a={word})]", tools=ODD)
    parsed("python", "x" + " \n" * 100_000, tools=ODD)
    assert time.process_time() - started < 10


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        SCHEMA,
        {"oneOf": [{"properties": FIELDS, "required": [key]} for key in "ab"]},
        {"properties": FIELDS | {"c": {"$ref": "#/properties/a"}}},
    ],
)
def test_tags_have_no_grammar_that_would_narrow_a_schema(schema):
    grammar = model_named("tagged").tool_format.grammar
    assert grammar([Function("f", parameters=schema)], True) is None
    assert grammar([Function("f", parameters={"properties": FIELDS}), Function("g")], True)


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
