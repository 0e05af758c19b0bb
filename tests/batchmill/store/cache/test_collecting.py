"""How answers get into a cache and out of it again, whatever stops in between."""

import asyncio
import shutil

import pytest
from msgspec.structs import replace

from batchmill import QueueUnavailable, QuotaExceeded
from batchmill.config import ModelConfig, OwnerConfig
from batchmill.config.model import Delimiters, ProfileConfig
from batchmill.store import Connection, delete_due, holdings
from batchmill.store.cache import collecting, writing
from batchmill_router.dispatch import dispatcher
from batchmill_workers.profile import identity
from tests.support.queue import MODEL, limit, numbered, row, until, use_storage


@pytest.fixture
def no_router_collects(monkeypatch):
    monkeypatch.setattr(dispatcher, "collect_due", lambda connection: asyncio.sleep(0))


def known(client, rows, **options):
    return client.submit(rows, cache="c", **options).wait().reused


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_router_collects_while_the_batch_runs(served, monkeypatch, tmp_path):
    monkeypatch.setattr(collecting, "ENOUGH_PARCELS", 4)
    batch = served.submit([*numbered(100), row(f"hold {tmp_path}/go")], cache="c")
    until(lambda: served.caches()[0].answers >= 80)
    (tmp_path / "go").touch()
    batch.wait()
    until(lambda: served.caches()[0].answers == 101)


def test_a_lookup_and_a_delete_collect_what_no_router_has(served, no_router_collects):
    batch = served.submit(numbered(50), cache="c")
    batch.wait()
    batch.delete()
    assert [known(served, numbered(n)) for n in (80, 80)] == [50, 80]
    assert served.caches()[0].answers == 80


def test_every_script_can_run_twice(served, no_router_collects, monkeypatch):
    once = Connection.run

    async def twice(self, script, *payloads, **named):
        if script.startswith(("cache", "segment", "collect", "identity", "publish", "stage")):
            await once(self, script, *payloads, **named)
        return await once(self, script, *payloads, **named)

    monkeypatch.setattr(Connection, "run", twice)
    assert [known(served, numbered(n)) for n in (20, 30, 30)] == [0, 20, 30]
    assert served.caches()[0].answers == 30
    assert [entry.succeeded for entry in served.usage()] == [80]


@pytest.mark.parametrize("script", ["segment_open", "segment_add", "collect_end"])
def test_a_collector_that_dies_loses_nothing(
    served, no_router_collects, monkeypatch, tmp_path, script
):
    use_storage(served, str(tmp_path / "storage"))
    known(served, numbered(20))
    run = Connection.run

    async def dying(self, name, /, *payloads, **named):
        if name == script or (name == "cache_hold" and not named["lease_ms"]):
            raise SystemError
        return await run(self, name, *payloads, **named)

    with monkeypatch.context() as patched, pytest.raises(SystemError):
        patched.setattr(writing, "LEASE_SECONDS", 1)
        patched.setattr(Connection, "run", dying)
        known(served, numbered(20))
    assert known(served, numbered(20)) == 20
    served.delete_cache("c")
    assert not list(tmp_path.glob("storage/segment_*"))


def test_small_batches_share_a_segment_and_redis_holds_only_names(served, raw, tmp_path):
    use_storage(served, str(tmp_path / "storage"))
    assert [known(served, numbered(n)) for n in (100, 200, 300, 300)] == [0, 100, 200, 300]
    (segment,) = raw.keys("batchmill:segment:*")
    assert len("".join(raw.hvals(segment))) < 600
    (folder,) = tmp_path.glob("storage/segment_*")
    assert sorted(path.name.partition("-")[0] for path in files_in(folder)) == [
        "0",
        "1",
        "2",
        "index",
    ]


def test_a_retry_stores_only_the_rows_that_it_ran(served, no_router_collects):
    rows = [*numbered(99), row("a b c", max_tokens=1)]
    batch = served.submit(rows, cache="c")
    batch.wait()
    known(served, rows)
    batch.retry(flags=["truncated"])
    batch.wait()
    known(served, rows)
    assert served.caches()[0].answers == 101


