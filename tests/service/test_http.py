"""The official `openai` package against everything real: `batchmill serve`, Ray Serve and vLLM."""

import os
import random
import subprocess
import sys
from typing import Literal

import httpx
import openai
import pydantic
import pytest
import redis

from batchmill.protocol.requests.rows import TEXT_URL
from batchmill_router.api.pacing import WINDOW_BYTES
from tests.service.conftest import EMBEDDER
from tests.support.http import (
    ADA,
    OPENING,
    batch_when,
    create,
    download,
    ended,
    line,
    sdk,
    start_upload,
    upload,
)
from tests.support.models import as_openai
from tests.support.processes import is_loopback
from tests.support.queue import MODEL, ROOT, command, json_lines, until

pytestmark = pytest.mark.engine

QUICK = line("quick", "What is the capital of France?", temperature=0, max_tokens=12)

ENDLESS = line("endless", "Count.", max_tokens=8000, ignore_eos=True)


@pytest.fixture
def api(service):
    with sdk(service.url) as opened:
        yield opened


def test_upload_create_poll_and_download(api, service):
    assert [model.id for model in api.models.list()] == [api.models.retrieve(MODEL).id, "tuned"]
    created = create(api, [QUICK, line("overlong", "word " * 9000)])
    assert created.status in ("validating", "in_progress")
    batch = ended(api, created)
    assert batch.status == "completed"
    assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}

    (output,), (error,) = download(api, batch.output_file_id), download(api, batch.error_file_id)
    completion = as_openai(output["response"]["body"])
    assert isinstance(completion, openai.types.chat.ChatCompletion)
    assert "Paris" in completion.choices[0].message.content
    assert batch.usage.total_tokens == completion.usage.total_tokens
    assert (error["custom_id"], error["response"]["status_code"]) == ("overlong", 400)
    exported = command("results", batch.id, env=service.environment)
    assert json_lines(exported.stdout) == [output, error]


def test_text_completions(api):
    rows = [line("a", "The capital of France is", TEXT_URL, temperature=0, max_tokens=3)]
    batch = ended(api, create(api, rows, endpoint=TEXT_URL))
    (output,) = download(api, batch.output_file_id)
    assert "Paris" in as_openai(output["response"]["body"]).choices[0].text


def test_failed_validations_and_paging(service):
    bob = sdk(service.url, "bob-secret")
    failed = [ended(bob, create(bob, [QUICK, "{oops"])) for _ in range(5)]
    assert {(b.status, b.errors.data[0].code, b.errors.data[0].line) for b in failed} == {
        ("failed", "invalid_json_line", 2)
    }
    assert [len(page.data) for page in bob.batches.list(limit=2).iter_pages()] == [2, 2, 1]
    assert list(bob.batches.list(limit=2)) == failed[::-1]
    assert [f.id for f in bob.files.list(limit=2, order="asc")] == [b.input_file_id for b in failed]


def test_cancel_keeps_finished_rows(api):
    batch = batch_when(api, create(api, [QUICK, ENDLESS]), lambda b: b.request_counts.completed)
    batch = api.batches.cancel(batch.id)
    assert batch.status == "cancelled" and batch.cancelled_at
    assert [each["custom_id"] for each in download(api, batch.output_file_id)] == ["quick"]
    (error,) = download(api, batch.error_file_id)
    assert (error["response"], error["error"]["code"]) == (None, "batch_cancelled")


def test_expiry(api):
    batch = ended(api, create(api, [ENDLESS], completion_window="1s"))
    assert batch.status == "expired" and batch.expired_at >= batch.expires_at
    (error,) = download(api, batch.error_file_id)
    assert (error["response"], error["error"]["code"]) == (None, "batch_expired")


def test_a_wrong_key(service):
    with pytest.raises(openai.AuthenticationError) as refusal:
        upload(sdk(service.url, "ada-secrex"), [QUICK])
    assert refusal.value.code == "invalid_api_key"


