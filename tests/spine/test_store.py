"""The store's promises, on a real Redis. Each test also runs with every script sent twice."""

from collections import Counter

import msgspec
import pytest

from batchmill import BatchNotFound, QueueUnavailable, Usage
from batchmill.records import FORMAT, Completion, Row, record_for
from batchmill.status import status_of
from batchmill.store import batches, fleet, leases, ledger, reading
from batchmill.store.batches import Draft, Terms
from batchmill.store.connection import Connection

USAGE = Usage(10, 4, 5, 2)


class Repeating(Connection):
    """Behaves as if each script's first reply were lost after its write took effect."""

    async def run(self, script, /, *payloads, **named):
        await super().run(script, *payloads, **named)
        return await super().run(script, *payloads, **named)


@pytest.fixture(params=[Connection, Repeating])
async def store(request, url):
    opened = request.param(url)
    yield opened
    await opened.close()


async def drafted(store, sizes, name="m"):
    draft, index = Draft(store), 0
    for size in sizes:
        rows = [Row(i, i + 1, f"r{i}", b"{}") for i in range(index, index + size)]
        await draft.add_waiting(name, rows)
        index += size
    return draft


async def queued(store, sizes, name="m", owner="ann", **terms):
    draft = await drafted(store, sizes, name)
    return (await draft.publish(Terms(owner, **terms), "digest"))[0]


async def claim(store, capacity=1000, replica="a", names=("m",), **options):
    return await leases.claim(store, names, replica, capacity, **options)


async def answer(store, parcel, slots=None, text="x"):
    completion = Completion(msgspec.json.encode(text), USAGE, ("truncated",), fingerprint="fp")
    rows = parcel.undone()
    records = {s: record_for(rows[s], completion, parcel.attempts) for s in slots or rows}
    await leases.commit(store, "m", {parcel.lease: records})


async def status(store, batch):
    return status_of((await batches.describe(store, [batch]))[0], await fleet.look(store))


async def fresh(cursor):
    return [record async for page in cursor.catch_up() for record in page]


async def test_a_draft_is_invisible_until_it_is_published(store):
    draft = await drafted(store, [2, 3])
    assert await claim(store) == []
    assert await batches.describe(store, [draft.id]) == []
    assert (await fleet.look(store)).backlog == {}
    await draft.publish(Terms("ann"), "digest")
    assert (await fleet.look(store)).backlog == {"m": 5}
    assert [len(p.undone()) for p in await claim(store)] == [2, 3]


async def test_an_abandoned_draft_is_swept_and_cannot_be_published(store, monkeypatch):
    monkeypatch.setattr(batches, "DRAFT_SECONDS", 0)
    draft = await drafted(store, [2])
    await leases.sweep(store)
    with pytest.raises(QueueUnavailable, match="nothing was queued"):
        await draft.publish(Terms("ann"), "digest")


async def test_counters_and_the_ledger_equal_the_sum_of_the_results(store):
    batch = await queued(store, [2, 3])
    for parcel in await claim(store):
        await answer(store, parcel)
        await leases.seal(store, parcel.lease)
    now = await status(store, batch)
    assert (now.state, now.succeeded, now.usage) == ("completed", 5, Usage(50, 20, 25, 10))
    assert (now.flags, now.fingerprints) == ({"truncated": 5}, {"fp": 5})
    assert (await fleet.look(store)).backlog == {}

    await batches.delete(store, batch)
    (entry,) = await ledger.totals(store, ledger.GROUPINGS, None)
    assert (entry.owner, entry.model, entry.succeeded, entry.usage) == ("ann", "m", 5, now.usage)
    assert entry.day == now.finished_at.date()


async def test_the_first_result_for_a_row_wins(store):
    batch = await queued(store, [2])
    (parcel,) = await claim(store)
    await answer(store, parcel, [0], "first")
    await answer(store, parcel, [0, 1], "second")
    records = await fresh(reading.Cursor(store, batch))
    assert [r.completion.body for r in records] == [b'"first"', b'"second"']
    assert (await status(store, batch)).usage == USAGE + USAGE


async def test_an_expired_lease_requeues_only_unfinished_rows_and_fences_its_holder(store):
    batch = await queued(store, [3])
    (stale,) = await claim(store, seconds=5)
    await answer(store, stale, [1], "kept")
    await store._redis.zadd("batchmill:leases", {f"{batch}:0": 0})
    await leases.sweep(store)
    (current,) = await claim(store, replica="b")
    assert (list(current.undone()), current.attempts) == ([0, 2], 2)

    await answer(store, stale, [0, 2], "stale")
    await leases.release(store, [stale.lease])
    assert await leases.renew(store, [stale.lease, current.lease]) == [stale.lease]
    await answer(store, current, text="current")
    assert not await leases.seal(store, stale.lease)
    bodies = {r.index: r.completion.body for r in await fresh(reading.Cursor(store, batch))}
    assert bodies == {0: b'"current"', 1: b'"kept"', 2: b'"current"'}


