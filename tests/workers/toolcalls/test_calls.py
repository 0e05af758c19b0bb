import itertools

import pytest
from structlog.testing import capture_logs

from batchmill.config import ProfileConfig
from batchmill.protocol import Function
from batchmill_workers.engines import vllm_engine
from batchmill_workers.finish import message
from batchmill_workers.model import Model
from batchmill_workers.toolcalls.json_calls import JsonFormat
from tests.support.models import BINS, CALL, NORTH, OWN, TIDES, family, model_named, parsed

PARAMETER = "<parameter=harbour>\nNorth\n</parameter>"

XML = f"<tool_call>\n<function=tides>\n{PARAMETER}\n</function>\n</tool_call>"

KIMI = '<|tool_call_begin|>functions.tides:0<|tool_call_argument_begin|>{"harbour": "North"}'


def calling(name, raw, calls, content=None, flags="", ended_by="eos"):
    return family(name, raw, ended_by, calls, content, flags.split(), id=f"{name}:{raw[-40:]}")


BARE = '{"name": "tides", "parameters": {"harbour": "North"}}'

BROKEN = '<tool_call>{"name": "tides", "arguments": {"harbour": "x}}</tool_call>'

NOT_JSON = CALL.replace('"North"', "NaN")

STRAY_KEY = '<tool_call>{"name": "tides", "harbour": "North"}</tool_call>'

UNCLOSED = CALL.removesuffix("</tool_call>")


@pytest.mark.parametrize(
    ("name", "raw", "ended_by", "calls", "content", "flags"),
    [
        calling("thinker", f"A {CALL} B {CALL} C", [NORTH] * 2, "A  B  C"),
        calling("thinker", UNCLOSED, [NORTH]),
        calling("thinker", UNCLOSED, [], UNCLOSED, "truncated", "length"),
        calling("thinker", BROKEN + CALL, [NORTH], BROKEN, "invalid_tool_call"),
        calling("thinker", NOT_JSON, [], NOT_JSON, "invalid_tool_call"),
        calling("thinker", STRAY_KEY, [], STRAY_KEY, "invalid_tool_call"),
        calling(
            "thinker",
            CALL.replace('"North"', "7"),
            [("tides", {"harbour": 7})],
            None,
            "schema_mismatch",
        ),
        calling("thinker", CALL.replace("North", "a\nb"), [("tides", {"harbour": "a\nb"})]),
        calling(
            "thinker", CALL.replace("North", r"No\ud83drth<|spare|>"), [NORTH], None, "sanitized"
        ),
        calling("thinker", f"<think>{CALL}", [], None, "unclosed_reasoning empty"),
        calling(
            "odd",
            '[DEED][{"name": "tides", "args": {"harbour": "North"}}][/DEED]<|wait|>x',
            [NORTH],
        ),
        calling(
            "channels",
            ' to=functions.tides<|channel|>commentary<|message|>{"harbour": "North"}<|call|>',
            [NORTH],
        ),
        calling(
            "channels",
            '<|channel|>commentary to=functions.tides<|message|>{"har',
            [],
            '{"har',
            "truncated",
            "length",
        ),
        calling(
            "channels",
            "<|channel|>commentary to=functions.tides<|message|>oops",
            [],
            "oops",
            "invalid_tool_call",
        ),
        calling("llama-3.2-3b", BARE, [NORTH]),
        calling("llama-3.2-3b", f"<|python_tag|>{BARE}; {BARE}<|eom_id|>", [NORTH] * 2),
        calling("llama-3.2-3b", f"Looking.\n{BARE}", [NORTH], "Looking."),
        calling("llama-3.2-3b", f"```\n{BARE}\n```", [], f"```\n{BARE}\n```"),
        calling("llama-3.2-3b", '{"name": "Teapot"}', [], '{"name": "Teapot"}'),
        calling("llama-3.2-3b", BARE[:-3], [], BARE[:-3], "invalid_tool_call"),
        calling("mistral-7b-v0.3", f"[TOOL_CALLS] [{BARE}] Done.", [NORTH], "Done."),
        calling(
            "mistral-7b-v0.3",
            f"[TOOL_CALLS] [{BARE}, {BARE[:20]}",
            [NORTH],
            BARE[:20],
            "truncated",
            "length",
        ),
        calling("smollm3", CALL, [NORTH]),
        calling("tagged", CALL, [NORTH]),
        calling(
            "tagged",
            XML.replace("North", "<think>a</think>"),
            [("tides", {"harbour": "<think>a</think>"})],
        ),
        calling(
            "tagged", XML.replace("North", "  a\n\n b "), [("tides", {"harbour": "  a\n\n b "})]
        ),
        calling("tagged", f"Before. {XML} After.", [NORTH], "Before.  After."),
        calling("tagged", XML + XML[:50], [NORTH], XML[:50], "truncated", "length"),
        calling("tagged", XML[:50], [], XML[:50], "invalid_tool_call"),
        calling("tagged", XML.removesuffix("</tool_call>"), [NORTH]),
        calling(
            "tagged",
            XML.replace("North", "a </tool_call> b"),
            [("tides", {"harbour": "a </tool_call> b"})],
        ),
        calling(
            "tagged",
            XML.replace("North", r"C:\new\users é"),
            [("tides", {"harbour": r"C:\new\users é"})],
        ),
        calling(
            "tagged",
            "<tool_call>no call at all</tool_call>",
            [],
            "<tool_call>no call at all</tool_call>",
            "invalid_tool_call",
        ),
        calling(
            "glm-4.5",
            "\n<think>Hm.</think>\n<tool_call>tides\n<arg_key>harbour</arg_key>\n<arg_value>North</arg_value>\n</tool_call><|observation|>",
            [NORTH],
        ),
        calling("glm-4.5", "<tool_call>bins\n</tool_call>", [("bins", {})]),
        calling(
            "gemma-4-e2b",
            '<|tool_call>call:tides{harbour:<|"|>North<|"|>}<tool_call|><|tool_response>',
            [NORTH],
        ),
        calling(
            "lfm2-2.6b",
            '<|tool_call_start|>[tides(harbour="North"), bins()]<|tool_call_end|>Checking.',
            [NORTH, ("bins", {})],
            "Checking.",
        ),
        calling("lfm2-2.6b", f"<|tool_call_start|>[{BARE}]<|tool_call_end|>", [NORTH]),
        calling(
            "kimi-k2",
            f"So.<|tool_calls_section_begin|>{KIMI}<|tool_call_end|><|tool_calls_section_end|>",
            [NORTH],
            "So.",
        ),
        calling(
            "kimi-k2",
            f"<|tool_calls_section_begin|>{KIMI}<|tool_call_end|>{KIMI[:-4]}",
            [NORTH],
            KIMI[:-4],
            "truncated",
            "length",
        ),
    ],
)
def test_calls_are_taken_whole_and_all_other_text_is_kept(
    name, raw, ended_by, calls, content, flags
):
    result = parsed(name, raw, ended_by, tools=[TIDES, BINS])
    assert (result["calls"], result["content"], result["flags"]) == (calls, content, flags)


