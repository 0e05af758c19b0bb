"""Batches made, claimed and answered straight through the store."""

import msgspec

from batchmill import Usage
from batchmill.follow.status import status_of
from batchmill.follow.streams import ResultStream
from batchmill.protocol import QueueOptions, RowFilter
from batchmill.protocol.stored import Completion, RawChoice, Row, record_for
from batchmill.store import RetryOrder, StoredParcels, batches, fleet, leases, retries
from batchmill.store.connection import Connection
from batchmill.store.queue.leases import PendingResult
from batchmill.store.queue.staging import StagedBatch

USAGE = Usage(10, 4, 5, 2)


class Repeating(Connection):
    """Behaves as if each script's first reply were lost after its write took effect."""

    async def run(self, script, /, *payloads, **named):
        await super().run(script, *payloads, **named)
        return await super().run(script, *payloads, **named)


async def staged_batch(store, sizes, name="m", owner="ann", **options):
    staged, index = StagedBatch(store, QueueOptions(owner=owner, **options)), 0
    for size in sizes:
        rows = [Row(i, i + 1, f"r{i}", b"{}") for i in range(index, index + size)]
        await staged.add(name, rows, [])
        index += size
    await staged.stage(leaving=0)
    return staged


async def queued(store, sizes, **options):
    return (await (await staged_batch(store, sizes, **options)).publish("digest"))[0]


async def claim(store, capacity=1000, replica="a", names=("m",)):
    return (await leases.claim(store, names, replica, capacity)).parcels


async def answer(store, parcel, slots=None, text="x"):
    body = msgspec.json.encode({"id": text})
    completion = Completion(body, USAGE, ("truncated",), fingerprint="fp")
    rows = await parcel.undone()
    entries = [
        PendingResult(
            parcel.lease, s, record_for(rows[s], completion, parcel.attempts), rows[s].earlier
        )
        for s in slots or rows
    ]
    await leases.commit(store, "m", entries)


async def retry(store, batch, flags=(), **changes):
    await retries.retry(store, batch, RetryOrder(RowFilter.of(flags=flags), changes))


async def status(store, batch):
    return status_of((await batches.describe(store, [batch]))[0], await fleet.read(store))


def stream_of(store, batch):
    return ResultStream(StoredParcels(store, batch))


async def fresh(cursor):
    return [record async for page in cursor.catch_up() for record in page]


async def stored_answers(store, answers, flags=()):
    """A finished batch of Ada's. Each is an id, a request, metadata, a message and its raw text."""
    rows, records = [], []
    for index, (id, request, metadata, message, raw) in enumerate(answers):
        rows.append(Row(index, index + 1, id, *map(msgspec.json.encode, (request, metadata))))
        choice = {"index": 0, "message": message, "finish_reason": "stop", "flags": flags}
        body = msgspec.json.encode({"choices": [choice]})
        completion = Completion(body, USAGE, tuple(flags), (RawChoice([], raw, "stop"),))
        records.append(record_for(rows[-1], completion, 1))
    staged = StagedBatch(store, QueueOptions(owner="ada"))
    await staged.add("m", rows, records)
    return (await staged.publish("digest"))[0]
