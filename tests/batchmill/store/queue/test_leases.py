"""Claiming, committing and sealing, on a real Redis."""

from collections import Counter

import pytest

from batchmill.store import FORMAT, fleet, leases
from batchmill.store.queue.leases import Suspicion
from tests.support.store import USAGE, answer, claim, fresh, queued, status, stream_of


async def test_the_first_result_for_a_row_wins(store):
    batch = await queued(store, [2])
    (parcel,) = await claim(store)
    await answer(store, parcel, [0], "first")
    await answer(store, parcel, [0, 1], "second")
    records = await fresh(stream_of(store, batch))
    assert [r.completion.body for r in records] == [b'{"id":"first"}', b'{"id":"second"}']
    assert (await status(store, batch)).usage == USAGE + USAGE


async def test_an_expired_lease_requeues_only_unfinished_rows_and_fences_its_holder(store):
    batch = await queued(store, [3])
    (stale,) = await claim(store)
    await answer(store, stale, [1], "kept")
    await store._redis.zadd("batchmill:leases", {f"{batch}:0": 0})
    await leases.sweep(store)
    (current,) = await claim(store, replica="b")
    assert (list(await current.undone()), current.attempts) == ([0, 2], 2)

    await answer(store, stale, [0, 2], "stale")
    await leases.release(store, [stale.lease])
    assert await leases.renew(store, [stale.lease, current.lease]) == [stale.lease]
    await answer(store, current, text="current")
    assert not await leases.seal(store, stale)
    bodies = {r.index: r.completion.body for r in await fresh(stream_of(store, batch))}
    assert bodies == {0: b'{"id":"current"}', 1: b'{"id":"kept"}', 2: b'{"id":"current"}'}


async def test_handing_back_costs_no_attempt_but_a_crash_does(store):
    await queued(store, [1, 1])
    await leases.release(store, [p.lease for p in await claim(store)])
    parcels = await claim(store)
    assert [(p.lease.parcel, p.attempts) for p in parcels] == [(0, 1), (1, 1)]
    await leases.release(store, [parcels[0].lease], {parcels[0].lease: {0: Suspicion(3, 1)}})
    assert [(p.attempts, p.suspects) for p in await claim(store)] == [(2, {0: Suspicion(3, 1)})]


async def test_a_replica_is_leased_only_what_it_has_room_for(store):
    await queued(store, [4, 4, 4])
    first, _ = await claim(store, capacity=10)
    assert await claim(store, capacity=10) == []
    await answer(store, first, [0, 1])
    assert len(await claim(store, capacity=10)) == 1


async def test_a_parcel_with_a_missing_result_is_not_sealed(store):
    await queued(store, [2])
    (parcel,) = await claim(store)
    await answer(store, parcel, [0])
    assert not await leases.seal(store, parcel)


async def test_a_full_parcel_whose_holder_died_is_sealed_by_the_next(store, raw):
    batch = await queued(store, [2])
    (parcel,) = await claim(store)
    await answer(store, parcel)
    await leases.release(store, [parcel.lease])
    (again,) = await claim(store)
    assert await again.undone() == {}
    await leases.seal(store, again)
    assert raw.keys("batchmill:staged:*") == []
    assert len(await fresh(stream_of(store, batch))) == 2


async def test_priority_goes_first_whichever_name_it_was_queued_under(store):
    low = await queued(store, [1, 1], priority=-1)
    middle = await queued(store, [1])
    high = await queued(store, [1], name="alias", priority=10)
    order = [p.lease.batch for p in await claim(store, names=["m", "alias"])]
    assert order == [high, middle, low, low]


async def test_owners_share_by_rows_and_their_batches_take_turns(store):
    bulk = await queued(store, [64] * 20)
    await claim(store, capacity=320, replica="earlier")
    small = await queued(store, [4] * 20)
    others = {await queued(store, [8], owner="bob") for _ in range(30)}
    rows = Counter()
    for parcel in await claim(store, capacity=256):
        rows["bob" if parcel.lease.batch in others else parcel.lease.batch] += len(parcel.done)
    assert rows == {"bob": 128, bulk: 64, small: 64}


@pytest.mark.parametrize(("backlog", "held"), [(8, 2), (100, 10), (400, 25), (2000, 60)])
async def test_one_of_four_replicas_gets_less_as_the_backlog_runs_out(store, backlog, held):
    await queued(store, [1] * min(backlog, 100) + [50] * (backlog // 50 - 2))
    assert len((await leases.claim(store, ["m"], "a", 60, 0.25, 10)).parcels) == held


async def test_names_with_separators_do_not_mix(store):
    first = await queued(store, [1], name="a:b", owner="c", key="d:e")
    second = await queued(store, [1], name="a", owner="c:d", key="e")
    assert first != second
    assert [p.lease.batch for p in await claim(store, names=["a"])] == [second]


async def test_of_two_results_for_a_row_in_one_commit_the_first_wins(store):
    batch = await queued(store, [3])
    (parcel,) = await claim(store)
    await answer(store, parcel, [2, 0, 2, 1])
    assert sorted(record.index for record in await fresh(stream_of(store, batch))) == [0, 1, 2]
    assert (await status(store, batch)).succeeded == 3


async def test_a_renewal_of_thousands_of_leases_extends_them_all(store, raw):
    await queued(store, [1] * 600)
    held = []
    while parcels := await claim(store):
        held += [parcel.lease for parcel in parcels]
    raw.zadd("batchmill:leases", dict.fromkeys(raw.zrange("batchmill:leases", 0, -1), 0))
    assert await leases.renew(store, held * 8) == []
    assert await leases.sweep(store) == 0


async def test_a_renewal_is_its_holders_heartbeat_even_with_no_leases(store, raw):
    holder = fleet.ReplicaInfo("a", "service", "m", "ready", 7)
    assert await leases.renew(store, [], holder=holder) == []
    assert (await fleet.read(store)).replicas == [holder]
    assert raw.get("batchmill:format") == str(FORMAT)
