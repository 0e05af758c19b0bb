import asyncio
import threading

import pytest

from batchmill import QueueUnavailable
from batchmill.protocol import QueueOptions, Refusal, Row, record_for
from batchmill.store import StagedBatch, all_parcels, batches, delete_due, fleet, storage
from batchmill.store.queue import staging
from tests.support.store import claim, staged_batch


async def test_a_draft_is_invisible_until_it_is_published(store):
    staged = await staged_batch(store, [2, 3])
    assert await claim(store) == []
    assert await batches.describe(store, [staged.id]) == []
    assert (await fleet.read(store)).backlog == {}
    await staged.publish("digest")
    assert (await fleet.read(store)).backlog == {"m": 5}
    assert [len(p.done) for p in await claim(store)] == [2, 3]


async def test_an_abandoned_draft_is_swept_and_cannot_be_published(store, monkeypatch):
    monkeypatch.setattr(staging, "STAGED_SECONDS", 0)
    staged = await staged_batch(store, [2])
    await delete_due(store)
    with pytest.raises(QueueUnavailable, match="nothing was queued"):
        await staged.publish("digest")


@pytest.mark.parametrize("upload_bytes", [1, 300, staging.UPLOAD_BYTES])
async def test_parcels_that_go_up_together_each_keep_their_own_rows_and_results(
    store, monkeypatch, upload_bytes
):
    monkeypatch.setattr(staging, "UPLOAD_BYTES", upload_bytes)
    staged, added = StagedBatch(store, QueueOptions()), []
    for n in range(150):
        each = Row(n, n + 1, f"r{n}", b"{}")
        record = None if n % 3 else record_for(each, Refusal("no"), 0)
        await staged.add(name := None if n % 6 == 0 else "m", [each], [record] if record else [])
        added.append((name, [(each, record)]))
    batch, _ = await staged.publish("digest")
    assert [(p.name, p.rows) async for p in all_parcels(store, batch)] == added
    assert (await fleet.read(store)).backlog == {"m": 100}


async def test_a_discarded_batch_waits_only_for_the_writes_that_have_begun(
    store, monkeypatch, tmp_path
):
    begun, go = [], threading.Event()
    monkeypatch.setattr(storage, "_write", lambda *given: begun.append(given) or go.wait(60))
    staged = StagedBatch(store, QueueOptions(), storage=str(tmp_path))
    for n in range(4 * staging.PARCELS_PER_UPLOAD):
        await staged.add("m", [Row(n, n + 1, f"r{n}", b"{}")], [])
    discarding = asyncio.create_task(staged.discard())
    await asyncio.sleep(0)
    go.set()
    await discarding
    assert len(begun) <= 4  # one for each upload
