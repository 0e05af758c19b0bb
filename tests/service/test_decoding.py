"""The decoding controls on SmolLM2 in float32 through real vLLM, beside `transformers`."""

import asyncio
import base64

import numpy as np
import pytest

from batchmill_workers.profile import locate
from tests.service.conftest import TABLE
from tests.support.models import as_openai
from tests.support.queue import MODEL

pytestmark = pytest.mark.engine

EOS = 2
FRUIT = [{"role": "user", "content": "Name one fruit."}]


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        yield AutoModelForCausalLM.from_pretrained(locate(MODEL), dtype=torch.float32)


def generated(reference, result, **options):
    import torch

    prompt = torch.tensor([result["prompt_token_ids"]])
    found = reference.generate(prompt, do_sample=False, return_dict_in_generate=True, **options)
    rows = found.sequences[:, prompt.shape[1] :].tolist()
    return [ids[: ids.index(EOS) + 1] if EOS in ids else ids for ids in rows], found


def logits_of(reference, ids, table=None):
    """The logits after each of `ids`."""
    import torch

    vectors = reference.get_input_embeddings()(torch.tensor(ids))
    if table is not None:
        vectors = torch.cat([torch.tensor(table, dtype=torch.float32), vectors])
    return reference(inputs_embeds=vectors[None]).logits[0, -len(ids) :].double().numpy()


