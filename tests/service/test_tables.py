"""Tables, confidence and the Responses API on SmolLM2 through real vLLM."""

import json
import subprocess
import sys
from typing import Literal

import numpy as np
import pyarrow.parquet
import pydantic
import pytest
from openai.types.responses import Response

import batchmill
from batchmill_workers.profile import locate
from tests.support.frames import KINDS, SOURCE, assert_intact, made_as
from tests.support.http import create, download, ended, sdk
from tests.support.queue import MODEL, ROOT, row

pytestmark = pytest.mark.engine

EOS = 2
GREEDY = {"temperature": 0, "max_tokens": 60}


class Review(pydantic.BaseModel):
    sentiment: Literal["good", "good enough", "goodish", "bad"] | None
    stars: int = pydantic.Field(ge=1, le=10)
    refund: bool


@pytest.mark.parametrize("transport", ["redis", "http"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_table_comes_back_whole(service, kind, transport):
    given = made_as(kind)
    url = service.url if transport == "http" else service.queue
    with batchmill.Client(url, api_key="ada-secret") as client:
        options = {"choices": ["good", "bad"], "overrides": GREEDY}
        found = client.map(given, prompt="Good or bad? {{ text }}", **options)
    added = assert_intact(found, given)
    for text, answer, share, error in zip(
        SOURCE["text"].to_pylist(),
        *(added[name] for name in ("answer", "answer_confidence", "error")),
        strict=True,
    ):
        assert (answer in ("good", "bad") and 0 < share < 1) if text else (answer is None and error)


@pytest.fixture(scope="module")
def probability(tokenizer):
    """Sums over every way to spell a value, under the logits of `transformers` and a grammar."""
    import torch
    import xgrammar
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(locate(MODEL), dtype=torch.float32)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, stop_token_ids=[EOS])
    compiler, pieces = xgrammar.GrammarCompiler(info), list(info.decoded_vocab)
    pieces[EOS] = b"\n"

    def shares(grammar, prompt, ids):
        matcher = xgrammar.GrammarMatcher(compiler.compile_grammar(grammar))
        assert all(map(matcher.accept_token, ids))
        matcher.fill_next_token_bitmask(mask := xgrammar.allocate_token_bitmask(1, len(pieces)))
        allowed = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little").astype(bool)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + ids])).logits[0, -1].double().numpy()
        weights = np.exp(logits - logits.max()) * allowed
        return weights / weights.sum()

    def of(grammar, prompt, ids, value, others, said=b"", weight=1.0, written=()):
        """White space before the value is taken as it was `written`."""
        total, found = 0.0, shares(grammar, prompt, ids)
        if not said:
            found[
                [t for t, piece in enumerate(pieces) if piece.isspace() and t not in written[:1]]
            ] = 0
        for token, share in enumerate(found / found.sum() * weight):
            text = (said + pieces[token]).lstrip()
            whole = text.replace(b",", b"\n").replace(b"}", b"\n").replace(b" ", b"\n")
            fits = [
                v
                for v in (value, *others)
                if v.startswith(text)
                or text.startswith(v)
                or (v[:1].isdigit() and whole.startswith(v))
            ]
            if fits == [value]:
                total += share
            elif value in fits and share > 3e-4:
                total += of(grammar, prompt, [*ids, token], value, others, text, share, written[1:])
        return total

    return of


@pytest.mark.parametrize(
    "choices",
    [
        ["positive", "negative", "neutral"],
        ["Very good", "Very bad", "Very", "The worst", "This is fine"],
        ["café", "caffè", "cake"],
    ],
    ids=lambda choices: choices[0],
)
def test_the_confidence_of_a_choice(client, probability, choices):
    import xgrammar

    rows = [row(f"Answer with one of {choices}: {text}") for text in ("Fine flour.", "Damp oats.")]
    rows.append(rows[0] | {"temperature": 2, "seed": 3})
    rows = [{"temperature": 0, "return_token_ids": True} | each for each in rows]
    grammar = xgrammar.Grammar.from_ebnf(
        "root ::= " + " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
    )
    for result in client.submit(rows, choices=choices).results():
        others = [f"{each}\n".encode() for each in choices if each != result.content]
        value, prompt = f"{result.content}\n".encode(), result.body["prompt_token_ids"]
        expected = probability(grammar, prompt, [], value, others)
        assert result.confidence == {"answer": pytest.approx(expected, abs=0.02)}


def test_the_confidence_of_each_closed_field(client, probability, tokenizer):
    import xgrammar

    ask = 'As JSON, give the "sentiment", "stars" from 1 to 10 and "refund" of: {{ text }}'
    options = {
        "schema": Review,
        "confidence": True,
        "overrides": GREEDY | {"return_token_ids": True},
    }
    grammar = xgrammar.Grammar.from_json_schema(json.dumps(Review.model_json_schema()))
    allowed = {
        "sentiment": ["good", "good enough", "goodish", "bad", None],
        "stars": range(1, 11),
        "refund": [True, False],
    }
    records = [{"text": "Good enough flour."}, {"text": "Damp oats. Refund me!"}]
    for result in client.submit(records, prompt=ask, **options).results():
        ids, prompt = result.body["choices"][0]["token_ids"], result.body["prompt_token_ids"]
        for name, values in allowed.items():
            colon = next(
                n for n in range(len(ids)) if tokenizer.decode(ids[:n]).endswith(f'{name}":')
            )
            spelled = {v: json.dumps(v).encode() + b"\n" * (type(v) is int) for v in values}
            value = spelled.pop(getattr(result.parsed, name))
            expected = probability(
                grammar, prompt, ids[:colon], value, [*spelled.values()], written=ids[colon:]
            )
            assert result.confidence[name] == pytest.approx(expected, abs=0.02)


def test_responses_in_a_batch_and_directly(service):
    class Tomato(pydantic.BaseModel):
        colour: Literal["red", "green"]

    bodies = [
        {"instructions": "Be brief.", "input": "Name one fruit.", "max_output_tokens": 60},
        {
            "input": [{"role": "user", "content": "Count."}],
            "max_output_tokens": 2,
            "top_logprobs": 2,
        },
        {"input": "Hi", "previous_response_id": "resp_1"},
    ]
    lines = [{"url": "/v1/responses", "body": body | {"temperature": 0}} for body in bodies]
    with sdk(service.url) as api:
        batch = ended(api, create(api, lines, endpoint="/v1/responses"))
        whole, cut = (
            Response.model_validate(each["response"]["body"])
            for each in download(api, batch.output_file_id)
        )
        (refused,) = download(api, batch.error_file_id)
        direct = api.responses.create(model=MODEL, **lines[0]["body"])
        parsed = api.responses.parse(model=MODEL, input="A ripe tomato.", text_format=Tomato)
    assert whole.output_text == direct.output_text != ""
    assert (whole.instructions, cut.incomplete_details.reason) == ("Be brief.", "max_output_tokens")
    assert len(cut.output[0].content[0].logprobs) == cut.usage.output_tokens == 2
    assert refused["response"]["body"]["error"]["param"] == "previous_response_id"
    assert isinstance(parsed.output_parsed, Tomato)


def test_the_examples_label_and_extract(service):
    def run(script, *arguments):
        environment = service.environment | {"BATCHMILL_REDIS_URL": service.queue}
        words = [sys.executable, ROOT / "examples" / script, MODEL, *arguments]
        return subprocess.check_output(words, env=environment, text=True)

    assert "answer_confidence" in run("label_frame.py")
    assert "sacks" in run("extract_nested.py", "orders.parquet")
    for items in pyarrow.parquet.read_table("orders.parquet")["items"].to_pylist():
        assert {type(item["sacks"]) for item in items} == {int}
