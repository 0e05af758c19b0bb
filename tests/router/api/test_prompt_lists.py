import json

import openai
import pytest
from tokenizers import Tokenizer

from batchmill.config import ModelConfig, ServiceConfig
from batchmill.protocol import TEXT_URL
from batchmill_router.api import prompt_lists
from batchmill_router.api.direct_rows import direct_rows_of
from batchmill_router.api.routes import answers
from batchmill_workers.profile import locate
from tests.support.queue import MODEL, until

TEXTS = ["the mill race", "a weir", "one two three four five six"]


def prompts_of(*texts):
    """The simulated engine repeats each text."""
    return [f"<|im_start|>user\n{text}<|im_end|>" for text in texts]


def ids_of(prompts):
    tokenizer = Tokenizer.from_file(str(locate(MODEL) / "tokenizer.json"))
    return [tokenizer.encode(prompt).ids for prompt in prompts]


@pytest.mark.parametrize(("form", "fields"), [(list, {}), (ids_of, {"user": "long " * 20_000})])
def test_each_prompts_choices_follow_the_last_and_the_usage_is_summed(served, client, form, fields):
    prompts = prompts_of(*TEXTS)
    asked = {"model": "m", "n": 2, "extra_body": {"return_token_ids": True}} | fields
    whole = served.completions.create(prompt=form(prompts), **asked)
    assert [(c.index, c.text) for c in whole.choices] == [(n, TEXTS[n // 2]) for n in range(6)]
    assert [choice.prompt_token_ids for choice in whole.choices[::2]] == ids_of(prompts)
    ((rows, counted),) = [(entry.succeeded, entry.usage) for entry in client.usage()]
    usage = whole.usage
    assert usage.prompt_tokens == counted.prompt_tokens == sum(map(len, ids_of(prompts)))
    assert usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)
    assert usage.total_tokens == counted.prompt_tokens + counted.completion_tokens
    assert (rows, usage.prompt_tokens_details.cached_tokens) == (3, counted.cached_tokens)


def test_a_stream_adds_up_to_the_same_choices_under_one_id(served):
    asked = {"model": "m", "prompt": prompts_of(*TEXTS), "n": 2, "max_tokens": 5}
    whole = served.completions.create(**asked)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = served.completions.create(**asked, **options)
    for choice in whole.choices:
        its = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.text for c in its) == choice.text
        assert [c.finish_reason for c in its] == [None] * (len(its) - 1) + [choice.finish_reason]
    assert ({chunk.id for chunk in chunks}, last.usage) == ({last.id}, whole.usage)


def test_a_bad_prompt_is_named_and_stops_the_others(api, rig, tmp_path):
    engine = rig.engines[rig.add_replica()]
    with pytest.raises(openai.BadRequestError, match=r"`prompt\[1\]`: the prompt is too long"):
        api.completions.create(model="m", prompt=prompts_of(f"hold {tmp_path}/x", "word " * 3000))
    until(lambda: engine.running == 0, seconds=10)
    with pytest.raises(openai.BadRequestError) as refused:
        api.completions.create(model="m", prompt=TEXTS, top_p=7)
    assert refused.value.param == "top_p"


def test_a_caller_that_gives_up_frees_every_seat(api, rig, tmp_path):
    engine, prompts = rig.engines[rig.add_replica()], prompts_of(f"hold {tmp_path}/x") * 3
    with pytest.raises(openai.APITimeoutError):
        api.completions.create(model="m", prompt=prompts, timeout=2)
    assert engine.sequences == 3
    until(lambda: engine.running == 0, seconds=10)


def test_each_prompt_counts_as_an_open_answer(served, monkeypatch):
    monkeypatch.setattr(answers, "MAX_OPEN", 3)
    with pytest.raises(openai.RateLimitError, match="at once"):
        served.completions.create(model="m", prompt=prompts_of(*TEXTS, "more"))
    assert len(served.completions.create(model="m", prompt=prompts_of(*TEXTS)).choices) == 3


@pytest.mark.parametrize(
    ("fields", "status", "limit"),
    [
        ({"prompt": ["a"] * 1025}, 400, "1,024 choices"),
        ({"prompt": ["a"] * 3, "n": 342}, 400, "1,024 choices"),
        ({"prompt": ["a"] * 1000, "user": "x" * 40_000}, 413, "33,554,432 bytes"),
        ({"prompt": TEXTS, "n": 8}, 413, "answers are over 2,000 bytes"),
    ],
)
def test_past_a_limit_the_refusal_names_it(served, monkeypatch, fields, status, limit):
    monkeypatch.setattr(prompt_lists, "MAX_ANSWER_BYTES", 2000)
    with pytest.raises(openai.APIStatusError, match=limit) as refused:
        served.completions.create(model="m", **fields)
    assert refused.value.status_code == status


def test_choices_are_numbered_by_a_models_default_n_too():
    config = ServiceConfig({"m": ModelConfig(MODEL, defaults={"n": 3})})
    rows = direct_rows_of(json.dumps({"prompt": TEXTS}), TEXT_URL, config)
    assert [rows.n, *(json.loads(line)["body"]["n"] for line in rows.lines)] == [3] * 4