def unpacked(matrix):
    return np.frombuffer(base64.b64decode(matrix["data"]), "<f4").reshape(matrix["shape"])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"length_penalty": 0.0, "early_stopping": True}),
        (
            {"length_penalty": 1.5, "early_stopping": 0},
            {"length_penalty": 1.5, "early_stopping": False},
        ),
        (
            {"min_tokens": 9, "no_repeat_ngram_size": 2, "bad_words": ["apple"]},
            {
                "min_new_tokens": 9,
                "no_repeat_ngram_size": 2,
                "length_penalty": 0.0,
                "early_stopping": True,
            },
        ),
    ],
)
async def test_beams(tell, reference, tokenizer, ours, theirs):
    result = await tell(messages=FRUIT, beam_width=3, n=3, max_tokens=12, **ours)
    banned = [
        tokenizer.encode(form) for word in ours.get("bad_words", ()) for form in (word, f" {word}")
    ]
    expected, found = generated(
        reference,
        result,
        **{"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12, "output_scores": True},
        bad_words_ids=banned or None,
        **theirs,
    )
    choices = as_openai(result["body"]).choices
    assert [choice.token_ids for choice in choices] == expected
    scores = [c.cumulative_logprob / len(c.token_ids) ** theirs["length_penalty"] for c in choices]
    assert scores == pytest.approx(found.sequences_scores.tolist(), abs=1e-3)


async def test_ngram_bans_beside_a_row_with_none(tell, reference):
    fields = {"prompt": "One, two, three. One, two, three. One,", "max_tokens": 24}
    results = await asyncio.gather(*(tell(**fields, no_repeat_ngram_size=n) for n in (0, 1, 2, 4)))
    for size, result in zip((0, 1, 2, 4), results, strict=True):
        expected, _ = generated(reference, result, max_new_tokens=24, no_repeat_ngram_size=size)
        assert [result["token_ids"]] == expected
    assert len({result["text"] for result in results}) == 4


async def test_prompt_tuning_inline_and_by_name_with_a_warm_cache(tell, reference):
    """The prompt fills a block of the cache, which the tables must not share."""
    fields = {"prompt": "The tide comes in. " * 27, "max_tokens": 4, "logprobs": 0, "echo": True}
    padded = np.concatenate([TABLE, np.zeros_like(TABLE[:1])])
    for table, how, is_cached in (
        (None, {}, False),
        (TABLE, {"model": "tuned"}, False),
        (-TABLE, {"prompt_embedding_table": (-TABLE).tolist()}, False),
        (padded, {"prompt_embedding_table": padded.tolist()}, False),
        (TABLE, {"prompt_embedding_table": TABLE.tolist(), "echo": False}, True),
        (None, {"cache_salt": "apart", "echo": False}, False),
        (None, {"cache_salt": "apart", "echo": False}, True),
    ):
        result = await tell(**fields | {"echo": not how} | how)
        whole = result["prompt_token_ids"] + result["token_ids"]
        logits = logits_of(reference, whole[:-1], table)[-4:]
        assert result["token_ids"] == logits.argmax(1).tolist()
        expected = logits.max(1) - np.logaddexp.reduce(logits, axis=1)
        assert result["logprobs"]["token_logprobs"][-4:] == pytest.approx(expected, abs=1e-3)
        assert bool(result["usage"]["prompt_tokens_details"]["cached_tokens"]) == is_cached


async def test_a_tuned_prompt_is_scored_and_drafted_like_any_other(tell, reference):
    fields = {"prompt": "The tide comes in and", "model": "tuned"}
    result = await tell(**fields, echo=True, logprobs=0)
    prompt = result["prompt_token_ids"]
    logits = logits_of(reference, prompt, TABLE)[:-1]
    expected = logits[range(len(logits)), prompt[1:]] - np.logaddexp.reduce(logits, axis=1)
    assert result["logprobs"]["token_logprobs"][1 : len(prompt)] == pytest.approx(
        expected, abs=1e-3
    )
    assert (await tell(**fields, draft_input_ids=result["token_ids"]))["token_ids"] == result[
        "token_ids"
    ]


@pytest.mark.parametrize("model", [MODEL, "tuned"])
async def test_logits_are_raw_whatever_steers_the_row(tell, reference, model):
    steered = {"temperature": 1.5, "seed": 1, "logit_bias": {"500": 9}, "repetition_penalty": 2}
    wanted = {"return_context_logits": True, "return_generation_logits": True}
    result = await tell(
        model=model, prompt="The tide comes in", n=2, max_tokens=3, **steered, **wanted
    )
    prompt, table = result["prompt_token_ids"], TABLE if model == "tuned" else None
    for choice in result["choices"]:
        expected = logits_of(reference, prompt + choice["token_ids"][:-1], table)
        found = unpacked(result["context_logits"]), unpacked(choice["generation_logits"])
        np.testing.assert_allclose(found[0], expected[: len(prompt)], atol=2e-3)
        np.testing.assert_allclose(found[1], expected[len(prompt) - 1 :], atol=2e-3)


async def test_a_draft_changes_no_token(tell):
    """The answer crosses into the cache's second block, which later drafts then find filled."""
    fields = {"prompt": "The miller came home. " * 19, "max_tokens": 30, "logprobs": 2}
    plain = await tell(**fields)
    ids = plain["token_ids"]
    assert len(plain["prompt_token_ids"]) < 128 < len(plain["prompt_token_ids"] + ids)
    for draft, least in (
        ({"draft_input_ids": ids}, 30),
        ({"draft_input_ids": ids[:27] + [500] * 3}, 27),
        ({"draft_input_ids": [500 if at % 10 == 4 else t for at, t in enumerate(ids)]}, 27),
        ({"draft_input_ids": [500] * 30}, 0),
        ({"prediction": {"type": "content", "content": plain["text"]}}, 30),
    ):
        result = await tell(**fields, **draft)
        assert result["token_ids"] == ids
        assert result["cumulative_logprob"] == pytest.approx(plain["cumulative_logprob"], abs=1e-2)
        details = result["usage"]["completion_tokens_details"]
        assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (
            least,
            30 - least,
        )


async def test_top_p_follows_its_schedule(tell, reference):
    """At this heat, some of many choices come close to each step's limit, and none passes it."""
    fields = {
        "prompt": "Once",
        "temperature": 2,
        "seed": 1,
        "n": 24,
        "max_tokens": 5,
        "ignore_eos": True,
    }
    fields |= {"top_p": 0.8, "top_p_decay": 0.5, "top_p_min": 0.15}

    def reached(result):
        """For each step, the most probability that lay above a chosen token."""
        above = []
        for choice in result["choices"]:
            ids = choice["token_ids"]
            logits = logits_of(reference, result["prompt_token_ids"] + ids[:-1])[-5:] / 2
            shares = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
            above.append([row[row > row[t]].sum() for row, t in zip(shares, ids, strict=True)])
        return np.max(above, axis=0)

    decayed = await tell(**fields)
    seconds = [choice["token_ids"][1] for choice in decayed["choices"]]
    firsts = {choice["token_ids"][0] for choice in decayed["choices"]}
    reset = await tell(**fields, top_p_reset_ids=[*set(seconds) - firsts])
    for result, limits in ((decayed, [0.8, 0.4, 0.2, 0.15, 0.15]), (reset, [0.8, 0.4, 0.8])):
        for most, limit in zip(reached(result), limits, strict=False):
            assert 0.7 * limit < most < limit + 1e-3


async def test_only_the_allowed_tokens_are_written(tell):
    result = await tell(allowed_token_ids=[500, 600], temperature=2, seed=1, n=4)
    assert {token for choice in result["choices"] for token in choice["token_ids"]} == {500, 600}