async def test_handing_back_costs_no_attempt_but_a_crash_does(store):
    await queued(store, [1, 1])
    await leases.release(store, [p.lease for p in await claim(store)])
    parcels = await claim(store)
    assert [(p.lease.parcel, p.attempts, p.crashes) for p in parcels] == [(0, 1, 0), (1, 1, 0)]
    await leases.release(store, [parcels[0].lease], crashed=True)
    assert [(p.attempts, p.crashes) for p in await claim(store)] == [(2, 1)]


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
    assert not await leases.seal(store, parcel.lease)


async def test_a_full_parcel_whose_holder_died_is_sealed_by_the_next(store, raw):
    batch = await queued(store, [2])
    (parcel,) = await claim(store)
    await answer(store, parcel)
    await leases.release(store, [parcel.lease])
    (again,) = await claim(store)
    assert again.undone() == {}
    await leases.seal(store, again.lease)
    assert raw.keys("batchmill:staged:*") == []
    assert len(await fresh(reading.Cursor(store, batch))) == 2


async def test_a_cursor_sees_each_result_once_across_sealing(store):
    batch = await queued(store, [3] * 20)
    cursor, parcels = reading.Cursor(store, batch), await claim(store)
    for parcel in parcels:
        await answer(store, parcel, [2])
    seen = await fresh(cursor)
    assert len(seen) == 20
    for parcel in reversed(parcels):
        await answer(store, parcel, [1, 0])
        await leases.seal(store, parcel.lease)
    seen += await fresh(cursor)
    assert sorted(r.index for r in seen) == list(range(60))
    assert await fresh(cursor) == []


async def test_cancelling_freezes_the_results_and_ends_the_leases(store):
    batch = await queued(store, [2, 2])
    (parcel,) = await claim(store, capacity=2)
    await answer(store, parcel, [1])
    await batches.cancel(store, batch)
    await answer(store, parcel, [0])
    assert await leases.renew(store, [parcel.lease]) == [parcel.lease]
    assert (await claim(store), (await fleet.look(store)).backlog) == ([], {})
    now = await status(store, batch)
    assert (now.state, now.succeeded, now.cancelled, now.pending) == ("cancelled", 1, 3, 0)
    missing = [r.index async for page in reading.cancellations(store, batch) for r in page]
    assert missing == [0, 2, 3]


async def test_deleting_a_batch_with_work_in_flight_leaves_nothing(store):
    batch = await queued(store, [1] * 600)
    parcels = [p for n in range(9) for p in await claim(store, replica=str(n))]
    await answer(store, parcels[0])
    await batches.delete(store, batch)
    await answer(store, parcels[1])
    with pytest.raises(BatchNotFound):
        await fresh(reading.Cursor(store, batch))


async def test_a_batch_with_a_keep_time_is_unlisted_and_swept_only_after_it_ends(store):
    batch = await queued(store, [1], keep_seconds=0)
    await leases.sweep(store)
    assert [b async for b in batches.listed(store)] == []
    await answer(store, (await claim(store))[0])
    await leases.sweep(store)
    assert await batches.describe(store, [batch]) == []


async def test_priority_goes_first_whichever_name_it_was_queued_under(store):
    low = await queued(store, [1, 1], priority=-1)
    middle = await queued(store, [1])
    high = await queued(store, [1], name="alias", priority=10)
    order = [p.lease.batch for p in await claim(store, names=["m", "alias"])]
    assert order == [high, middle, low, low]


async def test_owners_share_by_rows_and_their_batches_take_turns(store):
    bulk = await queued(store, [8] * 20)
    await claim(store, capacity=40, replica="earlier")
    small = await queued(store, [8])
    singles = {await queued(store, [1], owner="bob") for _ in range(30)}
    rows = Counter()
    for parcel in await claim(store, capacity=32):
        rows["bob" if parcel.lease.batch in singles else parcel.lease.batch] += len(parcel.done)
    assert rows == {"bob": 16, bulk: 8, small: 8}


async def test_names_with_separators_do_not_mix(store):
    first = await queued(store, [1], name="a:b", owner="c", key="d:e")
    second = await queued(store, [1], name="a", owner="c:d", key="e")
    assert first != second
    assert [p.lease.batch for p in await claim(store, names=["a"])] == [second]


async def test_a_full_redis_refuses_new_batches_and_still_drains(store, raw):
    batch = await queued(store, [2])
    raw.config_set("maxmemory", 1)
    try:
        with pytest.raises(QueueUnavailable, match="is full"):
            await queued(store, [2])
        (parcel,) = await claim(store)
        await answer(store, parcel)
        await leases.seal(store, parcel.lease)
        assert (await status(store, batch)).state == "completed"
    finally:
        raw.config_set("maxmemory", 0)


async def test_a_newer_format_is_refused(store, raw):
    await queued(store, [1])
    assert raw.get("batchmill:format") == str(FORMAT)
    raw.set("batchmill:format", FORMAT + 1)
    with pytest.raises(QueueUnavailable, match=f"format {FORMAT + 1}.*upgrade Batchmill"):
        await claim(store)
    raw.set("batchmill:format", FORMAT)
