import pytest

from batchmill.follow import ResultPage
from batchmill.store import Cursor, StaleCursor, batches, leases
from batchmill.store.queue import parcels
from tests.support.store import answer, claim, fresh, queued, retry, stream_of


async def test_a_cursor_sees_each_result_once_across_sealing(store):
    batch = await queued(store, [3] * 20)
    cursor, parcels = stream_of(store, batch), await claim(store)
    for parcel in parcels:
        await answer(store, parcel, [2])
    seen = await fresh(cursor)
    assert len(seen) == 20
    for parcel in reversed(parcels):
        await answer(store, parcel, [1, 0])
        await leases.seal(store, parcel)
    seen += await fresh(cursor)
    assert sorted(r.index for r in seen) == list(range(60))
    assert await fresh(cursor) == []


async def test_a_cursor_finds_results_that_a_restart_of_redis_moved_behind_it(store, raw):
    batch = await queued(store, [1, 1])
    cursor, (first, second) = stream_of(store, batch), await claim(store)
    await answer(store, first)
    await leases.seal(store, first)
    assert len(await fresh(cursor)) == 1
    await answer(store, second)
    await leases.seal(store, second)
    raw.lmove(*[f"batchmill:sealed:{batch}"] * 2)  # as if they had been sealed again, reversed
    assert [r.index for r in await fresh(cursor)] == [1]
    assert await fresh(cursor) == []


async def test_a_stream_fetches_only_the_new_records_of_an_open_parcel(store, monkeypatch):
    batch = await queued(store, [4])
    stream, (parcel,), decoded = stream_of(store, batch), await claim(store), []
    decode = parcels.unpack_record
    monkeypatch.setattr(parcels, "unpack_record", lambda r: decoded.append(r) or decode(r))
    for slots in ([3, 0], [2]):
        await answer(store, parcel, slots)
        assert [record.index for record in await fresh(stream)] == sorted(slots)
        assert await fresh(stream) == []
    assert len(decoded) == 3


async def test_a_retry_makes_a_pages_cursor_stale_and_a_stream_goes_on(store):
    batch = await queued(store, [2, 2])
    stream, cursor, (first, second) = stream_of(store, batch), Cursor(batch), await claim(store)
    await answer(store, first)
    await answer(store, second, [0])
    await ResultPage(store, cursor, 10).fill()
    assert sorted(record.index for record in await fresh(stream)) == [0, 1, 2]
    await batches.cancel(store, batch)
    await retry(store, batch, seed=1)
    with pytest.raises(StaleCursor):
        await ResultPage(store, cursor, 10).fill()
    assert sorted(r.index for r in await fresh(stream_of(store, batch))) == [0, 1, 2]
    for parcel in await claim(store):
        await answer(store, parcel)
    assert ([record.index for record in await fresh(stream)], stream.complete) == ([3], True)


async def test_the_results_so_far_can_be_read_while_a_retry_holds_the_batch(store):
    batch = await queued(store, [2])
    (parcel,) = await claim(store)
    await answer(store, parcel)
    await leases.seal(store, parcel)
    await store.run("retry_begin", b"{}", batch=batch, id="a", token="interrupted", lease_ms=9999)
    page = ResultPage(store, Cursor(batch), 10)
    await page.fill()
    assert (len(await fresh(stream_of(store, batch))), page.records) == (2, [])


async def test_a_stream_does_not_read_a_batch_again_after_a_retry(store, monkeypatch):
    batch = await queued(store, [1, 1])
    stream, (first, _) = stream_of(store, batch), await claim(store)
    await answer(store, first)
    await leases.seal(store, first)
    assert len(await fresh(stream)) == 1
    await batches.cancel(store, batch)
    await retry(store, batch, [])
    monkeypatch.delattr(parcels, "unpack")
    assert await fresh(stream) == []
