import itertools
import json

import pytest
from msgspec.structs import replace

from batchmill.protocol import ServiceError, record_for
from batchmill_workers.respond import LiveAnswer
from tests.support.models import HELLO, as_openai, row_of
from tests.support.toy_engine import ToyEngine

PROMPT = [5, 6]


def every_answer(toy, limit, allowed):
    """Each sequence that ends, with its log probability."""
    for length in range(1, limit + 1):
        for ids in map(list, itertools.product(toy.tokens, repeat=length)):
            whole, text = PROMPT + ids, toy.tokenizer.decode(ids)
            stops = [toy.eos in ids[:n] or "ab" in text[:n] for n in (length - 1, length)]
            if not stops[0] and (stops[1] or length == limit) and allowed(ids, text):
                steps = (toy.logprobs_after(*whole[at : at + 2])[t] for at, t in enumerate(ids))
                yield ids, sum(steps)


@pytest.mark.parametrize("penalty", [0, 1, -0.5])
@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({}, lambda ids, text: True),
        ({"bad_words": ["ca"]}, lambda ids, text: "ca" not in text),
        ({"no_repeat_ngram_size": 1}, lambda ids, text: len(set(ids)) == len(ids)),
        ({"min_tokens": 1}, lambda ids, text: len(ids) > 1),
    ],
)
async def test_a_search_that_is_wide_enough_finds_the_best_answers(built, fields, allowed, penalty):
    toy = await ToyEngine(built("thinker"), "abc").start(built("thinker"))
    wanted = {"beam_width": 64, "n": 5, "length_penalty": penalty, "early_stopping": "never"}
    result = await toy.ask(prompt_token_ids=PROMPT, max_tokens=3, stop="ab", **wanted, **fields)
    best = sorted(every_answer(toy, 3, allowed), key=lambda a: -a[1] / len(a[0]) ** penalty)[:5]
    assert [c["token_ids"] for c in result["choices"]] == [ids for ids, _ in best]
    assert [c["cumulative_logprob"] for c in result["choices"]] == pytest.approx(
        [t for _, t in best]
    )
    assert not any("ab" in choice["message"]["content"] for choice in result["choices"])


async def test_every_eos_of_the_model_ends_a_beam(toy):
    toy.tokens[0] = done = toy.tokenizer.token_to_id("<|done|>")
    choices = (await toy.ask(beam_width=16, n=16))["choices"]
    assert {done, toy.eos} <= {choice["token_ids"][-1] for choice in choices}
    assert not any({done, toy.eos} & {*choice["token_ids"][:-1]} for choice in choices)
    assert not any("<|" in choice["message"]["content"] for choice in choices)


async def test_usage_counts_every_beam_and_logprobs_are_each_choices_own(toy):
    result = await toy.ask(
        beam_width=4, n=2, min_tokens=6, max_tokens=6, logprobs=True, top_logprobs=2
    )
    assert (result["usage"]["completion_tokens"], len(toy.samplings)) == (24, 21)
    for choice in as_openai(result["body"]).choices:
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


async def test_diversity_favours_the_children_of_later_beams(toy):
    fields = {"beam_width": 4, "n": 4, "min_tokens": 2, "max_tokens": 2}
    firsts = (await toy.ask(**fields | {"min_tokens": 1, "max_tokens": 1}))["choices"]
    skewed = (await toy.ask(**fields, beam_search_diversity_rate=50))["choices"]
    assert {choice["token_ids"][0] for choice in skewed} == {firsts[-1]["token_ids"][0]}
    assert all(choice["cumulative_logprob"] < 0 for choice in skewed)


async def test_a_retry_of_one_choice_searches_again_for_all(toy):
    row = row_of({"messages": HELLO, "beam_width": 3, "n": 3, "max_tokens": 2, "min_tokens": 2})
    earlier = record_for(row, await toy.responder.respond(row), 1)
    longer = b'{"max_tokens": 4, "min_tokens": 4}'
    again = await toy.responder.respond(replace(row, earlier=earlier, redo=(1,), changes=longer))
    assert [len(c["message"]["content"]) for c in json.loads(again.body)["choices"]] == [4] * 3
    assert (again.usage.completion_tokens, again.kept.completion_tokens) == (12, 0)


async def test_a_models_sampling_defaults_do_not_stop_a_search(built):
    defaults = {"temperature": 0.7, "repetition_penalty": 1.1}
    toy = await ToyEngine(built("thinker")).start(built("thinker"), defaults=defaults)
    await toy.ask(beam_width=2, temperature=None)
    assert {(s.temperature, s.repetition_penalty) for s in toy.samplings} == {(0, 1)}


async def test_a_ban_on_many_tokens_asks_for_more_candidates_only_as_it_needs_them(toy):
    prompt = [*range(200), *toy.tokens[:4]]
    result = await toy.ask(
        prompt_token_ids=prompt, beam_width=2, no_repeat_ngram_size=1, max_tokens=1
    )
    assert result["token_ids"][0] not in prompt
    assert toy.samplings[0].logprobs < 20


async def test_a_direct_search_counts_its_tokens_as_it_goes(toy):
    counts = []
    live = LiveAnswer(lambda: counts.append(live.used.completion_tokens))
    row = row_of({"messages": HELLO, "beam_width": 4, "max_tokens": 3, "min_tokens": 3})
    await toy.responder.respond(row, live=live)
    assert counts == [0, 4, 8, 12]


async def test_defaults_cannot_widen_a_row(built):
    with pytest.raises(ServiceError, match="`defaults`: `beam_width`"):
        await ToyEngine(built("thinker")).start(built("thinker"), defaults={"beam_width": 8})
