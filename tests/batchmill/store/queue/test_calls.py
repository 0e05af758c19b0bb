import asyncio
import shutil

import pytest

from batchmill.protocol import BatchNotFound, Progress, QueueOptions, QuotaExceeded, Row
from batchmill.store import CallParcel, Calls, batches, calls, fleet, leases, report_room
from batchmill.store.fleet.owners import adopt_limits
from batchmill.store.storage import StorageUnavailable, choose_storage
from batchmill.submit import PendingCall
from batchmill.transport import CallExchange, RedisTransport
from tests.support.store import answer, queued, status

SERVICE = fleet.ServiceInfo("service", {"m": "m"})


class Program:
    def __init__(self, store):
        self.store, self.parcels, self.total = store, 0, 0

    async def open(self, owner="ann", **options):
        await fleet.heartbeat(self.store, SERVICE)
        for replica in "ab":
            await fleet.heartbeat(self.store, fleet.ReplicaInfo(replica, "service", "m", "ready"))
        opening = RedisTransport(self.store).open_batch(QueueOptions(owner=owner, **options))
        self.id, self.send = await opening
        return self

    async def add(self, *replicas, rows=2, **more):
        """A parcel for each: None for new rows, or the replica that had their last calls."""
        parcels = []
        for replica in replicas:
            its = [Row(self.total + n, 1, "r", b"{}", conversation=1) for n in range(rows)]
            parcels.append(CallParcel("m", its, replica=replica))
            self.total += rows
        heard = await self.send(Calls(Progress(), self.parcels, parcels, **more))
        self.parcels += len(parcels)
        return heard


async def claim(store, replica="a", capacity=100, **how):
    claimed = await leases.claim(store, ["m"], replica, capacity, keeps_contexts=True, **how)
    return claimed.parcels


async def numbers(store, *arguments, **how):
    return [parcel.lease.parcel for parcel in await claim(store, *arguments, **how)]


async def test_begun_rows_go_first_and_to_the_replica_that_has_their_prefix(store):
    program = await Program(store).open()
    await program.add(None, None, "b", "a", "", "gone", "a")
    await report_room(store, "a", {"ann": 100})
    assert await numbers(store) == [3, 6, 5, 4, 0, 1]
    assert await numbers(store, "b") == [2]


async def test_rows_that_come_from_another_model_do_not_hide_a_replicas_own_calls(store):
    program = await Program(store).open()
    for _ in range(3):
        await program.add(*[""] * 100)
    await program.add("a")
    await report_room(store, "a", {"ann": 0})
    assert await numbers(store) == [300]


async def test_a_call_leaves_a_replica_that_is_far_behind(store, raw):
    program = await Program(store).open()
    await program.add("b")
    assert await numbers(store) == []
    raw.lset(f"batchmill:begun:{program.id}:m", 0, "0:2:1000:b")
    assert await numbers(store) == [0]


async def test_new_rows_wait_for_room_and_hold_up_neither_begun_rows_nor_other_batches(store):
    program = await Program(store).open(priority=5)
    await program.add(None, None, None, None)
    assert await numbers(store) == [0]  # until the replica has said
    await report_room(store, "a", {"ann": 3})
    assert await numbers(store) == [1, 2]
    await program.add("a")
    plain = [await queued(store, [4], owner=owner) for owner in ("ann", "bob")]
    leased = [(parcel.lease.batch, parcel.lease.parcel) for parcel in await claim(store)]
    assert sorted(leased) == sorted([(program.id, 4), (plain[0], 0), (plain[1], 0)])


async def test_calling_every_row_begun_gains_an_owner_no_seats(store):
    program = await Program(store).open()
    await program.add(*"a" * 20, rows=4)
    await queued(store, [4] * 20, owner="bob")
    owners = [parcel.owner for parcel in await claim(store, capacity=64)]
    assert (owners.count("ann"), owners.count("bob")) == (8, 8)


async def test_the_backlog_has_the_unbegun_rows_only_while_their_program_is_heard(store, raw):
    async def backlog():
        return (await fleet.read(store)).backlog

    program = await Program(store).open()
    await program.add(None)
    await program.add(unbegun={"m": 1000, "never named": 5})
    assert await backlog() == {"m": 1002}

    raw.zadd("batchmill:programs", {program.id: 0})
    await leases.sweep(store)
    assert (await backlog(), await claim(store)) == ({}, [])
    assert "silent" in (await status(store, program.id)).waiting
    await batches.pause(store, program.id, True)
    await batches.pause(store, program.id, False)
    assert await backlog() == {}
    await program.add(unbegun={"m": 900})
    assert await backlog() == {"m": 902}

    for _ in range(2):
        raw.zadd("batchmill:programs", {program.id: 0})
        await leases.sweep(store)
    assert ((await status(store, program.id)).state, await backlog()) == ("cancelled", {})


