"""The migration from format 1, on data that releases really stored."""

import asyncio
import json
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import httpx
import pytest
import redis

import batchmill
from batchmill.store import batches, delete_due, facets, files, fleet
from batchmill.store import connection as connecting
from batchmill.store.connection import Connection
from tests.compatibility.expected import SAMPLES
from tests.compatibility.stored_data import on_store, opened
from tests.support.http import ADA, running_api
from tests.support.queue import Rig, leftover_keys

in_each_sample = pytest.mark.parametrize("old", ["08686cb", "71d24f1"], indirect=True)


class Format1:
    """A Redis that holds a sample, and can be put back."""

    def __init__(self, url, raw):
        self.url, self.raw = url, raw
        for key in raw.keys("*"):
            if raw.pttl(key) > 0:  # it could go between two looks
                raw.delete(key)
        self.dumps = {key: raw.dump(key) for key in raw.keys("*")}

    def put_back(self):
        restoring = self.raw.pipeline().flushall()
        for key, dump in self.dumps.items():
            restoring.restore(key, 0, dump)
        restoring.execute()

    def contents(self):
        keys, typing, reading = self.raw.keys(), self.raw.pipeline(), self.raw.pipeline()
        readers = {
            b"string": reading.get,
            b"hash": reading.hgetall,
            b"set": reading.smembers,
            b"list": lambda key: reading.lrange(key, 0, -1),
            # The scores of this one are the time of the migration.
            b"zset": lambda key: reading.zrange(
                key, 0, -1, withscores=key != b"batchmill:retrying"
            ),
        }
        for key in keys:
            typing.type(key)
        for key, kind in zip(keys, typing.execute(), strict=True):
            readers[kind](key)
        return dict(zip(keys, reading.execute(), strict=True))

    def migrate(self):
        """As any process does, at its first call."""
        on_store(self.url, fleet.read)
        assert self.format == "2"

    def migrated_in_one_go(self):
        before = self.contents()
        self.migrate()
        after = self.contents()
        assert after != before
        self.put_back()
        return after

    def batch(self, key, owner="default"):
        return self.raw.hget("batchmill:keys", f"{len(owner)}:{owner}{key}").decode()

    def heartbeat(self, members, seconds, **about):
        deadline = (self.raw.time()[0] + seconds) * 1000
        entry = {"deadline": deadline, "about": json.dumps({"id": "old", **about})}
        self.raw.hset(f"batchmill:{members}", "old", json.dumps(entry))

    @property
    def format(self):
        return self.raw.get("batchmill:format").decode()


@pytest.fixture
def old(request):
    sample = SAMPLES / getattr(request, "param", "71d24f1")
    with opened(sample) as url, redis.Redis.from_url(url) as raw:
        yield Format1(url, raw)


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(connecting, "MIGRATED_AT_ONCE", 2)


def step(connection):
    return connection.run("migrate", migrating=True, count=2)


@in_each_sample
def test_killed_after_any_step_and_run_again_it_ends_as_one_run_does(old):
    clean = old.migrated_in_one_go()

    async def kill_after_each_step(connection):
        for steps in count(1):
            old.put_back()
            outcomes = [await step(connection) for _ in range(steps)]
            if b"done" in outcomes:
                assert old.contents() == clean
                return steps
            assert old.format == "1.5"
            await fleet.read(connection)
            assert old.contents() == clean, f"after {steps} steps"

    assert on_store(old.url, kill_after_each_step) > len(old.dumps) / 4


@in_each_sample
@pytest.mark.usefixtures("small_steps")
def test_two_that_migrate_at_once_end_as_one_does(old, monkeypatch):
    clean, reply, callers = old.migrated_in_one_go(), Connection._reply, []

    async def noted(self, script, arguments):
        callers.extend([self] * (script == "migrate"))
        return await reply(self, script, arguments)

    async def both(one):
        other = Connection(old.url)
        await asyncio.gather(fleet.read(one), fleet.read(other))
        await other.close()
        return callers.count(one), callers.count(other)

    monkeypatch.setattr(Connection, "_reply", noted)
    assert min(on_store(old.url, both)) > 1
    assert old.contents() == clean


@in_each_sample
@pytest.mark.usefixtures("small_steps")
def test_each_call_can_be_sent_again_as_when_its_reply_is_lost(old, monkeypatch):
    clean, reply = old.migrated_in_one_go(), Connection._reply

    async def twice(*call):
        await reply(*call)
        return await reply(*call)

    monkeypatch.setattr(Connection, "_reply", twice)
    old.migrate()
    assert old.contents() == clean


@in_each_sample
def test_a_key_that_the_scan_gives_twice_is_changed_once(old):
    clean = old.migrated_in_one_go()
    old.raw.rpush("batchmill:migration:keys", *old.dumps)
    old.migrate()
    assert old.contents() == clean


@pytest.mark.parametrize(
    ("members", "about"),
    [("services", {"names": {}}), ("replicas", {"service": "s", "model": "m", "state": "ready"})],
)
def test_it_is_refused_and_changes_nothing_while_an_old_service_lives(old, members, about):
    old.heartbeat(members, 3600, **about)
    before = old.contents()
    advice = "a service of an older release is running .*; stop it, and start it again with this"
    with batchmill.Client(old.url) as client:
        with pytest.raises(batchmill.QueueUnavailable, match=advice):
            list(client.batches())
        assert old.contents() == before
        old.heartbeat(members, -1, **about)
        assert list(client.batches())


