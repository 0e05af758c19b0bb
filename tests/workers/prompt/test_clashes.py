import base64
import re

import numpy as np
import pytest

from batchmill.protocol import Refusal
from batchmill_workers.prompt.clashes import MAX_LOGITS
from tests.support.models import CALL, NORTH, TIDES
from tests.workers.prompt.engine_info import change_info

DRAFT, BEAMS = {"draft_input_ids": [5]}, {"beam_width": 2}
JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture
async def engine(parrot):
    engine = await parrot()
    tuned = {"tuned": np.ones((3, 2), np.float32)}
    change_info(engine, hidden_size=2, virtual_tokens=tuned)
    return engine


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        (BEAMS | {"temperature": 0.7}, "beam_width", "`temperature`"),
        (BEAMS | {"repetition_penalty": 1.2}, "beam_width", "`repetition_penalty`"),
        (BEAMS | JSON, "beam_width", "`response_format`"),
        (BEAMS | {"tools": [TIDES], "tool_choice": "required"}, "beam_width", "`tools`"),
        (BEAMS | DRAFT, "beam_width", "`draft_input_ids`"),
        (BEAMS | {"thinking_token_budget": 0}, "beam_width", "`thinking_token_budget`"),
        (BEAMS | {"n": 3}, "n", "`beam_width` of 2"),
        ({"length_penalty": 2}, "length_penalty", "only with `beam_width`"),
        (DRAFT | {"logit_bias": {"5": 1}}, "draft_input_ids", "`logit_bias`"),
        (DRAFT | {"prompt_logprobs": 0}, "draft_input_ids", "`prompt_logprobs`"),
        (DRAFT | {"prompt": "a", "echo": True, "logprobs": 0}, "draft_input_ids", "`echo`"),
        (DRAFT | {"prediction": {"content": "a"}}, "prediction", "`draft_input_ids`"),
        (DRAFT | {"draft_logits": [[0, 1]]}, "draft_logits", "shape [1, 2]"),
        ({"draft_acceptance_threshold": 0.5}, "draft_acceptance_threshold", "`draft_input_ids`"),
        ({"draft_input_ids": [10**6]}, "draft_input_ids", "vocabulary"),
        ({"top_p_reset_ids": 10**6}, "top_p_reset_ids", "vocabulary"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids", "vocabulary"),
        ({"allowed_token_ids": [1], "min_tokens": 1}, "allowed_token_ids", "none of"),
        ({"allowed_token_ids": [1]} | JSON, "allowed_token_ids", "grammar"),
        ({"no_repeat_ngram_size": 2} | JSON, "no_repeat_ngram_size", "grammar"),
        ({"prompt": "a", "thinking_token_budget": 1}, "thinking_token_budget", "`prompt`"),
        ({"prompt_embedding_table": [[0, 0, 0]]}, "prompt_embedding_table", "hidden size is 2"),
        ({"prompt_embedding_table": [[0, 0], [0]]}, "prompt_embedding_table", "differ"),
        ({"prompt_embedding_table": [[1e300, 0]]}, "prompt_embedding_table", "within"),
        ({"prompt_embedding_table": [[0, 0]] * 4096}, "messages", "4096 of prompt tuning"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "nothing"),
        ({"return_generation_logits": True, "n": 9}, "return_generation_logits", "`max_tokens`"),
    ],
)
async def test_what_cannot_work_is_refused_by_name_and_unrun(engine, fields, param, says):
    with pytest.raises(Refusal, match=re.escape(says)) as caught:
        await engine.ask(**fields)
    assert (caught.value.param, engine.samplings) == (param, [])


async def test_a_draft_is_refused_for_a_penalty_that_only_the_model_sets(engine):
    change_info(engine, defaults={"repetition_penalty": 1.05})
    with pytest.raises(Refusal, match="default `repetition_penalty`; set it to 1"):
        await engine.ask(**DRAFT)


async def test_a_control_that_is_not_listed_is_refused_only_if_it_asks_for_something(engine):
    change_info(engine, lacks={"top_p_decay": "list it"})
    await engine.ask(top_p_decay=1, top_p_min=0.5, length_penalty=1, beam_width=1, early_stopping=1)
    with pytest.raises(Refusal, match=r"`top_p_decay` is not turned on .*: list it"):
        await engine.ask(top_p_decay=0.9)


async def test_the_limit_on_logits_is_exact(engine):
    change_info(engine, vocab_size=MAX_LOGITS // 8)
    fields = {"prompt": [5] * 9, "return_context_logits": True}
    with pytest.raises(Refusal, match="logits of 8 tokens") as caught:
        await engine.ask(**fields)
    assert (caught.value.status, engine.samplings) == (413, [])


async def test_virtual_tokens_are_the_same_as_rows_or_packed_and_count_as_prompt(engine):
    rows = [[0.5, -1.0], [2.0, 0.25], [0.0, 1.0]]
    data = base64.b64encode(np.array(rows, "<f4").tobytes()).decode()
    for table in (rows, {"shape": [3, 2], "dtype": "float32", "data": data}):
        result = await engine.ask(prompt=[5, 6], prompt_embedding_table=table)
        assert engine.samplings[-1].virtual_tokens.tolist() == rows
        assert (result["usage"]["prompt_tokens"], result["prompt_token_ids"]) == (5, [5, 6])


async def test_a_prompt_is_cut_from_its_start(engine):
    result = await engine.ask(prompt="abcdef", truncate_prompt_tokens=2, echo=True)
    assert result["text"] == "efHi"
    long = {"prompt": "a" * 2_000_000 + "end", "truncate_prompt_tokens": -1, "max_tokens": 96}
    ids = (await engine.ask(**long))["prompt_token_ids"]
    assert (len(ids), engine.tokenizer.decode(ids[-4:])) == (4000, "aend")
    usual = await engine.ask(prompt="ab" * 3000, truncate_prompt_tokens=-1)
    assert len(usual["prompt_token_ids"]) == 4096 - 16
    with pytest.raises(Refusal, match="needs `max_tokens`"):
        await engine.ask(prompt_token_ids=[5] * 5000, truncate_prompt_tokens=-1)


async def test_a_stop_and_special_tokens_can_be_kept(engine):
    kept = {"include_stop_str_in_output": True}
    assert (await engine.ask("a. b. c", stop=[". b", "c"], **kept))["content"] == "a. b"
    stop = engine.tokenizer.token_to_id("!")
    assert (await engine.ask("a!b", stop_token_ids=[stop], **kept))["content"] == "a!"
    result = await engine.ask("a<|spare|>\x07b<|eos|>", skip_special_tokens=False, **kept)
    assert (result["content"], result["flags"]) == ("a<|spare|>b", ["sanitized"])


async def test_a_script_that_sends_functions_finds_its_function_call(engine):
    result = await engine.ask(CALL, functions=[TIDES["function"]], function_call={"name": "tides"})
    assert (result["calls"], result["function_call"]) == (
        [NORTH],
        result["tool_calls"][0]["function"],
    )
    assert "function_call" not in await engine.ask(CALL, tools=[TIDES])