def test_a_file_of_several_windows_passes_the_proxy_both_ways(api):
    content = random.Random(0).randbytes(3 * WINDOW_BYTES + 1)
    assert api.files.content(upload(api, content).id).content == content


def test_an_oversized_file_is_refused_and_a_broken_upload_removed(api, service, tmp_path):
    with (tmp_path / "sparse.jsonl").open("wb+") as huge:
        huge.truncate(1 << 40)  # sending all of it would outlast the test
        with pytest.raises(openai.APIStatusError, match="over the limit") as refusal:
            api.files.create(file=huge, purpose="batch")
    assert refusal.value.status_code == 413
    with redis.Redis.from_url(service.queue) as raw:
        with start_upload(service.url, 1 << 30, OPENING + bytes(2 * WINDOW_BYTES)):
            until(lambda: raw.exists("batchmill:file-expiry"))
        until(lambda: not raw.exists("batchmill:file-expiry"))


def test_the_example_runs(service):
    environment = os.environ | {"OPENAI_BASE_URL": service.url, "OPENAI_API_KEY": "ada-secret"}
    example = [sys.executable, ROOT / "examples/openai_sdk.py"]
    printed = subprocess.check_output(example, env=environment, text=True, timeout=300)
    assert [text.partition(":")[0] for text in printed.splitlines()] == ["france", "italy"]
    assert "Paris" in printed


def test_nothing_listens_beyond_loopback(service):
    service.watched.alive()
    sockets = [c for process in service.watched.alive() for c in process.net_connections()]
    assert [c for c in sockets if f":{c.laddr.port}/" in service.url]
    assert [c for c in sockets if not is_loopback((c.raddr or c.laddr).ip)] == []


FRANCE = {"model": MODEL, "messages": QUICK["body"]["messages"], "temperature": 0, "max_tokens": 24}


def test_a_direct_answer_whole_or_streamed_is_what_a_batch_gets(api, client):
    expected = client.generate(FRANCE)
    whole = api.chat.completions.create(**FRANCE)
    assert (whole.choices[0].message.content, whole.usage.completion_tokens) == (
        *(expected.content, expected.usage.completion_tokens),
    )
    with api.chat.completions.stream(**FRANCE, stream_options={"include_usage": True}) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        final = stream.get_final_completion()
    assert "".join(deltas) == final.choices[0].message.content == expected.content
    assert len(deltas) > 2 and final.usage.completion_tokens == expected.usage.completion_tokens

    text = {"model": MODEL, "prompt": "One, two, three,", "temperature": 0, "stop": " six"}
    chunks = api.completions.create(**text, stream=True)
    assert (
        "".join(c.choices[0].text for c in chunks) == api.completions.create(**text).choices[0].text
    )


class Answer(pydantic.BaseModel):
    capital: Literal["Paris", "Rome"]


def test_the_sdk_parses_an_answer_whole_or_streamed(api):
    parsed = api.chat.completions.parse(**FRANCE, response_format=Answer).choices[0].message.parsed
    with api.chat.completions.stream(**FRANCE, response_format=Answer) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Answer)


def test_a_reader_that_leaves_stops_the_engine_and_the_fleet_shows_it(api, client):
    def fleet():
        return client._thread.run(client._transport.fleet())[0]

    endless = FRANCE | {"max_tokens": 900, "extra_body": {"ignore_eos": True}}
    with api.chat.completions.create(**endless, stream=True) as chunks:
        next(chunks)
        until(lambda: (now := fleet()).tokens_per_second and now.kv_cache_use and now.backlog)
    until(lambda: not ((now := fleet()).tokens_per_second or now.kv_cache_use or now.backlog), 15)
    assert fleet().scaling == "its number of replicas is fixed"