async def test_a_batch_ends_only_once_it_is_closed_and_takes_nothing_then(store):
    program = await Program(store).open()
    assert (await program.add(None)).queued == [0]
    assert (await program.add(awaited={0: 0})).waiting == [0]
    (parcel,) = await claim(store)
    await answer(store, parcel)
    heard = await program.add(awaited={0: 0})
    assert (heard.state, len(heard.fetched[0].unpacked().records)) == ("running", 2)
    assert (await program.add(awaited={0: 2})).fetched == []
    assert (await program.add(close=True)).state == "completed"
    assert (await program.add(None)).parcels == 1
    await batches.delete(store, program.id)
    with pytest.raises(BatchNotFound):
        await program.add(None)


async def test_a_replica_hears_which_conversations_have_ended(connection):
    program = await Program(connection).open()
    await program.add(ended={"a": [3, 4], "nobody": [5]})
    assert await report_room(connection, "a", {}) == [(program.id, 3), (program.id, 4)]
    assert await report_room(connection, "nobody", {}) == []


async def test_calls_that_a_restart_of_redis_has_lost_are_sent_again(connection, raw):
    program = await Program(connection).open()
    source = RedisTransport(connection).parcels(program.id)
    exchange = CallExchange(program.send, source, None, True, lambda row: None)
    loop, made = asyncio.get_running_loop(), []

    async def call(id):
        made.append(PendingCall("m", Row(0, 1, id, b"{}", conversation=1), loop.create_future()))
        exchange.add(made[-1])
        await exchange.step(Progress())

    await call("kept")
    earlier = {key: raw.dump(key) for key in raw.scan_iter()}
    await call("lost")
    raw.flushall()
    for key, value in earlier.items():
        raw.restore(key, 0, value)
    await call("after")
    while not exchange.is_idle:
        exchange._held_until = 0
        for parcel in (await leases.claim(connection, ["m"], "a", 100)).parcels:
            await answer(connection, parcel)
        await exchange.step(Progress())
    assert [each.result.result().custom_id for each in made] == ["kept", "lost", "after"]
    assert (await status(connection, program.id)).total == 3


async def test_a_restart_in_the_middle_of_a_message_leaves_none_of_it_queued(
    connection, raw, monkeypatch
):
    program, run = await Program(connection).open(), connection.run
    earlier = {key: raw.dump(key) for key in raw.scan_iter()}

    async def restarting(script, *payloads, **named):
        if script == "append" and named["parcels"][0]["parcel"] == 1:
            raw.flushall()
            for key, value in earlier.items():
                raw.restore(key, 0, value)
        return await run(script, *payloads, **named)

    monkeypatch.setattr(calls, "PARCELS_PER_UPLOAD", 1)
    monkeypatch.setattr(connection, "run", restarting)
    heard = await program.add(None, None)
    assert (heard.parcels, heard.queued) == (0, [])


@pytest.fixture
async def stored(connection, tmp_path):
    """A program whose objects go to a folder, which has the one of its first parcel."""
    await choose_storage(connection, str(tmp_path))
    program = await Program(connection).open()
    await program.add(None)
    return program, tmp_path / program.id


@pytest.mark.parametrize("quota", ["max_pending_rows", "max_stored_bytes", None])
async def test_calls_that_are_refused_or_come_again_leave_no_object(stored, raw, quota):
    program, folder = stored
    if quota == "max_stored_bytes":
        had = int(raw.hget("batchmill:holdings:bytes:ann", ""))
        await adopt_limits(program.store, {"ann": {quota: had + 20}}, alone=True)
        with pytest.raises(QuotaExceeded):
            await program.add(None, None)
    elif quota:
        await adopt_limits(program.store, {"ann": {quota: 5}}, alone=True)
        assert (await program.add(None, None)).queued == [1]
    else:
        program.parcels = program.total = 0
        assert (await program.add(None, None)).queued == [0, 1]
    assert sorted(each.name[:6] for each in folder.iterdir()) == ["rows-0", "rows-1"]
    assert [len(await parcel.undone()) for parcel in await claim(program.store)] == [2]


async def test_calls_that_a_lowered_quota_can_never_take_do_not_wait_for_ever(store):
    program = await Program(store).open()
    await adopt_limits(store, {"ann": {"max_pending_rows": 3}}, alone=True)
    with pytest.raises(QuotaExceeded, match="max_pending_rows"):
        await program.add(None, rows=4)


async def test_calls_make_no_new_folder_where_a_mount_has_gone(stored):
    program, folder = stored
    shutil.rmtree(folder)
    with pytest.raises(StorageUnavailable):
        await program.add(None)
    assert not folder.exists()


async def test_a_delete_in_the_middle_of_a_message_is_no_fault_of_the_storage(stored, monkeypatch):
    (program, folder), run = stored, stored[0].store.run

    async def deleting(script, *payloads, **named):
        reply = await run(script, *payloads, **named)
        if script == "program_report":
            await batches.delete(program.store, program.id)
        return reply

    monkeypatch.setattr(program.store, "run", deleting)
    with pytest.raises(BatchNotFound):
        await program.add(None)
    assert not folder.exists()
