"""Through a tokenizer and the responder, the deltas add up to the result that a batch gets."""

import json
import random

import pytest

from batchmill.protocol import record_for, result_of
from batchmill.transport.answers import Piece, _SentSoFar
from batchmill_workers.engines.engine import Output
from batchmill_workers.respond import LiveAnswer
from tests.support.models import HELLO, family, flat, model_named, row_of
from tests.workers.finish.test_message import CASES


async def streamed(parrot, ids, ended_by, body, rng):
    """The deltas that came before the end, those that came with the result, and the result."""
    sent, early = _SentSoFar(), []

    def read():
        written = live.read(live.unread())
        early.extend(sent.note(Piece(written.deltas, written.opened)).deltas)

    async def generate(prompt, sampling):
        stops = [at for at, token in enumerate(ids) if token in sampling.stop_token_ids]
        left = ids[: stops[0] + 1] if stops else ids
        while len(left) > (count := rng.choice([1, 1, 2, rng.randrange(1, 12)])):
            yield Output(left[:count])
            left = left[count:]
        yield Output(left, "stop" if stops else ended_by)

    parrot.generate, live, row = generate, LiveAnswer(read), row_of(body)
    record = record_for(row, await parrot.responder.respond(row, True, live), 1)
    whole = json.loads((await parrot.responder.respond(row)).body)["choices"][0]
    return early, sent.rest_of(record).deltas, result_of(record), whole


@pytest.mark.parametrize(("name", "case"), [family(c["model"], c, id=c["id"]) for c in CASES])
async def test_each_reported_case_adds_up_wherever_it_is_cut(parrot, name, case):
    engine, rng = await parrot(name), random.Random(case["id"])
    ids = engine.tokenizer.encode(case["raw"]).ids
    ended_by = "length" if case["ended_by"] == "length" else "stop"
    has_template = not ("tools" in case["request"] and model_named(name).why_no_tools())
    prompt = {"messages": HELLO} if has_template else {"prompt_token_ids": ids[:1]}
    for _ in range(5):
        body = prompt | case["request"]
        early, late, result, whole = await streamed(engine, ids, ended_by, body, rng)
        deltas, whole = early + late, flat(whole)
        for field in ("content", "reasoning"):
            assert "".join(getattr(d, field) or "" for d in deltas) == (whole[field] or "")
        calls = [call for delta in deltas for call in delta.tool_calls]
        assert calls == result.tool_calls
        assert [c["function"] for c in calls] == [c["function"] for c in whole["tool_calls"]]
        assert (list(result.choices[0].flags), result.finish_reason) == (
            whole["flags"],
            whole["finish_reason"],
        )


async def test_plain_text_is_all_sent_early_and_no_character_in_halves(parrot):
    engine, text = await parrot(), "水車 turns 🙂 <|im_ not a token."
    ids = engine.tokenizer.encode(text).ids
    early, late, _, _ = await streamed(engine, ids, "stop", {"messages": HELLO}, random.Random(0))
    assert ("".join(delta.content for delta in early), late) == (text, [])
    assert len(early) > 3


async def test_an_echoed_prompt_comes_first(parrot):
    engine = await parrot()
    ids, body = engine.tokenizer.encode(" wheel").ids, {"prompt": "The", "echo": True}
    early, late, result, _ = await streamed(engine, ids, "stop", body, random.Random(0))
    assert "".join(delta.content for delta in early + late) == result.content == "The wheel"
