"""What only the HTTP transport can meet."""

import asyncio
import http.server
import itertools
import threading

import httpx
import pytest

import batchmill
from batchmill.doctor import check_queue
from batchmill.store import QueueRefused
from batchmill.transport import http_session, http_staging
from tests.support.processes import free_port
from tests.support.queue import numbered, row


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_the_url_may_end_in_v1_and_wins_over_that_of_redis(base_url, ending, monkeypatch):
    monkeypatch.setenv("BATCHMILL_REDIS_URL", "unix:///none")
    monkeypatch.setenv("BATCHMILL_URL", base_url.removesuffix("/v1") + ending)
    monkeypatch.setenv("BATCHMILL_API_KEY", "secret\n")
    with batchmill.Client() as client:
        assert client.usage() == []


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("localhost:8000", "k"),
        ("http://ada:hush@localhost", "k"),
        ("http://localhost?key=hush", "k"),
        ("http://", "k"),
        ("http://localhost:port", "k"),
        ("http://localhost", "hush\r\nx: y"),
        ("http://localhost", "“hush”"),
    ],
)
def test_a_malformed_url_or_key_is_refused_without_being_shown(url, key):
    with pytest.raises(batchmill.InvalidInput) as caught:
        batchmill.Client(url, api_key=key)
    assert "hush" not in str(caught.value)


def test_a_wrong_key_path_or_port_fails_at_once_with_the_cause(base_url):
    for url, key, cause in [
        (base_url, None, "set BATCHMILL_API_KEY"),
        (base_url, "wrong", "refused the key"),
        (f"{base_url}/batches", "secret", "check the URL"),
        (f"http://127.0.0.1:{free_port()}", "secret", "cannot reach"),
    ]:
        with (
            batchmill.Client(url, api_key=key) as client,
            pytest.raises(batchmill.QueueUnavailable, match=cause),
        ):
            client.usage()


@pytest.mark.parametrize(("status", "cause"), [(200, "as Batchmill does"), (302, "points to")])
def test_another_kind_of_server_is_told_from_a_service(status, cause):
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("location", "/login")
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.handle_request).start()
        with (
            batchmill.Client(f"http://127.0.0.1:{server.server_port}") as client,
            pytest.raises(QueueRefused, match=cause),
        ):
            client.usage()


def test_with_every_other_reply_lost_nothing_is_lost_or_doubled(
    rig, base_url, operator, raw, monkeypatch
):
    send, calls = httpx.AsyncHTTPTransport.handle_async_request, {}

    async def lossy(transport, request):
        reply = await send(transport, request)
        if next(calls.setdefault((request.url, request.content), itertools.count())) % 2 == 0:
            await reply.aread()
            raise httpx.ReadError("the connection was reset")
        return reply

    monkeypatch.setattr(http_staging, "PART_BYTES", 3000)
    rig.add_replica()
    with batchmill.Client(base_url, api_key="secret") as client:
        client.usage()
        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", lossy)
        batch = client.submit([*numbered(199), row("one two three", max_tokens=1)])
        assert [r.line for r in batch.results()] == list(range(1, 201))
        batch.retry(flags="truncated")
        assert [r.attempts for r in batch.results()] == [1] * 199 + [2]
        assert [status.total for status in client.batches()] == [200]
        batch.delete()
    (unused,) = raw.keys("batchmill:batch:*")  # the staged whose id was lost; it expires
    assert raw.hget(unused, "total") is None
    operator._thread.run(operator._transport.delete(unused.rpartition(":")[2]))


def test_an_outage_that_lasts_ends_in_an_error(base_url, monkeypatch):
    async def down(transport, request):
        return httpx.Response(502, text="Bad Gateway")

    monkeypatch.setattr(http_session, "RECONNECT_SECONDS", 0.2)
    with batchmill.Client(base_url, api_key="secret") as client:
        client.usage()
        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", down)
        with pytest.raises(batchmill.QueueUnavailable, match="502"):
            client.usage()


def test_doctor_checks_the_url_and_the_key(base_url, monkeypatch):
    assert [f.status for f in asyncio.run(check_queue(base_url, None))] == ["failed"]
    monkeypatch.setenv("BATCHMILL_API_KEY", "secret")
    assert str(*asyncio.run(check_queue(base_url, None))).endswith("has alias, m")
