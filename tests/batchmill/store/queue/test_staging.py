import pytest

from batchmill import QueueUnavailable
from batchmill.store import batches, delete_due, fleet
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
