import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from batchmill_workers.engines import Sampling
from batchmill_workers.engines.engine import EngineLoad
from tests.support.models import as_openai
from tests.support.toy_engine import ToyEngine

ENDLESS = {"min_tokens": 40}
BUSY = EngineLoad(sequences=256)


def predicting(text):
    return {"prediction": {"type": "content", "content": text}}


def passes(toy):
    return [sampling.scored_tail for sampling in toy.samplings if sampling.scored_tail]


def counts(result):
    details = as_openai(result["body"]).usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def spoiled(ids, tokens, draw):
    ids = [*ids]
    for _ in range(draw.randrange(6)):
        at = draw.randrange(len(ids) + 1)
        ids[at : at + draw.randrange(4)] = draw.choices(tokens, k=draw.randrange(4))
    return ids


async def test_no_draft_changes_a_greedy_answer(toy):
    draw = random.Random(0)
    for number in range(300):
        limit = draw.randint(1, 40)
        fields = {
            "prompt_token_ids": [number, 1000 + number % 9],
            "max_tokens": limit,
            "min_tokens": draw.choice([0, limit, draw.randint(0, limit)]),
            "stop": draw.choice([[], ["ab", "gg"]]),
            "logprobs": True,
            "top_logprobs": 3,
        }
        toy.stride = draw.choice([1, 5])
        plain = await toy.ask(**fields)
        draft = spoiled(plain["token_ids"], toy.tokens, draw) or toy.tokens
        drafted = await toy.ask(**fields, draft_input_ids=draft)
        assert drafted["choices"] == plain["choices"], (fields, draft)
        accepted, rejected = counts(drafted)
        assert accepted + rejected == min(len(draft), limit)
        assert drafted["usage"]["completion_tokens"] == len(plain["token_ids"]) + rejected


async def test_the_load_changes_neither_a_predicted_answer_nor_its_counts(toy):
    draw, checked = random.Random(0), 0
    for number in range(200):
        fields = {
            "min_tokens": draw.choice([10, 40]),
            "prompt_token_ids": [number, 1000 + number % 9],
            "stop": draw.choice([[], ["ab", "gg"]]),
            "logprobs": True,
        }
        toy.stride = draw.choice([1, 5])
        plain = await toy.ask(**fields)
        ids = spoiled(plain["token_ids"], toy.tokens[:-1], draw)
        found = set()
        for toy.load in (EngineLoad(), EngineLoad(sequences=3), BUSY):
            result = await toy.ask(**fields, **predicting(toy.tokenizer.decode(ids) or "a"))
            assert result["choices"] == plain["choices"], (fields, ids)
            found.add(counts(result))
            checked += bool(passes(toy))
        assert len(found) == 1
    assert checked > 100


@pytest.mark.parametrize("load", [EngineLoad(), BUSY])
async def test_right_draft_input_ids_take_one_pass_whatever_the_load(toy, load):
    toy.load, plain = load, await toy.ask(**ENDLESS)
    assert counts(await toy.ask(**ENDLESS, draft_input_ids=plain["token_ids"])) == (40, 0)
    assert [(s.max_tokens, s.scored_tail, s.written) for s in toy.samplings] == [(1, 39, 0)]


async def test_a_right_prediction_is_checked_once_the_engine_has_written_its_first_token(toy):
    text = (await toy.ask(**ENDLESS, prompt_token_ids=[5, 6]))["content"]
    for content in (text, [{"type": "text", "text": text}]):
        result = await toy.ask(**ENDLESS, prompt_token_ids=[5, 6], **predicting(content))
        assert counts(result) == (40, 0)
        assert [(s.scored_tail, s.written) for s in toy.samplings] == [(0, 0), (38, 1)]


async def test_a_busy_engine_writes_a_predicted_answer_as_it_does_any_other(toy):
    toy.load = BUSY
    text, plain = (await toy.ask(**ENDLESS))["content"], [*toy.samplings]
    assert counts(await toy.ask(**ENDLESS, **predicting(text))) == (40, 0)
    assert toy.samplings == plain


