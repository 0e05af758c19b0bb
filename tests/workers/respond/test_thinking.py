import contextlib

import pytest

from batchmill.config import Delimiters, ProfileConfig
from tests.support.models import TIDES, Parrot

SPELLED = ProfileConfig(reasoning=Delimiters("[[think]]", "[[/think]]"))
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
# A model, its corrections, and what stands before and after its reasoning.
FORMATS = {
    "tokens": ("thinker", ProfileConfig(), "<think>", "</think>"),
    "labelled": ("odd", ProfileConfig(), "<|muse_begin|>aside\n", "<|muse_end|>"),
    "channels": ("channels", ProfileConfig(), "<|channel|>analysis<|message|>", FINAL),
    "spelled": ("thinker", SPELLED, "[[think]]", "[[/think]]"),
}


class Ponderer(Parrot):
    """Once its reasoning has been closed for it, it answers "Cut."."""

    async def generate(self, prompt, sampling):
        self.script = "Cut." if sampling.written else self.script
        self.last_prompt = self.tokenizer.decode(prompt, skip_special_tokens=False)
        async with contextlib.aclosing(super().generate(prompt, sampling)) as outputs:
            async for output in outputs:
                yield output


@pytest.fixture(params=FORMATS)
async def engine(request, built):
    name, profile, before, after = FORMATS[request.param]
    engine = await Ponderer(built(name)).start(built(name), profile=profile)
    engine.before, engine.after = before, after
    return engine


def thought(result):
    return result["usage"]["completion_tokens_details"]["reasoning_tokens"]


@pytest.mark.parametrize("stride", [1, 3, 1000])
@pytest.mark.parametrize("budget", [0, 1, 7])
async def test_reasoning_is_closed_at_its_budget(engine, budget, stride):
    engine.stride, said = stride, f"{engine.before}abcdefghijklmnop{engine.after}Own."
    result = await engine.ask(said, thinking_token_budget=budget, logprobs=True)
    assert (result["reasoning"] or "", result["content"]) == ("abcdefg"[:budget], "Cut.")
    assert (thought(result), result["flags"]) == (budget, [])
    assert engine.last_prompt.endswith(engine.before + "abcdefg"[:budget] + engine.after)
    assert "".join(entry["token"] for entry in result["logprobs"]["content"]) == result["raw"].text


@pytest.mark.parametrize("budget", [-1, 20, 100])
async def test_reasoning_that_ends_in_time_is_left_alone(engine, budget):
    answer = f"Own, and {'long ' * 30}"
    result = await engine.ask(
        f"{engine.before}abc{engine.after}{answer}", thinking_token_budget=budget
    )
    assert (result["reasoning"], result["content"], len(engine.samplings)) == ("abc", answer, 1)


async def test_a_delimiter_that_the_model_has_begun_is_finished(engine):
    for budget in range(3, 3 + len(engine.after)):
        result = await engine.ask(
            f"{engine.before}abc{engine.after}Own.", thinking_token_budget=budget
        )
        assert (result["reasoning"], result["flags"]) == ("abc", [])
        assert result["content"] in ("Cut.", "Own.")


async def test_no_character_is_cut_in_two(engine):
    result = await engine.ask(f"{engine.before}茶茶茶茶{engine.after}", thinking_token_budget=8)
    assert (result["reasoning"], thought(result)) == ("茶茶", 6)


async def test_the_limit_on_tokens_still_holds(engine):
    said = f"{engine.before}abcdefghijklmnopqrstuvwxyz"
    whole = (await engine.ask(said, thinking_token_budget=4))["token_ids"]
    for limit in range(1, len(whole)):
        result = await engine.ask(said, thinking_token_budget=4, max_tokens=limit)
        assert (result["token_ids"], result["finish_reason"]) == (whole[:limit], "length")


async def test_the_rest_of_the_turn_has_the_answers_grammar_alone(engine):
    wanted = {"structured_outputs": {"choice": ["Cut."]}, "min_tokens": 2, "seed": 1}
    await engine.ask(f"{engine.before}abcdefgh", thinking_token_budget=2, **wanted)
    first, rest = engine.samplings
    assert ["any_text" in str(s.structure) for s in (first, rest)] == [True, False]
    assert ("Cut." in str(rest.structure), rest.min_tokens, rest.seed != 1) == (True, 0, True)


async def test_reasoning_that_the_prompt_opened_counts(built):
    engine = await Ponderer(built("thinker")).start(built("thinker"))
    opened = {"chat_template_kwargs": {"thinking": True}}
    for budget in (0, 3):
        result = await engine.ask("abcdefgh", thinking_token_budget=budget, **opened)
        assert (result["reasoning"] or "", result["content"]) == ("abc"[:budget], "Cut.")


async def test_a_channel_model_cannot_reason_again_after_its_budget(built):
    engine = await Ponderer(built("channels")).start(built("channels"))
    again = "<|channel|>analysis<|message|>abc<|end|><|start|>assistant" * 2
    result = await engine.ask(again, thinking_token_budget=5, tools=[TIDES])
    assert (result["reasoning"], thought(result)) == ("abc\nab", 5)
    assert "tides" in str(grammar := engine.samplings[-1].structure)
    assert "analysis" not in str(grammar)


async def test_a_model_that_does_not_reason_is_within_any_budget(parrot):
    assert (await (await parrot("plain")).ask("Hi", thinking_token_budget=0))["content"] == "Hi"
