"""Rows and results in a folder, and in a real S3 server."""

import asyncio
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

import batchmill
from batchmill.store import delete_due
from batchmill.store.storage import ObjectStore, StorageUnavailable
from batchmill.submit import packing
from tests.support.processes import free_port, program, server
from tests.support.queue import numbered, row, until, use_storage

pytestmark = pytest.mark.slow


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path, monkeypatch):
    """Yields its URL. Either way, the objects end up as files under tmp_path/bucket."""
    (tmp_path / "bucket").mkdir()
    if request.param == "folder":
        yield str(tmp_path / "bucket")
        return
    port = free_port()
    arguments = [program("rclone"), "serve", "s3", tmp_path, "--addr", f"127.0.0.1:{port}"]
    settings = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "key", "secret": "secret"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with server([*arguments, "--auth-key", "key,secret", "--config", ""], port, tmp_path):
        yield "s3://bucket/batchmill"


def objects(tmp_path):
    return [path for path in (tmp_path / "bucket").rglob("*") if path.is_file()]


def test_bodies_live_in_the_storage_and_delete_leaves_nothing(served, storage, raw, tmp_path):
    use_storage(served, storage)
    batch = served.submit([*numbered(200), row("a b c", max_tokens=1), "{oops"])
    assert batch.wait().succeeded == 201
    batch.retry(flags=["truncated"], overrides={"max_tokens": 9})
    assert [r.content for r in batch.results()] == [
        *(f"row {n}" for n in range(200)),
        "a b c",
        None,
    ]
    until(lambda: not raw.keys("batchmill:staged:*"))
    parcels = raw.hgetall(f"batchmill:parcels:{batch.id}")
    about = ("facet", "history", "labels")
    held = [value for name, value in parcels.items() if not name.startswith(about)]
    held += raw.hvals(f"batchmill:results:{batch.id}")
    assert max(map(len, held)) < 30
    assert objects(tmp_path)
    batch.delete()
    assert objects(tmp_path) == []


def test_a_crash_between_the_storage_and_redis_loses_nothing(
    rig, client, storage, raw, tmp_path, monkeypatch
):
    use_storage(client, storage)
    put, crashes = ObjectStore.put, []

    async def crash_after_the_first_results(self, label, packed):
        held = await put(self, label, packed)
        if label.startswith("results") and not crashes:
            crashes.append(label)
            raise StorageUnavailable("as if killed")
        return held

    monkeypatch.setattr(ObjectStore, "put", crash_after_the_first_results)
    monkeypatch.setattr(packing, "SPREAD", 1)  # for a single parcel
    rig.add_replica()
    batch = client.submit(numbered(10))
    before = list(batch.results())
    until(lambda: crashes and not rig.workers["service-replica-0"]._leased)
    raw.zadd("batchmill:leases", {f"{batch.id}:0": 0}, xx=True)
    until(lambda: not raw.keys("batchmill:staged:*"))
    assert list(batch.results()) == before
    assert len(objects(tmp_path)) == 4  # its rows, their ids, and its results twice
    batch.delete()
    assert objects(tmp_path) == []


@pytest.fixture
def s3_calls(monkeypatch):
    """The calls made to S3. Once `denied`, deletes are answered as by a bucket that bars them."""
    from s3fs import S3FileSystem

    calls, call = SimpleNamespace(made=[], denied=False), S3FileSystem._call_s3

    async def watched(self, method, *arguments, **fields):
        calls.made.append(method)
        if calls.denied and method == "delete_objects":
            return {
                "Errors": [key | {"Code": "AccessDenied"} for key in fields["Delete"]["Objects"]]
            }
        if calls.denied and method == "delete_object":
            raise PermissionError("Access Denied")
        return await call(self, method, *arguments, **fields)

    monkeypatch.setattr(S3FileSystem, "_call_s3", watched)
    return calls


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_a_delete_that_s3_denies_fails_and_is_left_to_a_router(client, storage, s3_calls, tmp_path):
    s3_calls.denied = True
    use_storage(client, storage)
    probe = objects(tmp_path)
    batch = client.submit(numbered(3))
    with pytest.raises(batchmill.QueueUnavailable, match="Access Denied"):
        batch.delete()
    assert objects(tmp_path) != probe
    s3_calls.denied = False
    client._thread.run(delete_due(client._transport.connection))
    assert objects(tmp_path) == probe


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
async def test_an_object_is_read_from_s3_in_one_call(storage, s3_calls):
    store = ObjectStore(storage, "batch", is_new=True)
    held = await store.put("rows", b"packed")
    s3_calls.made.clear()
    assert (await store.get(held), s3_calls.made) == (b"packed", ["get_object"])


async def test_of_objects_that_are_read_together_a_missing_one_costs_only_itself(storage):
    store, contents = ObjectStore(storage, "batch", is_new=True), [b"%d" % n for n in range(40)]
    held = await store.put_all({f"rows-{n}": each for n, each in enumerate(contents)})
    await store._use(lambda files, folder: files.rm_file(f"{folder}/{held[5][1:].decode()}"))
    expected = dict(zip(held, contents, strict=True)) | {b"": b""}
    del expected[held[5]]
    assert await store.get_all([*held, b""]) == expected


async def test_slow_calls_wait_neither_for_each_other_nor_for_the_loops_threads(tmp_path):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(5))  # as Serve does
    store, together = ObjectStore(str(tmp_path), "batch"), threading.Barrier(16, timeout=60)
    await asyncio.gather(*(store._use(lambda *_: together.wait()) for _ in range(16)))


def test_an_unusable_storage_is_named_before_anything_is_queued(client, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(batchmill.QueueUnavailable, match="cannot use the storage"):
        use_storage(client, str(tmp_path / "file"))


async def test_a_storage_whose_back_end_is_missing_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with pytest.raises(StorageUnavailable, match="the `azure` extra"):
        await ObjectStore("az://container/mill", "batch").purge()


def test_a_folder_goes_even_if_a_router_is_removing_it_too(client, tmp_path, monkeypatch):
    use_storage(client, str(storage := tmp_path / "storage"))
    batch, rmtree = client.submit(numbered(3), model="m"), shutil.rmtree

    def outrun(folder):
        if any(Path(folder).iterdir()):
            raise FileNotFoundError
        rmtree(folder)

    monkeypatch.setattr(shutil, "rmtree", outrun)
    batch.delete()
    assert list(storage.iterdir()) == []
