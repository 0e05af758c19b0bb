import json
import threading

import httpx
import jsonschema
import openai
import pytest

from batchmill.store import fleet
from batchmill.transport import answers
from batchmill_router.api.http import replies
from batchmill_router.api.routes import answers as answer_routes
from tests.support.http import ADA
from tests.support.models import _openapi
from tests.support.queue import add_text, limit, row, saying, until


def events(base_url, body, path="/chat/completions"):
    with httpx.stream("POST", base_url + path, json=body | {"stream": True}, headers=ADA) as reply:
        assert reply.headers["content-type"] == "text/event-stream"
        yield from filter(None, reply.iter_lines())


@pytest.mark.parametrize("text", ["hello", "long " * 20_000], ids=["small", "large"])
def test_a_whole_answer_is_the_rows_own_body_and_counts_for_its_owner(served, client, text):
    said = [{"role": "user", "content": "hello"}]
    answer = served.chat.completions.create(model="alias", messages=said, user=text, stream=False)
    assert (answer.choices[0].message.content, answer.model) == ("hello", "alias")
    (entry,) = client.usage()
    assert (entry.owner, entry.usage.prompt_tokens) == ("ada", answer.usage.prompt_tokens)
    assert list(client.batches()) == []


def test_chunks_have_openais_shape_and_end_with_the_usage(served, base_url):
    asked = row("one\u2028two", n=2, stream_options={"include_usage": True})
    *lines, done = events(base_url, asked)
    *chunks, usage = (json.loads(line.removeprefix("data: ")) for line in lines)
    schema = {"$ref": "#/components/schemas/CreateChatCompletionStreamResponse"} | _openapi()
    for chunk in (*chunks, usage):
        jsonschema.Draft202012Validator(schema).validate(chunk)
    assert done == "data: [DONE]" and len({chunk["id"] for chunk in (*chunks, usage)}) == 1
    assert usage["choices"] == [] and usage["usage"]["completion_tokens"]
    for index in (0, 1):
        its = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert "".join(c["delta"].get("content", "") for c in its) == "one\u2028two"
        assert [c["finish_reason"] for c in its] == [None] * (len(its) - 1) + ["stop"]
        assert (its[0]["delta"]["role"], its[-1]["flags"]) == ("assistant", [])


def test_a_text_completion_is_streamed_too(served):
    prompt = "<|im_start|>user\nmill race<|im_end|>"
    chunks = list(served.completions.create(model="m", prompt=prompt, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "mill race"
    assert served.completions.create(model="m", prompt=prompt).choices[0].text == "mill race"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"top_p": 7}, 400, "invalid_request"),
        ({"model": "nope"}, 404, "model_not_found"),
        ({"messages": None, "prompt": "x"}, 400, "invalid_request"),
        (row("word " * 3000), 400, "context_length_exceeded"),
    ],
)
def test_a_bad_request_gets_its_status_before_any_event(
    served, base_url, stream, fields, status, code
):
    body = row("x", stream=stream) | fields
    reply = httpx.post(f"{base_url}/chat/completions", json=body, headers=ADA)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (status, code)
    assert "line 1" not in error["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"stream": "yes"}', b"[" * 9999])
def test_a_body_that_is_no_request_gets_400(base_url, body):
    assert httpx.post(f"{base_url}/completions", content=body, headers=ADA).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_gives_up_frees_its_seat_and_its_prompt_counts(
    api, rig, client, tmp_path, stream
):
    engine = rig.engines[rig.add_replica()]
    with pytest.raises(openai.APITimeoutError):
        api.chat.completions.create(
            model="m", **row(f"hold {tmp_path}/x"), timeout=1, stream=stream
        )
    assert engine.sequences == 1
    until(lambda: engine.running == 0, seconds=10)
    assert until(client.usage)[0].usage.prompt_tokens > 0


def test_a_lost_replica_gives_an_error_event(api, rig, tmp_path):
    replica = rig.add_replica()
    chunks = api.chat.completions.create(model="m", **saying(tmp_path / "a", "The"), stream=True)
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == [None, "The"]
    rig.stop_replica(replica)
    with pytest.raises(openai.APIError, match="replica was lost"):
        next(chunks)


def test_a_request_waits_with_comments_for_a_model_at_zero(rig, base_url, client, monkeypatch):
    monkeypatch.setattr(replies, "QUIET_SECONDS", 0.05)
    lines = events(base_url, row("awake"))
    assert next(lines) == ": waiting"
    assert until(lambda: client._thread.run(fleet.read(client._transport.connection)).backlog) == {
        "m": 1
    }
    rig.add_replica()
    assert list(lines)[-1] == "data: [DONE]"


def test_a_load_that_fails_meanwhile_ends_the_wait(rig, client, monkeypatch):
    monkeypatch.setattr(answers, "POLL_SECONDS", 0.02)

    def fail(id):
        failed = fleet.ReplicaInfo(id, "service", "m", "failed", failure=f"{id} ran out of memory")
        rig.thread.run(fleet.heartbeat(rig.connection, failed))

    fail("an earlier load")
    pieces = client._thread.iterate(client._transport.answer(row("x"), "ada", streamed=False))
    assert "earlier" in next(pieces).waiting
    fail("this load")
    with pytest.raises(answers.ServiceError, match="this load"):
        list(pieces)


def test_past_a_quota_or_too_many_at_once_is_429(served, url, tmp_path, monkeypatch):
    monkeypatch.setattr(answer_routes, "MAX_OPEN", 1)
    path = tmp_path / "a"
    with served.chat.completions.create(model="m", **saying(path, "One"), stream=True) as chunks:
        with pytest.raises(openai.RateLimitError, match="at once"):
            served.chat.completions.create(model="m", **row("x"))
        add_text(path, ".")
        list(chunks)
    limit(url, ada={"tokens_per_day": 5})
    with pytest.raises(openai.RateLimitError, match="tokens_per_day"):
        served.chat.completions.create(model="m", **row("x"))


def test_a_slow_reader_keeps_its_answer_and_gets_it_in_few_pieces(
    rig, client, tmp_path, monkeypatch
):
    monkeypatch.setattr(answers, "ALIVE_SECONDS", 1)
    engine = rig.engines[rig.add_replica()]
    deltas = client.stream(saying(path := tmp_path / "a", "0"))
    next(deltas)
    for _ in range(40):
        add_text(path, " more")
        threading.Event().wait(0.05)
    add_text(path, ".")
    until(lambda: engine.running == 0)
    *rest, last = deltas
    assert len(rest) <= 2 and last.result.content == "0" + " more" * 40 + "."
