import asyncio

import pytest

from batchmill.protocol import BatchNotFound, QueueOptions, QuotaExceeded, Row, WrongState
from batchmill.store import appending, batches, fleet, leases, owners, verify
from tests.support.store import answer, claim, fresh, status, stream_of

ANN = QueueOptions(owner="ann")


def rows(writer, count):
    return [Row(0, 1, f"{writer}-{n}", b"{}") for n in range(count)]


async def run_all(store):
    for parcel in await claim(store):
        await answer(store, parcel)
        assert await leases.seal(store, parcel)


async def test_an_open_batch_takes_parcels_from_several_writers_and_ends_only_once_closed(store):
    batch = await appending.open_batch(store, ANN)
    stream, found = stream_of(store, batch), []
    assert ((await status(store, batch)).state, await fresh(stream)) == ("queued", [])
    for round in ("ab", "cde"):
        firsts = await asyncio.gather(
            *(appending.append(store, batch, "m", rows(w, 9)) for w in round)
        )
        assert sorted(firsts) == list(range(len(found), len(found) + 9 * len(round), 9))
        assert (await fleet.read(store)).backlog == {"m": 9 * len(round)}
        await run_all(store)
        found += await fresh(stream)
        assert not (stream.complete or (await status(store, batch)).done)
    await appending.close(store, batch)
    assert (await fresh(stream), stream.complete) == ([], True)
    assert sorted(each.index for each in found) == list(range(45))
    assert len({each.custom_id for each in found}) == (await status(store, batch)).succeeded == 45
    assert (await verify(store, batch)).findings == []


async def test_a_batch_that_is_closed_early_ends_with_its_last_row(store):
    batch = await appending.open_batch(store, ANN)
    await batches.pause(store, batch, True)
    await appending.append(store, batch, "m", rows("a", 2))
    await appending.close(store, batch)
    assert await claim(store) == []
    await batches.pause(store, batch, False)
    await run_all(store)
    assert (await status(store, batch)).state == "completed"


async def test_nothing_is_appended_past_a_quota_or_to_a_batch_that_has_gone(store):
    await owners.adopt_limits(store, {"ann": {"max_pending_rows": 3}}, alone=True)
    batch = await appending.open_batch(store, ANN)
    await appending.append(store, batch, "m", rows("a", 2))
    with pytest.raises(QuotaExceeded):
        await appending.append(store, batch, "m", rows("b", 2))
    await batches.cancel(store, batch)
    with pytest.raises(WrongState):
        await appending.append(store, batch, "m", rows("c", 1))
    await batches.delete(store, batch)
    with pytest.raises(BatchNotFound):
        await appending.append(store, batch, "m", rows("d", 1))