async def test_a_prediction_is_dropped_when_the_engine_fills(toy, monkeypatch):
    fields, generate = {"min_tokens": 2000, "max_tokens": 2000}, toy.generate
    text = (await toy.ask(**fields))["content"]

    def filling(prompt, sampling):
        toy.load = BUSY if sampling.scored_tail else toy.load
        return generate(prompt, sampling)

    monkeypatch.setattr(toy, "generate", filling)
    assert counts(await toy.ask(**fields, **predicting(text))) == (2000, 0)
    assert [bool(sampling.scored_tail) for sampling in toy.samplings] == [False, True, False]


async def test_a_wrong_prediction_costs_no_pass(toy):
    assert counts(await toy.ask(**ENDLESS, **predicting("x" * 40))) == (0, 40)
    assert len(toy.samplings) == 1 and not passes(toy)


async def test_passes_end_when_the_cache_makes_them_cost_more_than_they_give(toy):
    fields = {"prompt_token_ids": [5] * 2000, "min_tokens": 400, "max_tokens": 400}
    text = (await toy.ask(**fields))["content"]
    draft = "".join("x" if at % 8 == 7 else letter for at, letter in enumerate(text))
    found = []
    for toy.keeps_blocks in (True, False):
        await toy.ask(**fields, **predicting(draft))
        found.append(len(passes(toy)))
    assert found[0] > 40 and found[1] == 1


async def test_a_prediction_does_not_change_what_a_seed_samples(toy):
    fields = ENDLESS | {"temperature": 0.8, "seed": 3}
    plain = await toy.ask(**fields)
    for toy.load in (EngineLoad(), BUSY):
        result = await toy.ask(**fields, **predicting(plain["content"]))
        assert (result["token_ids"], counts(result)) == (plain["token_ids"], (40, 0))


async def test_a_prediction_leaves_the_odds_of_later_tokens_alone(built):
    toy = await ToyEngine(built("thinker"), "ab", spread=0.5).start(built("thinker"))
    fields = {"prompt_token_ids": [5, 6], "min_tokens": 6, "max_tokens": 6}
    likeliest, found, checked, rows = await toy.ask(**fields), Counter(), 0, 2000
    for _ in range(rows):
        result = await toy.ask(**fields, temperature=1, **predicting(likeliest["content"]))
        found[tuple(result["token_ids"][:4])] += 1
        checked += bool(passes(toy))
    assert checked > rows / 3
    for ids in itertools.product(toy.tokens[:2], repeat=4):
        odds = (toy.shares([5, 6, *ids[:at]], Sampling(1, []), [toy.eos]) for at in range(4))
        share = np.prod([each[token] for each, token in zip(odds, ids, strict=True)])
        assert abs(found[ids] - rows * share) <= 6 * np.sqrt(rows * share * (1 - share)) + 1


@pytest.mark.parametrize(
    ("change", "least"),
    [
        (lambda ids, x: [x, *ids[1:]], 29),
        (lambda ids, x: ids[2:], 22),
        (lambda ids, x: [x] * 3 + ids, 22),
    ],
    ids=["replaced", "left out", "put in"],
)
async def test_the_draft_is_rejoined_after_a_mistake(toy, change, least):
    letters = toy.tokenizer.encode("abcdefghijklmnopqrstuvw0123456789").ids
    toy.tokens = letters  # with these the answer does not go in circles
    ids = (await toy.ask(**ENDLESS))["token_ids"]
    assert len({*itertools.pairwise(ids)}) > 30
    draft = ids[:10] + change(ids[10:], toy.tokenizer.token_to_id("x"))
    assert counts(await toy.ask(**ENDLESS, draft_input_ids=draft))[0] >= 10 + least
    assert len(toy.samplings) <= 6


async def test_wrong_draft_input_ids_cost_one_pass(toy):
    result = await toy.ask(**ENDLESS, draft_input_ids=toy.tokenizer.encode("x" * 40).ids)
    assert counts(result) == (0, 40)
    assert [bool(sampling.scored_tail) for sampling in toy.samplings] == [True, False]