def test_the_commands_need_only_a_url_and_a_key(service, tmp_path):
    only = {"BATCHMILL_URL": service.url, "BATCHMILL_API_KEY": "bob-secret"}

    def run(*arguments):
        done = command(*arguments, env=os.environ | only | {"XDG_STATE_HOME": str(tmp_path)})
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "Paris" in run("ask", "What is the capital of France?", "--set", "temperature=0")
    options = ["--model", MODEL, "--set", "max_tokens=4", "--wait"]
    id = run("submit", ROOT / "examples/questions.jsonl", *options).strip()
    assert len(json_lines(run("results", id))) == json_lines(run("list", "--json"))[0]["total"]


def test_several_prompts_get_the_answers_that_each_gets_alone(api):
    """As LangChain's `OpenAI().batch` sends them."""
    usual = {"frequency_penalty": 0, "presence_penalty": 0, "top_p": 1, "n": 1, "seed": None}
    asked = usual | {"model": MODEL, "temperature": 0, "max_tokens": 4, "logprobs": None}
    prompts = ["The capital of France is", "One, two, three,"]
    together = api.completions.create(prompt=prompts, **asked)
    alone = [api.completions.create(prompt=prompt, **asked) for prompt in prompts]
    assert [c.text for c in together.choices] == [each.choices[0].text for each in alone]
    assert together.usage.total_tokens == sum(each.usage.total_tokens for each in alone)


def test_a_streamed_response_is_the_whole_one_and_the_sdk_parses_it(api):
    asked = {"model": MODEL, "input": FRANCE["messages"], "temperature": 0, "text_format": Answer}
    with api.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert "".join(deltas) == final.output_text == api.responses.parse(**asked).output_text
    assert isinstance(final.output_parsed, Answer)


def test_a_forced_tool_is_called_and_called_again_though_the_template_has_none(api):
    """As instructor asks by default, and asks again when its validator raises."""
    function = {"name": "Answer", "description": "A city", "parameters": Answer.model_json_schema()}
    asked = FRANCE | {"tools": [{"type": "function", "function": function}], "max_tokens": 99}
    asked["tool_choice"] = {"type": "function", "function": {"name": "Answer"}}
    for _ in range(2):
        (choice,) = api.chat.completions.create(**asked).choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason, choice.flags) == (
            "Answer",
            "tool_calls",
            [],
        )
        Answer.model_validate_json(call.function.arguments)
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "name": "Answer",
            "content": "Try again.",
        }
        asked["messages"] = [*asked["messages"], choice.message.model_dump(), result]


def test_tokenize_and_detokenize_agree_with_transformers_and_run_no_row(service, client, tokenizer):
    def post(path, **body):
        return httpx.post(
            service.url.replace("/v1", path), json=body, headers=ADA, timeout=300
        ).json()

    text, before = "Le moulin 水車<|im_end|>" * 200, client.usage()
    ids = tokenizer.encode(text)
    assert post("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 1024,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert post("/detokenize", model=MODEL, tokens=ids) == {"prompt": text}
    chat = tokenizer.apply_chat_template(
        FRANCE["messages"], add_generation_prompt=True, tokenize=False
    )
    assert post("/tokenize", model="tuned", messages=FRANCE["messages"])[
        "tokens"
    ] == tokenizer.encode(chat)
    assert post("/detokenize", tokens=[10**6])["error"]["param"] == "tokens"
    assert client.usage() == before


def test_a_model_for_embeddings_tokenizes_with_the_tokens_at_both_ends(pooling_service):
    url, asked = pooling_service.url.replace("/v1", "/tokenize"), {"return_token_strs": True}
    assert EMBEDDER in httpx.post(url, json={"prompt": "a"}, headers=ADA).json()["error"]["message"]
    asked |= {"model": EMBEDDER, "prompt": "The mill"}
    found = httpx.post(url, json=asked, headers=ADA, timeout=300).json()
    assert found["token_strs"] == ["[CLS]", "the", "mill", "[SEP]"]