def test_a_second_call_stays_text_when_only_one_is_allowed():
    result = parsed("thinker", CALL * 2, tools=[TIDES], parallel_tool_calls=False)
    assert (result["calls"], result["content"]) == ([NORTH], CALL)
    assert result["flags"] == ["invalid_tool_call"]


def test_a_call_to_another_function_than_the_named_one_is_flagged():
    named = {"type": "function", "function": {"name": "bins"}}
    result = parsed("thinker", CALL, tools=[TIDES, BINS], tool_choice=named)
    assert result["flags"] == ["invalid_tool_call"]


@pytest.mark.slow
def test_thousands_of_open_braces_stay_text_and_as_many_closed_ones_are_read():
    deep = XML.replace("North", "{" * 4000)
    assert parsed("tagged", deep, tools=[TIDES])["calls"] == [("tides", {"harbour": "{" * 4000})]
    by_vllm = Model(OWN / "tagged", ProfileConfig(tool_parser="qwen3_coder"))
    result = parsed(by_vllm, deep, tools=[TIDES])
    assert (result["calls"], result["content"]) == ([], deep)
    assert "invalid_tool_call" in result["flags"]
    result = parsed(by_vllm, XML.replace("North", "a" + "{}" * 4000), tools=[TIDES])
    assert result["calls"] == [("tides", {"harbour": "a" + "{}" * 4000})]


def test_calls_that_take_too_long_to_read_stay_text_and_are_flagged(monkeypatch):
    thinker = model_named("thinker")
    assert thinker.tool_format.name == "json"
    monkeypatch.setattr(message, "FINISH_SECONDS", 0.01)
    monkeypatch.setattr(JsonFormat, "read", lambda *_: [n for n in itertools.count() if n < 0])
    with capture_logs() as logs:
        result = parsed(thinker, CALL, tools=[TIDES])
    assert (result["content"], result["flags"]) == (CALL, ["invalid_tool_call"])
    assert [entry["event"] for entry in logs] == ["tool_calls_too_slow"]


@pytest.mark.slow
def test_a_parser_that_raises_is_logged_ever_more_rarely(monkeypatch):
    (parser,) = vllm_engine.load("tool_parsers").tool_parsers({}, "", None, ["qwen3_coder"])
    monkeypatch.setattr(parser._kind, "extract_tool_calls", lambda *_: {}["k" * 9000])
    with capture_logs() as logs:
        assert [parser.parse("x" * 9000, [Function("f")]) for _ in range(20)] == [[]] * 20
    assert [(entry["event"], entry["times"]) for entry in logs] == [
        ("tool_parser_raised", 1),
        ("tool_parser_raised", 10),
    ]
    assert logs[0]["cause"].startswith("KeyError: 'kkk")
    assert len(str(logs[0])) < 500


@pytest.mark.parametrize("parser", [None, pytest.param("qwen3_coder", marks=pytest.mark.slow)])
def test_a_repeated_key_is_flagged_whatever_reads_it(parser):
    model = Model(OWN / "tagged", ProfileConfig(tool_parser=parser))
    raw = XML.replace("<parameter", "<parameter=harbour>\n1\n</parameter>\n<parameter", 1)
    assert parsed(model, raw, tools=[TIDES])["flags"] == ["invalid_tool_call"]
