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
from batchmill.store import files, owners
from batchmill.transport.wire import QUEUE
from batchmill_router.api import pacing
from batchmill_router.api.http import slots
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.routes import batches as batch_routes
from tests.support.http import (
    ADA,
    create,
    ended,
    line,
    running_api,
    sdk,
    status_from,
    unread,
    upload,
)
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
    reads = slots.AllSlots(None)

    async def read():
        async with reads.one("ada", "reads"):
            await asyncio.sleep(0.05)

    outcomes = await asyncio.gather(*(read() for _ in range(50)), return_exceptions=True)
    assert [each and each.status for each in outcomes] == [None] * 44 + [429] * 6
    async with AsyncExitStack() as stack:
        for _ in range(4):
            await stack.enter_async_context(reads.one("ada", "reads"))
        with pytest.raises(ApiError, match="4 requests that read rows"):
            await read()
    await asyncio.gather(*(read() for _ in range(4)))


def test_an_owners_limit_holds_over_all_api_replicas(url, large):
    with ExitStack() as stack:
        urls = [stack.enter_context(running_api(url, is_alone=False)) for _ in range(2)]
        with ExitStack() as downloads:
            opened = [downloads.enter_context(unread(each, large)) for each in urls * 20]
            assert sorted(map(status_from, opened)) == [200] * 16 + [429] * 24
        for each in urls:  # and either can have them all
            until(lambda: httpx.get(f"{each}/{large}", headers=ADA).is_success)  # noqa: B023
            with ExitStack() as downloads:
                for _ in range(16):
                    until(lambda: status_from(downloads.enter_context(unread(each, large))) == 200)  # noqa: B023


async def test_replicas_never_pass_a_limit_together_and_neither_starves(connection, monkeypatch):
    monkeypatch.setattr(slots, "PATIENCE_SECONDS", 30)
    busy, quiet = slots.AllSlots(connection), slots.AllSlots(connection)
    keeping = asyncio.gather(busy.keep(), quiet.keep())
    open_now, most, stop = 0, 0, False

    async def read(replica):
        nonlocal open_now, most
        async with replica.one("ada", "reads"):
            most = max(most, open_now := open_now + 1)
            await asyncio.sleep(0.01)
            open_now -= 1

    async def crowd():
        while not stop:
            await read(busy)

    crowding = asyncio.gather(*(crowd() for _ in range(20)))
    await asyncio.sleep(0.1)
    await asyncio.gather(*(read(quiet) for _ in range(100)))
    stop = True
    await crowding
    keeping.cancel()
    await asyncio.wait([keeping])
    assert most == 4


async def test_what_one_replica_has_just_released_is_not_refused_on_another(connection):
    replicas = [slots.AllSlots(connection) for _ in range(2)]
    keeping = asyncio.gather(*(replica.keep() for replica in replicas))
    for replica in replicas * 2:
        answers = replica.of("ada", "answers", 1024)
        assert await answers.take(600)
        answers.release(600)
    keeping.cancel()
    await asyncio.wait([keeping])


async def test_while_redis_is_away_a_replica_keeps_the_limit_by_itself_and_asks_once():
    asked = []

    async def ask(held, wanted):
        asked.append(wanted)
        raise batchmill.QueueUnavailable("away")

    reads = slots.Slots(4, ask)
    assert [await reads.take() for _ in range(6)] == [True] * 4 + [False] * 2
    assert asked == [1]


async def test_a_dead_replicas_requests_stop_counting(connection, monkeypatch):
    monkeypatch.setattr(owners, "SHARE_KEPT_SECONDS", 2)
    monkeypatch.setattr(slots, "SETTLE_SECONDS", 0)
    dead, alive = (slots.AllSlots(connection).of("ada", "reads", 4) for _ in range(2))
    assert await dead.take(4)
    assert not await alive.take()
    assert await alive.take(4, patience=30)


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
