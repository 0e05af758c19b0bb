import asyncio
from collections import Counter

import pytest

from batchmill import QuotaExceeded
from batchmill.store import batches, fleet, leases, owners
from tests.support.queue import until
from tests.support.store import answer, claim, queued, retry, status


async def limit(store, **limits):
    await owners.adopt_limits(store, limits, alone=True)


async def direct(store, owner, count):
    return [await queued(store, [1], owner=owner, kind="direct") for _ in range(count)]


async def test_owners_get_work_by_their_weights(store):
    await limit(store, ann={"weight": 3}, default={"weight": 1})
    owner = {await queued(store, [1] * 60, owner=name): name for name in ("ann", "bob")}
    served = Counter()
    for _ in range(40):
        (parcel,) = await claim(store, capacity=1)
        await answer(store, parcel)
        await leases.seal(store, parcel)
        served[owner[parcel.lease.batch]] += 1
    assert served == {"ann": 30, "bob": 10}


async def test_direct_answers_pass_a_full_replica_up_to_their_owners_share(store):
    await limit(store, ann={"weight": 3})
    await queued(store, [8] * 3, owner="bob", priority=99)
    await claim(store, capacity=8)
    asked = await direct(store, "ann", 10)
    found = await leases.claim(store, ["m"], "a", 8, concurrency=8)
    assert ([p.direct for p in found.parcels], found.more_direct) == ([True] * 6, True)
    assert (await leases.claim(store, ["m"], "a", 8, concurrency=8)).parcels == []
    await answer(store, found.parcels[0])
    assert len((await leases.claim(store, ["m"], "a", 8, concurrency=8)).parcels) == 1
    # Those beyond the share hold up no batch.
    assert [
        p.direct for p in (await leases.claim(store, ["m"], "a", 30, concurrency=8)).parcels
    ] == [False] * 2
    for batch in asked:
        await batches.delete(store, batch)


async def test_rows_stop_counting_as_they_finish_and_count_again_in_a_retry(store):
    await limit(store, ann={"max_pending_rows": 4})
    batch = await queued(store, [4])
    (parcel,) = await claim(store)
    await answer(store, parcel, [0, 1])
    other = await queued(store, [2])
    await batches.cancel(store, batch)
    await queued(store, [2])
    with pytest.raises(QuotaExceeded, match="at least 5 pending rows"):
        await retry(store, batch, ["failed"])
    await batches.cancel(store, other)
    await retry(store, batch, ["failed"])
    assert (await status(store, batch)).pending == 2


async def test_batches_out_of_tokens_leave_the_backlog_and_come_back_the_next_day(store, raw):
    await limit(store, ann={"tokens_per_day": 15})
    first, second, others = [await queued(store, [1, 1], owner=o) for o in ("ann", "ann", "bob")]
    await batches.prioritize(store, others, -1, limited=False)
    await answer(store, (await claim(store, capacity=1))[0])
    assert {p.lease.batch for p in await claim(store)} == {others}
    assert (await fleet.read(store)).backlog == {"m": 2}
    await batches.pause(store, second, True)
    await leases.sweep(store)
    assert "tokens_per_day" in (await status(store, first)).waiting

    raw.delete(*raw.keys("batchmill:ledger:spent:*"))
    raw.zadd("batchmill:out-of-tokens", {first: 0, second: 0})
    await leases.sweep(store)
    assert [p.lease.batch for p in await claim(store)] == [first]
    assert (await status(store, second)).state == "paused"


async def test_a_paused_batch_gets_back_the_parcels_that_have_not_begun(store):
    batch = await queued(store, [1, 1])
    begun, spare = (parcel.lease for parcel in await claim(store))
    await batches.pause(store, batch, True)
    assert await leases.renew(store, [begun, spare], {spare: 1}) == [spare]
    assert await claim(store) == []


async def test_a_service_with_no_owners_leaves_those_of_one_that_runs(store):
    await limit(store, ann={"max_priority": 0})
    await owners.adopt_limits(store, {}, alone=False)
    with pytest.raises(QuotaExceeded):
        await store.run("admission", owner="ann", priority=1)
    await limit(store)
    await store.run("admission", owner="ann", priority=1)


async def test_a_router_puts_back_limits_that_redis_has_lost(store, raw, monkeypatch):
    monkeypatch.setattr(owners, "KEEP_SECONDS", 0.01)
    keeping = asyncio.create_task(owners.keep_limits(store, {"ann": {"max_priority": 0}}))
    await asyncio.to_thread(until, lambda: raw.exists("batchmill:limits"))
    keeping.cancel()
    with pytest.raises(QuotaExceeded):
        await store.run("admission", owner="ann", priority=1)
