import pytest

from batchmill import BatchNotFound
from batchmill.protocol.errors import Refusal
from batchmill.protocol.stored import Row, record_for
from batchmill.store import batches, delete_due, fleet, leases
from batchmill.store.queue.leases import PendingResult
from batchmill.store.queue.staging import KEEP_SECONDS
from tests.support.queue import Rig, numbered, row, until
from tests.support.store import answer, claim, fresh, queued, status, stream_of


def test_batches_are_listed_newest_first_and_by_owner(client):
    ids = [client.submit(numbered(1), model="m", owner="ab"[n % 2]).id for n in range(210)]
    assert [status.id for status in client.batches()] == ids[::-1]
    assert [status.id for status in client.batches(owner="a")] == ids[::2][::-1]


def test_a_deadline_keeps_finished_rows_and_a_retry_runs_the_rest(served, raw, tmp_path):
    batch = served.submit([row("quick"), row(f"hold {tmp_path}/go")], deadline=3600)
    until(lambda: batch.status().succeeded)
    raw.zadd("batchmill:deadlines", {batch.id: 0}, xx=True)
    assert [r.content or r.error.code for r in batch.results()] == ["quick", "batch_expired"]
    assert batch.status().state == "expired"
    (tmp_path / "go").touch()
    batch.retry()
    assert batch.wait().succeeded == 2


def test_retention_deletes_only_batches_that_have_ended(client, url):
    waiting, ended = (client.submit(numbered(1), model="m") for _ in range(2))
    ended.cancel()
    rig = Rig(url, retention=0.001)
    until(lambda: [status.id for status in client.batches()] == [waiting.id])
    rig.close()


ROW = Row(1, 2, "r1", b"{}")


async def test_cancelling_freezes_the_results_and_ends_the_leases(store):
    batch = await queued(store, [2, 2])
    (parcel,) = await claim(store, capacity=2)
    await answer(store, parcel, [1])
    await batches.cancel(store, batch)
    await answer(store, parcel, [0])
    assert await leases.renew(store, [parcel.lease]) == [parcel.lease]
    assert (await claim(store), (await fleet.read(store)).backlog) == ([], {})
    now = await status(store, batch)
    assert (now.state, now.succeeded, now.cancelled, now.pending) == ("cancelled", 1, 3, 0)
    records = await fresh(stream_of(store, batch))
    assert [r.index for r in records if r.completion] == [1]
    assert [r.index for r in records if r.error] == [0, 2, 3]


async def test_deleting_a_batch_with_work_in_flight_leaves_nothing(store, tmp_path):
    batch = await queued(store, [1] * 600)
    parcels = [p for n in range(9) for p in await claim(store, replica=str(n))]
    await answer(store, parcels[0])
    await batches.delete(store, batch)
    await leases.commit(
        store, "m", [PendingResult(parcels[1].lease, 0, record_for(ROW, Refusal("late"), 1))]
    )
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(BatchNotFound):
        await fresh(stream_of(store, batch))


async def test_a_single_job_is_unlisted_and_swept_only_after_it_ends(store, monkeypatch):
    monkeypatch.setitem(KEEP_SECONDS, "single", 0)
    batch = await queued(store, [1], kind="single")
    await delete_due(store)
    assert [b async for b in batches.listed(store)] == []
    await answer(store, (await claim(store))[0])
    await delete_due(store)
    assert await batches.describe(store, [batch]) == []
