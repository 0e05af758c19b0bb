"""What is settled of a text is the start of its result, however the text goes on."""

import json

import msgspec
import pytest

from batchmill.protocol import ChatRequest
from batchmill_workers.finish import finish, settled
from tests.support.models import BINS, CALL, DIRT, HALVES, TIDES, family, model_named
from tests.workers.finish.test_message_properties import MODELS, SYNTAX, generations


def so_far(name, text, reasoning_open=False, **fields):
    return settled(model_named(name), msgspec.convert(fields, ChatRequest), text, reasoning_open)


def check_every_cut(name, raw, reasoning_open, floor=0, **fields):
    model, request = model_named(name), msgspec.convert(fields, ChatRequest)
    starts = []
    for end in range(len(raw) + 1):
        now = settled(model, request, raw[:end], reasoning_open, floor)
        starts = [start for start in starts if start != now][-6:] + [now]  # noqa: RUF005
        for ended_by in ("stop", "length"):
            result = finish(model, request, raw[:end], ended_by, reasoning_open, floor)
            for start in starts:
                where = json.dumps([raw[:end], ended_by, reasoning_open, floor, fields.get("stop")])
                assert (result.content or "").startswith(start.content), where
                assert (result.reasoning or "").startswith(start.reasoning), where
                assert result.calls[: len(start.calls)] == start.calls, where


@pytest.mark.parametrize("name", [*MODELS, family("gpt-oss-20b"), family("gemma-4-e2b")])
def test_nothing_that_is_settled_is_taken_back(name, rounds=80):
    profile = model_named(name).profile
    wrapping = [*profile.wrapping.starts, profile.wrapping.end, profile.reasoning_label, "```\n"]
    for rng, raw, _, request in generations(name, rounds):
        for _ in range(rng.randrange(5)):
            at = rng.choice([0, len(raw), rng.randrange(len(raw) + 1)])
            extra = [DIRT[-5:-1], DIRT[:-1], HALVES, wrapping, [CALL[12:-12], "\n", " "]]
            raw = raw[:at] + rng.choice(rng.choice(extra)) + raw[at:]
        at = rng.randrange(len(raw) + 1)
        stops = [*SYNTAX, raw[at : at + 4] or "x", raw[at : at + 3] + "never"]
        check_every_cut(
            name,
            raw,
            bool(profile.reasoning) and rng.random() < 0.3,
            rng.choice([0, 0, rng.randrange(40)]),
            tools=request["tools"],
            stop=rng.sample(stops[rng.choice([0, -2]) :], rng.randrange(3)),
            sanitize=rng.random() < 0.9,
            ignore_eos=rng.random() < 0.1,
            parallel_tool_calls=rng.random() < 0.8,
            response_format=rng.choice([None, {"type": "json_object"}]),
        )


@pytest.mark.parametrize(
    ("text", "fields", "content"),
    [
        ("The mill ", {}, "The mill "),
        ("a < b", {}, "a < b"),
        ("a <", {}, "a "),
        ("until ST", {"stop": "STOP"}, "until "),
        ("until STA", {"stop": "STOP"}, "until STA"),
        ("red \x1b[3", {}, "red "),
        ("red \x1b[31mink", {}, "red ink"),
        ("caf\ufffd", {}, "caf"),
        (f"Look. {CALL[:30]}", {"tools": [TIDES]}, "Look."),
        (f"Look. {CALL[:30]}", {}, f"Look. {CALL[:30]}"),
    ],
)
def test_text_is_held_only_while_it_could_be_something_else(text, fields, content):
    assert so_far("thinker", text, **fields).content == content


def test_reasoning_and_each_whole_call_are_given_before_the_end():
    pair = model_named("thinker").profile.reasoning
    assert so_far("thinker", f"{pair.open}\nFirst\n").reasoning == "First"
    found = so_far("thinker", f"Hm{pair.close}{CALL}\n{CALL[:40]}", True, tools=[TIDES, BINS])
    assert (found.reasoning, found.content, [c.name for c in found.calls]) == ("Hm", "", ["tides"])