@pytest.mark.parametrize("state", ["loading", "failed"])
def test_the_note_that_a_load_leaves_for_minutes_is_not_taken_for_a_service(old, state):
    old.heartbeat("replicas", 3600, service="s", model="m", state=state)
    on_store(old.url, fleet.read)
    assert old.format == "2"


@in_each_sample
def test_no_key_is_left_once_every_batch_and_file_is_deleted(old):
    with batchmill.Client(old.url) as client:
        for status in list(client.batches()):
            client.batch(status.id).delete()
    for file in old.raw.zrange("batchmill:files:ada", 0, -1):
        on_store(old.url, partial(files.delete, file=file.decode()))
    for staged in old.raw.zrange("batchmill:expiry", 0, -1):  # of a killed client; skip its wait
        old.raw.zadd("batchmill:expiry", {staged: 0})
    on_store(old.url, delete_due)
    with redis.Redis.from_url(old.url, decode_responses=True) as raw:
        assert leftover_keys(raw) == []
    assert list(Path("storage").iterdir()) == []


@pytest.mark.usefixtures("small_steps")
def test_holdings_and_index_entries_of_what_has_ended_or_gone_are_dropped(old):
    clean, ended = old.migrated_in_one_go(), old.batch("twice", "ada")
    gone = [f"batch_{n:025}" for n in range(600)]  # too many for Redis to scan in one call
    old.raw.zadd("batchmill:owned:ada", dict.fromkeys(gone, 0))
    old.raw.zadd("batchmill:owned:eve", {gone[0]: 0})
    for holdings, stale in {
        "rows:ada": [ended, *gone],
        "bytes:ada": ["file-gone", *gone],
        "rows:eve": gone[:1],
    }.items():
        old.raw.hset(f"batchmill:holdings:{holdings}", mapping=dict.fromkeys(stale, 7))
        old.raw.hincrby(f"batchmill:holdings:{holdings}", "", 7 * len(stale))
    old.migrate()
    assert old.contents() == clean


def test_what_is_still_held_stays_in_the_holdings(old):
    def holdings():
        return {key: held for key, held in old.contents().items() if b":holdings:" in key}

    before = holdings()
    old.migrate()
    assert holdings() == before
    assert before[b"batchmill:holdings:rows:ada"] and before[b"batchmill:holdings:bytes:ada"]


def test_the_ticket_of_a_batch_that_was_deleted_without_it_goes_with_its_key(old):
    batch = old.raw.hget("batchmill:ticket-keys", "3:adaonce")
    old.raw.delete(b"batchmill:batch:" + batch)
    old.raw.zrem("batchmill:batches", batch)
    old.migrate()
    assert not old.raw.exists(b"batchmill:ticket:" + batch)
    assert not old.raw.hexists("batchmill:keys", "3:adaonce")
    assert batch not in old.raw.zrange("batchmill:owned:ada", 0, -1)


@pytest.mark.parametrize("counter", ["succeeded", "failed", "total", "completion_tokens"])
def test_a_facet_index_is_dropped_only_if_the_counters_disagree_with_it(old, counter):
    indexes = {
        batch.decode(): json.loads(old.raw.hget(b"batchmill:parcels:" + batch, "facets"))["rows"]
        for batch in old.raw.zrange("batchmill:batches", 0, -1)
    }
    unsound = old.batch("running", "ada")
    old.raw.hincrby(f"batchmill:batch:{unsound}", counter, 1)

    async def read(connection):
        return {batch: (await facets.counts(connection, batch)).rows for batch in indexes}

    found = on_store(old.url, read)
    assert found.pop(unsound) is None
    for batch, rows in found.items():
        assert without_zeros(rows) == without_zeros(indexes[batch])


def without_zeros(counts):
    return {name: rows for name, rows in counts.items() if rows}


def test_an_upload_that_was_validating_keeps_its_options_exactly(old):
    async def request(connection):
        (batch,) = await batches.describe(connection, [id])
        return batch.from_file.request

    id = old.raw.hget("batchmill:ticket-keys", "3:adalater").decode()
    found = on_store(old.url, request)
    assert (found.name, found.prompt, found.limit) == ("in.csv", "Say {{ text }}/é", 2)
    assert found.overrides == {"seed": 2**62 + 1}


def test_what_a_killed_client_had_staged_can_be_deleted_as_staged(old):
    (staged,) = old.raw.zrange("batchmill:expiry", 0, -1)
    assert old.raw.hget(b"batchmill:batch:" + staged, "state") == b"draft"
    on_store(old.url, partial(batches.delete, batch=staged.decode(), only="staged"))
    assert not old.raw.exists(b"batchmill:batch:" + staged)


@in_each_sample
@pytest.mark.usefixtures("small_steps")
def test_pages_give_each_row_of_a_retried_batch_once(old):
    batch = old.batch("retried")
    with closing(Rig(old.url)) as rig, batchmill.Client(old.url) as client:
        Path("go").touch()
        rig.add_replica(stall_seconds=300)
        total = client.batch(batch).wait(120).total
        with running_api(old.url, keys="default:ada-secret") as base_url:
            page = httpx.get(f"{base_url}/batches/{batch}/results", headers=ADA).json()
    assert len(page["data"]) == len({line["custom_id"] for line in page["data"]}) == total