@pytest.mark.parametrize("with_logits", [False, True])
@pytest.mark.parametrize(
    ("letters", "settings"),
    [
        ("abcd", {"temperature": 1}),
        ("abcd", {"temperature": 1.8, "top_k": 3}),
        ("abcd", {"temperature": 0.7, "top_p": 0.8}),
        ("abcd", {"temperature": 1.5, "min_p": 0.3}),
        # Too many are likely for a pass to see them all.
        ("abcdefghijklmnopqrstuvwxyz0123456789", {"temperature": 1}),
        ("abcdefghijklmnopqrstuvwxyz0123456789", {"temperature": 0.6, "top_p": 0.7}),
    ],
)
async def test_a_draft_leaves_the_odds_of_a_sampled_token_alone(
    built, letters, settings, with_logits
):
    toy = await ToyEngine(built("thinker"), letters, spread=1).start(built("thinker"))
    prompt, draw, found, rows = [5, 6], random.Random(0), Counter(), 1000
    expected = toy.shares(prompt, Sampling(2, [], **settings))
    logits = [0.0 if token in toy.tokens[:2] else -99.0 for token in range(toy.info.vocab_size)]
    for seed in range(rows):
        draft = {"draft_input_ids": [int(expected.argmax())]}
        if with_logits:
            draft = {"draft_input_ids": [draw.choice(toy.tokens[:2])], "draft_logits": [logits]}
        result = await toy.ask(
            prompt_token_ids=prompt, max_tokens=2, seed=seed, **settings, **draft
        )
        found[result["token_ids"][0]] += 1
    assert all(expected[token] for token in found)
    for token in toy.tokens:
        spread = np.sqrt(rows * expected[token] * (1 - expected[token]))
        assert abs(found[token] - rows * expected[token]) <= 4 * spread + 1


async def test_a_seed_gives_the_same_answer_whatever_the_load_and_however_the_tokens_arrive(toy):
    draft = {"draft_input_ids": (await toy.ask(**ENDLESS))["token_ids"], "temperature": 0.8}
    found = []
    for toy.stride, toy.load in ((1, EngineLoad()), (7, BUSY)):
        found.append((await toy.ask(**ENDLESS, **draft, seed=3, n=8))["choices"])
    assert found[0] == found[1]
    assert len({choice["message"]["content"] for choice in found[0]}) == 8


async def test_a_threshold_accepts_tokens_that_are_likely_enough_and_stops_at_the_first_other(toy):
    prompt, draft = [5, 6], toy.tokens[:8]
    odds = [toy.shares(prompt + draft[:at], Sampling(1, []))[draft[at]] for at in range(8)]
    fields = {"prompt_token_ids": prompt, "draft_input_ids": draft, "temperature": 1, "seed": 0}
    for threshold, accepted in ((min(odds) * 0.99, 8), (min(odds) * 1.01, np.argmin(odds))):
        result = await toy.ask(**fields, draft_acceptance_threshold=threshold)
        assert result["token_ids"][:accepted] == draft[:accepted]
        assert counts(result) == (accepted, 8 - accepted)


@pytest.mark.parametrize("fields", [{"frequency_penalty": 1}, {"bad_words": ["x"]}])
async def test_a_prediction_that_cannot_be_checked_fails_no_row(toy, fields):
    result = await toy.ask(prediction={"type": "content", "content": "abc"}, **fields)
    assert (counts(result), len(toy.samplings)) == ((0, 0), 1)


@pytest.mark.parametrize("column", ["cat", 3, ["a"], {"label": 1}])
async def test_a_data_sets_own_prediction_is_no_draft(toy, column):
    assert counts(await toy.ask(prediction=column)) == (None, None)


async def test_a_long_prompt_is_cached_before_anything_is_scored(toy):
    fields = ENDLESS | {"prompt_token_ids": [5] * 600}
    ids = (await toy.ask(**fields))["token_ids"]
    assert counts(await toy.ask(**fields, draft_input_ids=ids)) == (40, 0)
    assert [sampling.scored_tail for sampling in toy.samplings] == [0, 39]


async def test_a_prediction_may_be_the_json_text_of_a_tables_cell(toy):
    cell = json.dumps({"type": "content", "content": (await toy.ask(**ENDLESS))["content"]})
    assert counts(await toy.ask(**ENDLESS, prediction=cell)) == (40, 0)
