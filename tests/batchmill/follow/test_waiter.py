import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchmill
from batchmill_router.local.private_redis import private_redis
from tests.support.queue import numbered, row, until


def test_a_timeout_says_why_and_leaves_the_batch_queued(client):
    batch = client.submit(numbered(1), model="m")
    with pytest.raises(TimeoutError, match="no service is running"):
        batch.wait(0.01)
    assert batch.status().state == "queued"


def test_a_deleted_batch_is_not_found_even_by_a_waiter(client):
    batch = client.submit(numbered(1), model="m")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(batch.wait)
        batch.delete()
        assert isinstance(waiting.exception(), batchmill.BatchNotFound)
    for use in (batch.status, batch.cancel, batch.delete, lambda: list(batch.results())):
        with pytest.raises(batchmill.BatchNotFound):
            use()


@pytest.mark.slow
async def test_thousands_of_waiters_share_one_listener(rig, url, raw):
    async with batchmill.AsyncClient(url) as client:
        before = len(raw.client_list())
        calls = [asyncio.create_task(client.generate(row(f"job {n}"))) for n in range(2000)]
        await asyncio.to_thread(until, lambda: raw.hget("batchmill:backlog", "m") == "2000")
        assert raw.pubsub_numsub("batchmill:ended") == [("batchmill:ended", 1)]
        assert len(raw.client_list()) - before <= 16
        await asyncio.to_thread(rig.add_replica, max_num_seqs=256)
        results = await asyncio.gather(*calls)
        assert [result.content for result in results] == [f"job {n}" for n in range(2000)]
        assert raw.keys("batchmill:batch:*") == []


def test_a_batch_and_its_waiter_outlive_a_restart_of_redis(tmp_path):
    with ThreadPoolExecutor() as pool:
        with private_redis(tmp_path) as url:
            client = batchmill.Client(url)
            batch = client.submit(numbered(3), model="m")
            waiting = pool.submit(batch.wait)
        with private_redis(tmp_path), client:
            batch.cancel()
            assert waiting.result().cancelled == 3


def test_a_waiter_sees_a_deadline_pass_while_no_service_runs(client):
    assert client.submit(numbered(1), model="m", deadline=0.05).wait().state == "expired"


def test_a_wait_with_no_timeout_outlasts_an_end_that_a_retry_undid(rig, client, raw):
    batch = client.submit(numbered(1))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(batch.wait)
        until(lambda: client._inner._waiter._waiters)
        until(lambda: raw.publish("batchmill:ended", batch.id))
        rig.add_replica()
        assert waiting.result().succeeded == 1