def test_a_cache_counts_among_its_owners_bytes_until_it_is_deleted(served, rig, url):
    def stored():
        return rig.thread.run(holdings.read(rig.connection, ["default"]))["default"].stored_bytes

    batch = served.submit(numbered(50), cache="c")
    size = sum(len(str(result.body)) for result in batch.results())
    batch.delete()
    assert 0.8 * size < stored() == served.caches()[0].bytes < size
    limit(url, default=OwnerConfig(max_stored_bytes=stored()))
    with pytest.raises(QuotaExceeded, match="delete batches, files or caches"):
        served.submit(numbered(1))
    served.delete_cache("c")
    assert stored() == 0


def test_retention_takes_the_answers_that_are_not_used_and_then_the_cache(
    served, rig, raw, monkeypatch, tmp_path
):
    def age(key):
        for member in raw.zrange(key, 0, -1):
            raw.zincrby(key, -7_200_000, member)

    use_storage(served, str(tmp_path / "storage"))
    monkeypatch.setattr(writing, "OPEN_ENTRIES", 1)
    for count in (10, 20, 20):
        known(served, numbered(count))
    age("batchmill:segment-ages")
    assert known(served, numbered(10)) == 10
    rig.thread.run(delete_due(rig.connection, 3600))
    assert served.caches()[0].answers == 10
    until(lambda: not raw.exists("batchmill:uncollected"))
    age("batchmill:cache-ages")
    rig.thread.run(delete_due(rig.connection, 3600))
    assert served.caches() == [] and not list(tmp_path.glob("storage/segment_*"))


def test_a_cache_that_is_deleted_gets_no_more_from_its_batches(served, tmp_path):
    rows = [row(f"hold {tmp_path}/go")]
    batch = served.submit(rows, cache="c")
    served.delete_cache("c")
    (tmp_path / "go").touch()
    batch.wait()
    assert served.caches() == [] and known(served, rows) == 0


def test_a_corrected_parser_reads_the_stored_tokens_again(client, rig, monkeypatch):
    def run():
        replica = rig.add_replica()
        results = list(client.submit(rows, cache="c").results())
        rig.stop_replica(replica)
        return [(r.reasoning, r.content, r.reused) for r in results], rig.engines[replica].sequences

    rows = [row("((Hm.))Noon."), row("((Hm.))Noon. Or", stop=[" Or"])]
    assert run() == ([(None, "((Hm.))Noon.", False)] * 2, 2)
    profile = ProfileConfig(reasoning=Delimiters("((", "))"))
    rig.models["m"] = replace(ModelConfig(MODEL), profile=profile)
    # Where reasoning ends decides where a stop string counts, so that row is written again.
    assert run() == ([("Hm.", "Noon.", True), ("Hm.", "Noon.", False)], 1)
    assert client.submit(rows, cache="c").status().state == "completed"
    monkeypatch.setattr(identity, "PARSING", identity.PARSING + 1)
    assert client.submit(rows, cache="c").cancel().cancelled == 2
    assert run() == ([("Hm.", "Noon.", True)] * 2, 0)


def test_the_rows_of_a_segment_that_has_gone_run_again_unless_the_whole_storage_has(
    served, tmp_path
):
    use_storage(served, str(storage := tmp_path / "storage"))
    assert [known(served, numbered(3)) for _ in range(2)] == [0, 3]
    storage.rename(tmp_path / "away")
    storage.mkdir()
    with pytest.raises(QueueUnavailable, match="if the cache 'c' is lost"):
        known(served, numbered(3))
    (tmp_path / "away").replace(storage)
    shutil.rmtree(*storage.glob("segment_*"))
    assert [known(served, numbered(3)) for _ in range(2)] == [0, 3]


def test_a_batch_that_cannot_be_collected_can_be_deleted(served, no_router_collects, monkeypatch):
    (batch := served.submit(numbered(2), cache="c")).wait()
    monkeypatch.setattr(collecting, "entries_in", lambda *_: 1 / 0)
    batch.delete()
    assert list(served.batches()) == []
