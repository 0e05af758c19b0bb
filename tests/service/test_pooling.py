"""Embeddings and rerank through real vLLM, beside `transformers`."""

import base64
import json
import subprocess
import sys

import numpy as np
import openai
import pandas
import pyarrow.parquet
import pytest
from openai.types import CreateEmbeddingResponse

import batchmill
from batchmill_router.doctor.trial_rows import POOLING_ROWS, judge_pooling
from batchmill_workers.profile import locate
from tests.service.conftest import EMBEDDER, RERANKER
from tests.support.http import create, download, ended, sdk
from tests.support.queue import ROOT, command, row

pytestmark = pytest.mark.engine

TEXTS = ["The river turns the wheel.", "Crème brûlée, 水車 and a [SEP].", "Grain. " * 100]
LONG = "The miller mended the old wheel. " * 200


@pytest.fixture
def client(pooling_service):
    with batchmill.Client(pooling_service.queue) as opened:
        yield opened


def outputs_of(model, kind, *texts, length=512):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(model))
    given = tokenizer(*texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    with torch.no_grad():
        found = getattr(transformers, kind).from_pretrained(locate(model))(**given)
    return found[0].numpy(), given["attention_mask"].numpy()


def vectors_of(texts, length=256):
    states, mask = outputs_of(EMBEDDER, "AutoModel", texts, length=length)
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def ask(client, url="/v1/embeddings", model=EMBEDDER, **body):
    (result,) = client.submit([{"url": url, "body": body}], model=model).results()
    return result


def assert_same(found, expected):
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-4)
    assert (np.array(found) * expected).sum(1).min() >= 0.999


def test_a_frame_gets_the_vectors_of_transformers(client):
    frame = pandas.DataFrame({"text": [*TEXTS, None, LONG, TEXTS[0]]})
    found = client.map(frame, embed="{{ text }}", model=EMBEDDER)
    assert found["embedding"].dtype.pyarrow_dtype == pyarrow.list_(pyarrow.float32(), 384)
    assert_same(found["embedding"].dropna().tolist(), vectors_of([*TEXTS, TEXTS[0]]))
    assert found["error_code"][3:5].tolist() == ["invalid_request", "context_length_exceeded"]
    assert found["shared_answer"].sum() == 1


def test_lists_dimensions_base64_and_token_ids(client):
    result = ask(client, input=TEXTS * 30, dimensions=32, encoding_format="base64")
    start = vectors_of(TEXTS * 30)[:, :32]
    assert_same(result.embeddings, start / np.linalg.norm(start, axis=1, keepdims=True))
    packed = [base64.b64decode(each["embedding"]) for each in result.body["data"]]
    assert [np.frombuffer(each, "<f4").tolist() for each in packed] == result.embeddings
    by_ids = ask(client, input=[101, 4971, 102])
    assert_same(by_ids.embeddings, vectors_of(["mill"]))
    assert CreateEmbeddingResponse.model_validate(by_ids.body).usage.prompt_tokens == 3


@pytest.mark.parametrize(("wanted", "length"), [(-1, 256), (9, 9)])
def test_a_long_text_is_cut_only_when_asked_and_then_flagged(client, wanted, length):
    result = ask(client, input=[LONG * 20, "Oats."], truncate_prompt_tokens=wanted)
    assert result.flags == ("input_shortened", "truncated")
    assert_same(result.embeddings, vectors_of([LONG, "Oats."], length))
    assert ask(client, input="Oats.", truncate_prompt_tokens=wanted).flags == ()


def test_an_input_type_picks_its_prefix(client):
    assert_same(ask(client, input="mill", input_type="query").embeddings, vectors_of(["ask: mill"]))
    assert "only query" in ask(client, input="mill", input_type="passage").error.message


