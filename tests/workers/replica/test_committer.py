"""A parcel is sealed from the records that its replica has, if Redis is known to have the same."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from batchmill.protocol import Completion, record_for
from batchmill.store import Connection, PendingResult, leases, read_parcel
from batchmill_workers.replica.committer import KEPT_BYTES, Committer
from tests.support.store import USAGE, answer, claim, queued


@pytest.fixture
async def store(url):
    yield (connection := Connection(url))
    await connection.close()


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(leases, "read_parcel", spy := AsyncMock(wraps=read_parcel))
    return spy


async def committed(store, parcel, body=b"{}"):
    committer, rows = Committer(store, "m", 64, 1), await parcel.undone()
    records = {slot: record_for(row, Completion(body, USAGE), 1) for slot, row in rows.items()}
    writes = [committer.commit(PendingResult(parcel.lease, *each), 1) for each in records.items()]
    return list(records.values()), await asyncio.gather(*writes)


async def sealed(store, parcel, stored):
    assert await leases.seal(store, parcel, stored)
    return (await read_parcel(store, parcel.lease.batch, 0)).records


@pytest.mark.parametrize(("size", "read_back"), [(0, False), (KEPT_BYTES, True)])
async def test_only_large_records_are_read_back(store, reads, size, read_back):
    await queued(store, [3])
    (parcel,) = await claim(store)
    records, stored = await committed(store, parcel, b"{}" + b" " * size)
    assert await sealed(store, parcel, stored) == records
    assert reads.called == read_back


@pytest.mark.parametrize("is_new_lease", [False, True])
async def test_a_result_that_came_first_is_the_one_that_is_sealed(store, is_new_lease):
    await queued(store, [2])
    (parcel,) = await claim(store)
    await answer(store, parcel, [0], "first")
    if is_new_lease:
        await leases.release(store, [parcel.lease])
        (parcel,) = await claim(store)
    _, stored = await committed(store, parcel)
    bodies = [record.completion.body for record in await sealed(store, parcel, stored)]
    assert bodies == [b'{"id":"first"}', b"{}"]


async def test_a_parcel_whose_commits_redis_has_lost_is_not_sealed(store, raw):
    batch = await queued(store, [2])
    (parcel,) = await claim(store)
    _, stored = await committed(store, parcel)
    raw.hset(f"batchmill:work:{batch}:0", "done", "10")
    assert not await leases.seal(store, parcel, stored)
