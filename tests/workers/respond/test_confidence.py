"""The tokenizer has a token for each byte, and the engine takes their shares from a table."""

import math

import pytest

from batchmill.protocol import Refusal
from tests.support.models import Parrot

CLOSED = {"enum": ["ab", "ac", "é", None]}
SCHEMA = {"properties": {"note": {}, "label": CLOSED, "n": {"enum": [1, 10]}}}
ASKED = {"return_confidence": True, "structured_outputs": {"json": SCHEMA}}


class Doubter(Parrot):
    """Where it writes one of `RIVALS`, it gives a quarter to that letter's rival."""

    RIVALS = (("a", "é"), ("b", "c"), ("1", "~"), ("}", "0"))

    def scores(self, ids):
        rivals = {self.id_of(own): self.id_of(other) for own, other in self.RIVALS}
        split = math.log(0.75), math.log(0.25)
        return [
            [(i, split[0], 1), (rivals[i], split[1], 2)] if i in rivals else [(i, 0.0, 1)]
            for i in ids
        ]

    def id_of(self, text):
        return self.tokenizer.encode(text).ids[0]


@pytest.fixture
async def doubter(built):
    return await Doubter(built("thinker")).start(built("thinker"))


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ('{"label": "ab", "n": 1}<|eos|>', {"label": 0.75**2, "n": 0.75}),
        ('{"label":"ac","n":10}<|eos|>', {"label": 0.75, "n": 1}),
        ('<think>{"label": "ab"}</think>\n{"label": null}<|eos|>', {"label": 1}),
        ('{"note": {"label": "é\\"", "a": [1]}, "label"\n: "ac"}<|eos|>', {"label": 0.75}),
        ('{"label": "ac", "n": 1', {"label": 0.75, "n": None}),
        ('<think>{"label": "ab"}', {"label": None, "n": None}),
    ],
)
async def test_each_field_is_found_and_all_of_its_tokens_count(doubter, said, expected):
    result = await doubter.ask(said, **ASKED)
    assert (result["confidence"], result["logprobs"]) == (pytest.approx(expected), None)


async def test_a_choice_after_reasoning(doubter):
    choices = {"structured_outputs": {"choice": ["ab", "ac", "é"]}}
    result = await doubter.ask("<think>é</think>\n\nab<|eos|>", **ASKED | choices)
    assert result["confidence"] == {"answer": 0.75**2}


async def test_a_row_needs_a_closed_set(doubter):
    for form in (None, {"regex": "a|b"}, {"json": {"properties": {"a": {"type": "string"}}}}):
        with pytest.raises(Refusal, match="needs a list of choices"):
            await doubter.ask(return_confidence=True, structured_outputs=form)
