import asyncio
import shutil
from collections import Counter

import pytest

from batchmill import QuotaExceeded
from batchmill.config import OwnerConfig
from batchmill.store import batches, fleet, leases, owners, storage_in_use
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
    await batches.prioritize(store, others, -1, as_admin=False)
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
    await limit(store, ann={"max_pending_rows": 0})
    await owners.adopt_limits(store, {}, alone=False)
    with pytest.raises(QuotaExceeded):
        await store.run("admission", owner="ann", rows=1, bytes=0)
    await limit(store)
    await store.run("admission", owner="ann", rows=1, bytes=0)


async def test_a_router_stores_limits_that_change_or_that_redis_has_lost(store, raw, monkeypatch):
    monkeypatch.setattr(owners, "KEEP_SECONDS", 0.01)
    configs = [{"ann": {"weight": 2}}]
    keeping = asyncio.create_task(owners.keep_limits(store, lambda: configs[-1]))

    async def become(limits):
        await asyncio.to_thread(until, lambda: raw.hgetall("batchmill:limits") == limits)

    await become({"ann": '{"weight":2}'})
    raw.delete("batchmill:limits")
    await become({"ann": '{"weight":2}'})
    configs.append({"bob": {"weight": 3}})
    await become({"bob": '{"weight":3}'})
    configs.append({})
    await become({})
    keeping.cancel()


async def owners_of(store, owned, count, names=("m",)):
    return [owned[parcel.lease.batch] for parcel in await claim(store, count, names=names)]


async def test_priority_orders_an_owners_own_batches_and_passes_no_other_owner(store):
    owned = {
        await queued(store, [1] * 4, owner="bob"): "bob",
        await queued(store, [1] * 2, priority=1): "later",
        await queued(store, [1] * 2, priority=1_000_000): "sooner",
    }
    served = await owners_of(store, owned, 8)
    assert [served[n : n + 2].count("bob") for n in range(0, 8, 2)] == [1] * 4
    assert [each for each in served if each != "bob"] == ["sooner"] * 2 + ["later"] * 2


async def test_priority_passes_others_as_far_as_is_granted_now(store):
    await limit(store, ann={"max_priority": 2}, bob={"max_priority": 1})
    owned = {await queued(store, [1] * 20, owner=o, priority=9): o for o in ("bob", "ann", "eve")}
    assert await owners_of(store, owned, 3) == ["ann"] * 3
    await limit(store, bob={"max_priority": 1})
    assert await owners_of(store, owned, 6) == ["bob"] * 3
    await limit(store, default={"max_priority": None}, bob={"max_priority": 0})
    await leases.sweep(store)
    assert sorted(await owners_of(store, owned, 10)) == ["ann"] * 2 + ["eve"] * 2


async def test_a_listed_owner_takes_from_default_what_it_does_not_set(store):
    usual = OwnerConfig(admin=True, max_pending_rows=2, max_priority=0)
    listed = {"ann": OwnerConfig(weight=2), "bob": OwnerConfig(max_pending_rows=None)}
    await limit(store, default=usual, **listed)
    with pytest.raises(QuotaExceeded, match="max_pending_rows"):
        await queued(store, [3], owner="ann")
    await queued(store, [3], owner="bob")
    inherited = {"weight": 2, "max_priority": 0, "max_pending_rows": 2}
    assert owners.in_force({"default": usual, **listed})["ann"] == inherited
    for staged in await store._redis.zrange("batchmill:expiry", 0, -1):
        await batches.delete(store, staged.decode())


async def test_an_owner_gains_no_share_by_using_more_of_a_models_names(store):
    names = ("m", "alias", "adapter")
    owned = {await queued(store, [1] * 20, name=name): "ann" for name in names}
    owned[await queued(store, [1] * 20, owner="bob")] = "bob"
    assert Counter(await owners_of(store, owned, 24, names)) == {"ann": 12, "bob": 12}


async def test_a_batch_that_others_pass_says_so_under_any_name(store):
    await fleet.heartbeat(store, fleet.ServiceInfo("s", {"m": "m", "alias": "m"}))
    await fleet.heartbeat(store, fleet.ReplicaInfo("a", "s", "m", "ready"))
    await limit(store, bob={"max_priority": 1})
    hers = await queued(store, [1, 1])
    await claim(store, capacity=1)
    assert (await status(store, hers)).waiting is None
    for first in ({"owner": "bob", "name": "alias"}, {"owner": "ann"}):
        passing = await queued(store, [1], priority=1, **first)
        assert (await status(store, hers)).waiting == "batches of a higher priority go first"
        await batches.delete(store, passing)
        assert (await status(store, hers)).waiting is None


async def test_one_owners_direct_answers_leave_seats_for_anothers(store):
    async def claimed():
        found = await leases.claim(store, ["m"], "a", 100, concurrency=32)
        return Counter((parcel.owner, parcel.direct) for parcel in found.parcels)

    asked = await direct(store, "ann", 40)
    assert await claimed() == {("ann", True): 30}
    asked += await direct(store, "bob", 1)
    assert await claimed() == {("bob", True): 1}
    # While they have more than her share, her batch waits for his.
    for owner in ("ann", "bob"):
        await queued(store, [23] * 4, owner=owner)
    assert await claimed() == {("bob", False): 3}
    for batch in asked:
        await batches.delete(store, batch)


async def test_with_no_config_an_owner_has_half_of_redis_and_of_the_disk(store, raw, request):
    raw.config_set("maxmemory", "1gb")
    request.addfinalizer(lambda: raw.config_set("maxmemory", 0))
    room, storage = await owners.room_of(store), await storage_in_use(store)
    assert room.pop("max_redis_bytes") == 1 << 29
    assert room == ({"max_stored_bytes": shutil.disk_usage(storage).total // 2} if storage else {})


async def test_what_an_owner_has_in_redis_is_counted_and_bounded(store, raw):
    def counted():
        return int(raw.hget("batchmill:holdings:memory:ann", "") or 0)

    batch = await queued(store, [20, 20])
    at_first, (sealed, unsealed) = counted(), await claim(store)
    for parcel in (sealed, unsealed):
        await answer(store, parcel, text="x" * 1000)
    assert 40_000 < counted() - at_first < 60_000
    await leases.seal(store, sealed)
    assert 20_000 < counted() - at_first < 30_000

    await store.run("limits", room=f'{{"max_redis_bytes": {counted()}}}', keep_ms=60_000)
    with pytest.raises(QuotaExceeded, match="Redis's memory"):
        await queued(store, [1])
    await queued(store, [1], owner="bob")
    await batches.delete(store, batch)
    assert counted() == 0


async def test_a_models_name_counts_as_often_as_redis_keeps_it(store):
    await limit(store, ann={"max_redis_bytes": 30_000})
    await batches.delete(store, await queued(store, [1]))
    with pytest.raises(QuotaExceeded, match="max_redis_bytes"):
        await queued(store, [1], name="x" * 4000)
    for staged in await store._redis.zrange("batchmill:expiry", 0, -1):
        await batches.delete(store, staged.decode())
