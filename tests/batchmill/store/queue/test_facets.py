"""The index of facets names exactly the parcels that have a row of each, open or sealed."""

import random
from collections import Counter

import pytest

from batchmill.protocol import Refusal, facets_of, record_for
from batchmill.store import PendingResult, all_parcels, batches, facets, leases
from tests.support.store import answer, claim, queued, retry

FACETS = ["state:unfinished", "state:succeeded", "state:failed", "flag:truncated", "error:odd"]


async def found(store, batch, *wanted):
    parcels, first = [], 0
    while first is not None:
        more, first = await facets.parcels_with(store, batch, wanted, first, 1000)
        parcels += more
    return parcels


async def check(store, batch):
    truth = {
        parcel.number: Counter(f for row, got in parcel.rows for f in facets_of(got or row.earlier))
        async for parcel in all_parcels(store, batch)
    }
    assert +Counter((await facets.counts(store, batch)).rows) == sum(truth.values(), Counter())
    for wanted in [*([each] for each in FACETS), ["error:odd", "flag:truncated"]]:
        expected = [n for n, its in truth.items() if all(its[each] for each in wanted)]
        assert await found(store, batch, *wanted) == expected


async def fail(store, parcel, slot):
    row = (await parcel.undone())[slot]
    record = record_for(row, Refusal("no", code="odd"), 1)
    await leases.commit(store, "m", [PendingResult(parcel.lease, slot, record, row.earlier)])


@pytest.mark.parametrize("seed", range(3))
async def test_it_is_exact_through_commits_seals_lost_leases_cancels_and_retries(store, seed):
    chance, batch = random.Random(seed), await queued(store, [3] * 12)
    for _ in range(4):
        parcels = await claim(store)
        for parcel in parcels:
            for slot in await parcel.undone():
                if (draw := chance.random()) < 0.4:
                    await fail(store, parcel, slot)
                elif draw < 0.8:
                    await answer(store, parcel, [slot])
        await check(store, batch)
        for parcel in chance.sample(parcels, len(parcels) // 2):
            await leases.seal(store, parcel)
        await leases.release(store, [parcel.lease for parcel in parcels[::2]])
        await batches.cancel(store, batch)
        await leases.renew(store, [parcel.lease for parcel in parcels])
        await check(store, batch)
        await retry(store, batch)
        await check(store, batch)


async def test_a_search_through_many_open_parcels_goes_on_in_further_calls(store):
    batch = await queued(store, [2] * 300)
    while parcels := await claim(store):
        for parcel in parcels:
            is_odd = parcel.lease.parcel in (5, 127, 128, 299)
            await (fail(store, parcel, 0) if is_odd else answer(store, parcel, [0]))
    assert await facets.parcels_with(store, batch, ["error:odd"], 0, 1000) == ([5, 127, 128], 256)
    assert await found(store, batch, "error:odd") == [5, 127, 128, 299]
