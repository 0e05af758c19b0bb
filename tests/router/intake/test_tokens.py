"""What the preflight child does for /tokenize. tests/service/test_http.py has the real child."""

import json

import pytest

from batchmill.protocol import RowError
from batchmill_router.intake import tokens
from tests.support.models import HELLO, TIDES, shown


def reply(engine, work, **body):
    found = tokens.reply_to(work, json.dumps(body), engine.responder._planner)
    return found if isinstance(found, RowError) else json.loads(found)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "The mill<|eos|>"},
        {"prompt": "The mill", "add_special_tokens": False},
        {"prompt": "The mill", "truncate_prompt_tokens": 2},
        {"messages": shown("It says <|eos|>."), "tools": [TIDES]},
        {"messages": HELLO, "add_generation_prompt": False, "add_special_tokens": False},
        {"messages": HELLO, "response_format": {"type": "json_object"}},
    ],
)
async def test_the_tokens_are_those_that_the_same_row_reads(parrot, body):
    engine = await parrot(defaults={"chat_template_kwargs": {"thinking": False}})
    ids = (await engine.ask(**body))["prompt_token_ids"]
    expected = {"count": len(ids), "max_model_len": 4096, "tokens": ids, "token_strs": None}
    assert reply(engine, tokens.tokenize, **body) == expected


@pytest.mark.parametrize("text", ["", " 水車 🙂\n", "word " * 9000], ids=len)
async def test_any_text_comes_back_from_its_tokens_even_past_the_context(parrot, text):
    engine = await parrot()
    asked = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    found, expected = reply(engine, tokens.tokenize, **asked), engine.tokenizer.encode(text)
    assert (found["tokens"], found["token_strs"]) == (expected.ids, expected.tokens)
    assert reply(engine, tokens.detokenize, tokens=found["tokens"]) == {"prompt": text}


@pytest.mark.parametrize(
    ("work", "body", "cause"),
    [
        (tokens.tokenize, {}, "`messages` is missing"),
        (tokens.tokenize, {"messages": HELLO, "chat_template": "x"}, "cannot choose a template"),
        (tokens.tokenize, {"prompt": "a", "return_token_strs": 2}, "`return_token_strs`"),
        (tokens.tokenize, {"prompt": "a" * 5_000_000}, "4,194,304 can be tokenized"),
        (tokens.tokenize, {"prompt": "a b" * 999}, "over 1,000 bytes"),
        (tokens.detokenize, {}, "`tokens`"),
        (tokens.detokenize, {"tokens": [-1]}, "`tokens[0]`"),
        (tokens.detokenize, {"tokens": [2**70]}, "outside the vocabulary"),
        (tokens.detokenize, {"tokens": [1] * 999}, "over 1,000 bytes"),
    ],
)
async def test_a_bad_request_is_told_its_cause(parrot, monkeypatch, work, body, cause):
    monkeypatch.setattr(tokens, "MAX_REPLY_BYTES", 1000)
    assert cause in reply(await parrot(), work, **body).message