def test_rerank_has_the_scores_and_the_order_of_transformers(client):
    query, documents = "What turns the wheel?", [*TEXTS, LONG, "A weir."]
    logits, mask = outputs_of(
        RERANKER, "AutoModelForSequenceClassification", [query] * 5, documents
    )
    body = {"query": query, "documents": documents}
    assert ask(client, "/v1/rerank", RERANKER, **body).error.param == "documents[3]"
    result = ask(client, "/v1/rerank", RERANKER, **body, truncate_prompt_tokens=-1, top_n=4)
    best, ranked = np.argsort(-logits[:, 0])[:4], result.body["results"]
    assert [(r["index"], r["document"]["text"]) for r in ranked] == [
        (n, documents[n]) for n in best
    ]
    assert [r["relevance_score"] for r in ranked] == pytest.approx(logits[best, 0], abs=1e-2)
    assert result.usage.prompt_tokens == mask.sum()


def test_a_row_for_another_kind_of_model_is_told_what_this_one_takes(client):
    for model, task in ((EMBEDDER, "only embeds"), (RERANKER, "only reranks")):
        chat, *tried = client.submit([row("Hi"), *POOLING_ROWS], model=model).results()
        (refused,) = (result for result in tried if result.error)
        assert task in chat.error.message and task in refused.error.message
        assert judge_pooling(*tried).status == "ok"


def test_the_sdk_embeds_directly_and_in_a_batch(pooling_service):
    body = {"model": EMBEDDER, "input": TEXTS}
    with sdk(pooling_service.url) as api:
        assert_same(
            [each.embedding for each in api.embeddings.create(**body).data], vectors_of(TEXTS)
        )
        with pytest.raises(openai.BadRequestError, match="above the 384"):
            api.embeddings.create(**body, dimensions=385)
        line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": body}
        batch = ended(api, create(api, [line], endpoint="/v1/embeddings"))
        (found,) = download(api, batch.output_file_id)
        ranked = api.post(
            "/rerank", cast_to=object, body=POOLING_ROWS[1]["body"] | {"model": RERANKER}
        )
    reply = CreateEmbeddingResponse.model_validate(found["response"]["body"])
    assert_same([each.embedding for each in reply.data], vectors_of(TEXTS))
    assert [each["index"] for each in ranked["results"]] == [1, 0]


def test_check_counts_the_tokens_that_a_run_has(pooling_service, client):
    source = [ROOT / "examples/reviews.csv", "--embed", "{{ review }}", "--model", EMBEDDER]
    queue = ["--redis", pooling_service.queue]
    batch = command("submit", *source, *queue, "--wait").stdout.strip()
    assert command("results", batch, "-o", "out.parquet", *queue).returncode == 0
    tokens = sum(pyarrow.parquet.read_table("out.parquet")["prompt_tokens"].to_pylist())
    assert f"prompts  {tokens} tokens" in command("check", *source).stdout


def test_the_example_finds_the_passage(pooling_service):
    script = [sys.executable, ROOT / "examples/embed_corpus.py", EMBEDDER, "How is bread made?"]
    environment = pooling_service.environment | {"BATCHMILL_REDIS_URL": pooling_service.queue}
    assert subprocess.check_output(script, env=environment, text=True).startswith("Bake the loaf")


def test_token_ids_are_refused_with_the_remedy_unless_the_config_takes_them(tmp_path):
    line = {"url": "/v1/embeddings", "body": {"input": [[791, 15140, 10800]]}}
    (file := tmp_path / "ids.jsonl").write_text(json.dumps(line))
    done = command("check", file, "--model", EMBEDDER)
    assert done.returncode and "check_embedding_ctx_length=False" in done.stdout


def test_a_column_to_embed_is_shortened_and_the_rest_of_its_template_stays(client):
    frame = pandas.DataFrame({"text": [LONG, "Oats."]})
    options = {"embed": "{{ text }} Rye.", "shorten": "text", "model": EMBEDDER}
    found = client.map(frame, name="vector", **options)
    assert found["vector_flags"].tolist() == ["input_shortened,truncated", ""]
    assert found["vector_prompt_tokens"][0] == 256
    assert_same(found["vector"].tolist()[1:], vectors_of(["Oats. Rye."]))


def test_a_program_embeds_one_text_or_several(client):
    async def program(row, llm):
        one = await llm.embed(row["text"], model=EMBEDDER)
        return {"vectors": [one, *await llm.embed(TEXTS[1:], model=EMBEDDER)]}

    table = client.map(pyarrow.table({"text": TEXTS[:1]}), program)
    assert_same(table["vectors"][0].as_py(), vectors_of(TEXTS))
