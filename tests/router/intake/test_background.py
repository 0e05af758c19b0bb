"""The API's heavy work stays off its event loop, and owners take turns at it."""

import asyncio
import random
import threading
from functools import partial

import httpx
import openai
import pytest

from batchmill.store import Connection, tickets
from batchmill.submit import packing
from batchmill_router.intake import result_files, validation
from batchmill_router.intake.background import REMEMBERED, Background, Turns
from tests.support.damage import HARMS, Objects
from tests.support.http import create, ended, line, results, sdk, upload
from tests.support.queue import json_lines, until, use_storage


def health(base_url):
    return httpx.get(base_url.removesuffix("v1") + "health", trust_env=False).status_code


async def test_an_owner_with_many_files_open_gets_no_more_turns():
    turns, order = Turns(), []

    async def work(owner):
        for _ in range(3):
            async with turns.of(owner):
                order.append(owner)

    await asyncio.gather(*map(work, ["ada"] * 10 + ["bob"]))
    assert order[:6].count("bob") == 3


def test_requests_are_answered_while_heavy_work_blocks(served, base_url, monkeypatch):
    entered, go_on = threading.Event(), threading.Event()
    owner, name = result_files, "output_line"
    real = getattr(owner, name)

    def blocking(*arguments):
        entered.set()
        go_on.wait(60)
        return real(*arguments)

    monkeypatch.setattr(owner, name, blocking)
    reader = threading.Thread(
        target=lambda: served.files.retrieve(
            ended(served, create(served, [line("a")])).output_file_id
        )
    )
    reader.start()
    try:
        assert entered.wait(60)
        assert health(base_url) == 200
        assert len(served.batches.list().data) == 1
    finally:
        go_on.set()
        reader.join()


def test_one_owners_files_cannot_take_all_of_the_validators(api, base_url, monkeypatch):
    submit, go_on = validation.submit, threading.Event()

    async def slow_for_ada(connection, lease, *rest):
        while lease.owner == "ada" and not go_on.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return await submit(connection, lease, *rest)

    monkeypatch.setattr(validation, "submit", slow_for_ada)
    hers = [create(api, [line("a", model="m")]) for _ in range(validation.FOR_ALL + 1)]
    with sdk(base_url, "bob-secret") as bob:
        his = create(bob, [line("b", model="m")])
        until(lambda: bob.batches.retrieve(his.id).status == "in_progress")
    go_on.set()
    until(lambda: api.batches.retrieve(hers[-1].id).status == "in_progress")


def test_the_api_is_unhealthy_once_validation_has_died(base_url, monkeypatch):
    assert health(base_url) == 200
    monkeypatch.setattr(tickets, "claim", None)
    until(lambda: health(base_url) == 503)


def test_a_damaged_upload_is_named_when_it_is_read_or_run(api, client, tmp_path):
    use_storage(client, str(tmp_path))
    file = upload(api, [line("a", model="m")]).id
    (chunk,) = (tmp_path / file).iterdir()
    chunk.write_bytes(HARMS["flip"](chunk.read_bytes(), random.Random(0)))
    with pytest.raises(openai.InternalServerError, match="upload it again"):
        api.files.content(file)
    request = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
    (error,) = ended(api, api.batches.create(input_file_id=file, **request)).errors.data
    assert error.code == "file_damaged"


def test_damaged_results_leave_the_others_in_the_output_file_and_the_pages(
    served, url, monkeypatch
):
    monkeypatch.setattr(packing, "parcel_rows", lambda left: 5)
    batch = ended(served, create(served, [line(f"r{n}", f"row {n}") for n in range(20)]))
    objects = Objects(url, batch.id, None)
    until(objects.all_sealed)
    assert served.files.retrieve(batch.output_file_id).bytes
    lost = {each.custom_id for each in objects.rows_in(1)}
    objects.harm("results", 1, HARMS["flip"], random.Random(0))
    written = json_lines(served.files.content(batch.output_file_id).text)
    for lines in (written, results(served, batch)["data"]):
        assert sorted(each["custom_id"] for each in lines) == sorted(f"r{n}" for n in range(20))
        assert {
            each["custom_id"] for each in lines if each["response"]["status_code"] == 500
        } == lost


async def test_more_shared_work_than_is_remembered_is_all_done_once(url):
    background, done = Background(Connection(url)), []

    async def work(key):
        await asyncio.sleep(0.001)
        done.append(key)
        return key

    async def ask(key):
        while (found := await background.shared("ada", key, partial(work, key))) is None:
            pass
        return found

    keys = list(range(3 * REMEMBERED))
    try:
        assert await asyncio.gather(*map(ask, keys)) == sorted(done) == keys
    finally:
        await background.close()
