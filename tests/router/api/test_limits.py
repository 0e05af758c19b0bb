"""What one owner can make the API hold, and how it is told of a limit."""

import asyncio
import hashlib
import os
from contextlib import AsyncExitStack, ExitStack

import httpx
import openai
import pytest

import batchmill
from batchmill.protocol import CHAT_URL
from batchmill.store import files
from batchmill.transport.wire import QUEUE
from batchmill_router.api import pacing
from batchmill_router.api.http import slots
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.routes import batches as batch_routes
from tests.support.http import ADA, create, ended, line, sdk, status_from, unread, upload
from tests.support.queue import limit, numbered, until


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(slots, "PATIENCE_SECONDS", 0.2)


@pytest.fixture
def large(api):
    """The path of a file that is larger than what sockets hold."""
    return f"files/{upload(api, bytes(30 << 20)).id}/content"


def test_an_owner_has_so_many_downloads_open_and_others_have_theirs(base_url, large):
    with ExitStack() as stack, sdk(base_url, "bob-secret") as bob:
        opened = [stack.enter_context(unread(base_url, large)) for _ in range(40)]
        assert sorted(map(status_from, opened)) == [200] * 16 + [429] * 24
        refused = httpx.get(f"{base_url}/{large}", headers=ADA)
        assert "16 downloads" in refused.json()["error"]["message"]
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "2")
        assert bob.files.content(upload(bob, b"his").id).content == b"his"
    until(lambda: httpx.get(f"{base_url}/{large}", headers=ADA).is_success)


def test_a_download_that_is_not_read_is_cut_short_and_gives_its_place_up(
    base_url, large, monkeypatch
):
    monkeypatch.setitem(slots.AT_ONCE, "downloads", (1, "downloads"))
    monkeypatch.setattr(pacing, "UNREAD_SECONDS", 1)
    with unread(base_url, large) as stalled:
        assert status_from(stalled) == 200
        until(lambda: httpx.get(f"{base_url}/{large}", headers=ADA).is_success)
        assert sum(map(len, iter(lambda: stalled.recv(1 << 20), b""))) < 30 << 20


def test_the_client_waits_for_a_slot(served, base_url, large, monkeypatch):
    monkeypatch.setitem(slots.AT_ONCE, "downloads", (1, "downloads"))
    monkeypatch.setattr(pacing, "UNREAD_SECONDS", 2)
    with batchmill.Client(base_url, api_key="ada-secret") as client:
        (batch := client.submit(numbered(1))).wait()
        with unread(base_url, large) as stalled:
            assert status_from(stalled) == 200
            assert [result.content for result in batch.results()] == ["row 0"]


async def test_a_request_waits_for_as_long_as_others_keep_ending(monkeypatch):
    monkeypatch.setattr(slots, "MAX_WAITING", 40)
    reads = slots.Slots("reads")

    async def read():
        async with reads.one():
            await asyncio.sleep(0.05)

    outcomes = await asyncio.gather(*(read() for _ in range(50)), return_exceptions=True)
    assert [each and each.status for each in outcomes] == [None] * 44 + [429] * 6
    async with AsyncExitStack() as stack:
        for _ in range(4):
            await stack.enter_async_context(reads.one())
        with pytest.raises(ApiError, match="4 requests that read rows"):
            await read()
    await asyncio.gather(*(read() for _ in range(4)))


def test_a_batchs_metadata_counts_as_stored_and_a_quota_is_not_tried_again(api, url, base_url):
    limit(url, ada={"max_stored_bytes": 100_000})
    file = upload(api, [line("a", model="m")]).id
    asked = {"input_file_id": file, "endpoint": CHAT_URL, "completion_window": "1h"}
    with pytest.raises(openai.RateLimitError, match="max_stored_bytes") as refusal:
        api.batches.create(**asked, metadata={"a": "x" * 1_000_000})
    assert refusal.value.response.headers["x-should-retry"] == "false"
    first = api.batches.create(**asked, metadata={"a": "x" * 60_000})
    with pytest.raises(openai.RateLimitError, match="max_stored_bytes"):
        api.batches.create(**asked, metadata={"a": "x" * 60_000})
    httpx.delete(f"{base_url}/batches/{first.id}", headers=ADA).raise_for_status()
    api.batches.create(**asked, metadata={"a": "x" * 60_000})


