"""Seeded properties of finishing, over text made of the pieces most likely to break it."""

import random
import re
from itertools import chain

import msgspec
import pytest

from batchmill_workers.profile import FUNCTION
from batchmill_workers.toolcalls import calls
from tests.support.formats import TEMPLATES
from tests.support.models import BINS, CALL, DIRT, TIDES, family, model_named, parsed

SYNTAX = [
    '{"name": ',
    '"tides"',
    ', "arguments": ',
    "{",
    "}",
    "[",
    "]",
    '"',
    ":",
    ",",
    "\\",
    "\n",
    " ",
]

WORDS = ["assistant", "analysis", "final", "commentary", " to=functions.", "\ufffd", "\x1c", CALL]

XML = ["<function=tides>", "</function>", "<parameter=harbour>", "</parameter>"]

MODELS = [
    *map(family, ("thinker", "odd", "channels", "plain", "tagged", "llama-3.2-3b", "kimi-k2")),
    *TEMPLATES,
]


def generations(name, rounds):
    """Each generation comes with the words in it, of which no two are alike."""
    rng = random.Random(name)
    model = model_named(name)
    markup = [text for text in sorted(model.markup.all - model.eos.all) if "reserved" not in text]
    call = model.call_samples.two.replace(FUNCTION, "tides")
    wrapping, pair = model.profile.wrapping, model.profile.reasoning
    own = [*wrapping.starts, *wrapping.joints, *chain(*wrapping.wrappers), "<think>\n", "</think>"]
    own += [call, call[: len(call) // 2], call[len(call) // 3 :], *[pair.open if pair else ""] * 2]
    for _ in range(rounds):
        pieces, words = [], []
        for number in range(rng.randrange(14)):
            if rng.random() < 0.3:
                words.append(f"Q{chr(97 + number)}zz")
                pieces.append(f" {words[-1]}! ")
            else:
                pieces.append(rng.choice(rng.choice([markup, own, own, SYNTAX, WORDS, XML])))
        request = {"tools": [] if model.why_no_tools() else rng.choice([[], [TIDES, BINS]])}
        request["chat_template_kwargs"] = {"thinking": rng.choice([True, False, None])}
        yield rng, "".join(pieces), words, request


@pytest.mark.parametrize("name", MODELS)
def test_finishing_never_raises_and_its_result_can_be_stored(name):
    for rng, raw, _, request in generations(name, 600):
        cut = rng.randrange(len(raw) + 1)
        raw = raw[:cut] + rng.choice([*DIRT, "", "[" * 2000]) + raw[cut : rng.choice([cut, None])]
        request |= {
            "stop": rng.sample(SYNTAX, rng.randrange(2)),
            "tool_choice": rng.choice(["auto", "none", "required"][: 2 + bool(request["tools"])]),
            "response_format": rng.choice([None, {"type": "json_object"}]),
        }
        result = parsed(name, raw, rng.choice(["eos", "length"]), **request)
        assert (result["finish_reason"] == "length") == ("truncated" in result["flags"]), raw
        assert not re.search(rb"\\u00[01]", msgspec.json.encode(result["content"])), raw
        assert msgspec.json.encode(result["message"])


@pytest.mark.parametrize("name", MODELS)
def test_no_text_is_lost_whatever_is_flagged(name):
    for rng, raw, words, request in generations(name, 600):
        result = parsed(name, raw, rng.choice(["eos", "length"]), **request)
        kept = str(result["message"])
        assert [word for word in words if kept.count(word) != 1] == [], raw


def test_plain_text_comes_back_whole_or_flagged():
    rng = random.Random(1)
    for _ in range(1500):
        raw = "x" + "".join(rng.choices([*DIRT[:6], *SYNTAX, "é", "\ufffd", "<|go|>"], k=4))
        result = parsed("plain", raw, rng.choice(["eos", "length"]))
        assert (result["content"] != raw) == ("sanitized" in result["flags"]), raw


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("thinker", "<|sp" * 50_000 + "<|spare|>" + "are|>" * 50_000),
        ("thinker", "\x1b]" * 300_000),
        ("thinker", "\x1b[" + "1;" * 300_000 + "\x00"),
        ("channels", "<|channel|>" + " " * 600_000 + "!"),
    ],
    ids=["nested tokens", "open titles", "endless parameters", "endless header"],
)
def test_text_that_would_take_a_quadratic_method_hours_is_finished(name, raw):
    assert len((parsed(name, raw, tools=[TIDES])["content"] or "").strip()) in (
        0,
        1,
        300_000,
        600_001,
    )


@pytest.mark.slow
def test_a_web_page_as_an_argument_is_read_in_one_pass():
    page = "<b>x</b>" * 20_000
    raw = f"<tool_call>\n{XML[0]}\n{XML[2]}\n{page}\n{XML[3]}\n{XML[1]}\n</tool_call>"
    assert parsed("tagged", raw, tools=[TIDES])["calls"] == [("tides", {"harbour": page})]


def test_a_flood_of_malformed_calls_is_read_a_bounded_number_of_times():
    raw = '<tool_call>{"name": "' * 50_000
    assert len(model_named("thinker").tool_format.read(raw, [], False)) == calls.MAX_FAILURES
    assert parsed("thinker", raw, tools=[TIDES])["content"] == raw