def test_a_list_of_large_batches_comes_in_smaller_pages(api, monkeypatch):
    monkeypatch.setattr(batch_routes, "LIST_BYTES", 1_500_000)
    ids = [create(api, [line("a", model="m")], metadata={"a": "x" * 10**6}).id for _ in range(6)]
    assert len(api.batches.list().data) == 2
    assert [batch.id for batch in api.batches.list()] == ids[::-1]


def test_with_keys_and_no_config_one_owner_cannot_fill_redis(url, raw, request):
    raw.config_set("maxmemory", "100mb")  # its buffers for a file on the way take some 20 MB
    request.addfinalizer(lambda: raw.config_set("maxmemory", 0))
    base_url = request.getfixturevalue("base_url")
    until(lambda: raw.exists("batchmill:served:room"))
    with sdk(base_url) as ada, sdk(base_url, "bob-secret") as bob:
        upload(ada, bytes(110 << 20))  # which takes little room
        with pytest.raises(openai.RateLimitError, match="max_redis_bytes"):
            upload(ada, os.urandom(55 << 20))
        assert ended(bob, create(bob, ["not JSON"])).errors.data[0].code == "invalid_json_line"


def test_completing_an_upload_again_is_checked_as_the_first_time_was(api):
    started = api.uploads.create(bytes=2, filename="a", mime_type="", purpose="batch").id
    parts = [api.uploads.parts.create(started, data=data).id for data in (b"a", b"b")]
    md5 = hashlib.md5(b"ab").hexdigest()
    first = api.uploads.complete(started, part_ids=parts, md5=md5)
    assert api.uploads.complete(started, part_ids=parts, md5=md5).file == first.file
    for wrong, cause in [
        ({"part_ids": ["part_unknown"], "md5": "0" * 32}, "no part"),
        ({"part_ids": parts, "md5": "0" * 32}, "MD5"),
        ({"part_ids": parts[::-1]}, "another order"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            api.uploads.complete(started, **wrong)
    assert api.files.content(first.file.id).content == b"ab"


def test_a_retry_whose_overrides_would_fill_redis_is_refused_whole(url, base_url):
    limit(url, ada={"max_redis_bytes": 3_000_000})
    with batchmill.Client(base_url, api_key="ada-secret") as client:
        (batch := client.submit(numbered(400), model="m")).cancel()
        with pytest.raises(batchmill.QuotaExceeded, match="max_redis_bytes"):
            batch.retry(overrides={"user": os.urandom(400_000).hex()})
        assert batch.status().state == "cancelled"
        assert batch.retry(overrides={"user": "x" * 10_000}).state == "queued"


def test_a_deleted_file_counts_for_as_long_as_a_batch_reads_it(api, url, client):
    limit(url, ada={"max_stored_bytes": 1_500_000})
    loops = "{% for a in n %}{% for b in n %}{% for c in n %}{% endfor %}{% endfor %}{% endfor %}x"
    file = upload(api, b"n\n" + b"1" * 1_000_000 + b"\n", "in.csv").id
    usual = {"endpoint": CHAT_URL, "completion_window": "1h"}
    batch = api.batches.create(input_file_id=file, extra_body={"prompt": loops}, **usual)
    api.files.delete(file)
    with pytest.raises(openai.RateLimitError, match="max_stored_bytes"):
        upload(api, bytes(1_000_000))
    api.batches.cancel(batch.id)
    client._thread.run(files.delete(client._transport.connection, file))  # as a router does
    assert upload(api, bytes(1_000_000)).bytes == 1_000_000


def test_the_clients_list_of_batches_waits_for_a_slot(base_url, large, monkeypatch):
    monkeypatch.setitem(slots.AT_ONCE, "downloads", (1, "downloads"))
    monkeypatch.setattr(pacing, "UNREAD_SECONDS", 2)
    with batchmill.Client(base_url, api_key="ada-secret") as client:
        batch = client.submit(numbered(1), model="m")
        with unread(base_url, large) as stalled:
            assert status_from(stalled) == 200
            assert httpx.get(f"{base_url}/{QUEUE}/batches", headers=ADA).status_code == 429
            assert [each.id for each in client.batches()] == [batch.id]
