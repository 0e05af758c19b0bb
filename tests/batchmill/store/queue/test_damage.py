"""A damaged object costs only the rows that it held, and says so."""

import json
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

import batchmill
from batchmill.follow import ResultPage
from batchmill.protocol import Refusal, record_for
from batchmill.store import Cursor, leases
from batchmill.submit import packing
from batchmill_workers.replica import committer
from tests.support.damage import HARMS, Objects, flipped, without_checksum
from tests.support.queue import json_lines, numbered, row, until, use_storage

ROWS = 40
CASES = [(where, harm) for where in ("folder", "redis") for harm in HARMS]


@pytest.fixture
def stored(rig, client, url, tmp_path, monkeypatch):
    """Gives a batch of four parcels that has not started, and its objects."""
    monkeypatch.setattr(packing, "parcel_rows", lambda left: 10)

    def submit(where="folder"):
        use_storage(client, str(tmp_path / "storage") if where == "folder" else None)
        batch = client.submit(numbered(ROWS))
        return batch, Objects(url, batch.id, tmp_path / "storage")

    return submit


def finish(rig, batch, objects):
    rig.add_replica()
    batch.wait()
    until(objects.all_sealed)


def harm(objects, kind, number, how="flip"):
    objects.harm(kind, number, HARMS[how], random.Random(0))


def outcomes(batch):
    return [(r.custom_id, r.content or r.error.code) for r in batch.results()]


def paged(rig, batch):
    page = ResultPage(rig.connection, Cursor(batch.id), 2 * ROWS)
    rig.thread.run(page.fill())
    assert page.done
    return sorted(record.line for record in page.records)


def expected(lost=(), code=None):
    return [(f"r{n}", code if n in lost else f"row {n}") for n in range(ROWS)]


def total(batch):
    return sum((result.usage for result in batch.results()), batchmill.Usage())


@pytest.mark.parametrize(("where", "how"), CASES)
def test_damaged_rows_end_with_an_error_that_names_them(rig, stored, cli, url, where, how):
    batch, objects = stored(where)
    lost = {each.index for each in objects.rows_in(1)}
    harm(objects, "rows", 1, how)
    finish(rig, batch, objects)
    assert outcomes(batch) == expected(lost, "row_damaged")
    first = next(result for result in batch.results() if result.error)
    assert first.error.message.startswith(f"line {first.line}: the stored row is damaged")
    status = batch.status()
    assert (status.succeeded, status.failed, status.usage) == (30, 10, total(batch))

    batch.retry()
    assert outcomes(batch) == expected(lost, "row_damaged")
    verified = cli("verify", batch.id, "--json", "--redis", url)
    assert (verified.exit_code, json.loads(verified.stdout)["damaged_rows"]) == (3, 10)


@pytest.mark.parametrize(("where", "how"), CASES)
def test_sound_results_are_written_and_retry_reruns_the_damaged(
    rig, client, stored, cli, url, where, how
):
    batch, objects = stored(where)
    finish(rig, batch, objects)
    before, whole = list(batch.results()), total(batch)
    lost = {each.index for each in objects.rows_in(2)}
    harm(objects, "results", 2, how)

    assert outcomes(batch) == expected(lost, "result_damaged")
    assert paged(rig, batch) == list(range(1, ROWS + 1))
    assert "rows_damaged" in cli("results", batch.id, "-o", "out.jsonl", "--redis", url).output
    written = json_lines(Path("out.jsonl").read_text())
    assert [line["response"]["status_code"] for line in written] == [
        500 if n in lost else 200 for n in range(ROWS)
    ]
    verified = cli("verify", batch.id, "--redis", url)
    assert verified.exit_code == 3
    assert "results-2 is" in verified.stdout and "10 are lost" in verified.stdout

    batch.retry()
    assert outcomes(batch) == expected()
    assert [a == b for a, b in zip(before, batch.results(), strict=True)] == [
        n not in lost for n in range(ROWS)
    ]
    status = batch.status()
    assert (status.succeeded, status.failed, status.usage) == (ROWS, 0, whole)
    assert client.usage(by=[])[0].usage == status.usage + status.replaced_usage
    until(objects.all_sealed)
    assert cli("verify", batch.id, "--redis", url).exit_code == 0


@pytest.mark.parametrize("where", ["folder", "redis"])
def test_results_outlive_their_damaged_rows(rig, stored, where):
    batch, objects = stored(where)
    finish(rig, batch, objects)
    harm(objects, "rows", 0, "remove")
    harm(objects, "ids", 0, "remove")
    batch.retry()
    assert outcomes(batch) == expected()
    assert paged(rig, batch) == list(range(1, ROWS + 1))


@pytest.mark.parametrize("kinds", [["rows"], ["rows", "results"]])
def test_rows_whose_ids_are_lost_too_still_end_once_each(rig, stored, kinds):
    batch, objects = stored()
    lost = {each.index for each in objects.rows_in(3)}
    harm(objects, "ids", 0)
    if "results" in kinds:
        finish(rig, batch, objects)
    for kind in kinds:
        harm(objects, kind, 3)
    finish(rig, batch, objects)
    assert outcomes(batch) == [
        (f"row-{n + 1}", "row_damaged") if n in lost else (f"r{n}", f"row {n}") for n in range(ROWS)
    ]


def test_a_cancelled_batch_names_its_damaged_rows(stored):
    batch, objects = stored()
    harm(objects, "rows", 1)
    batch.cancel()
    assert outcomes(batch) == expected(range(ROWS), "batch_cancelled")


@pytest.mark.parametrize(("kept", "code"), [(0, "result_damaged"), (committer.KEPT_BYTES, None)])
def test_a_result_damaged_before_its_parcel_is_sealed_costs_one_row_unless_its_replica_has_it(
    rig, client, url, tmp_path, monkeypatch, kept, code
):
    monkeypatch.setattr(committer, "KEPT_BYTES", kept)
    monkeypatch.setattr(packing, "SPREAD", 1)
    batch = client.submit([row("a"), row(f"hold {tmp_path}/go")])
    objects, staged = Objects(url, batch.id, None), f"batchmill:staged:{batch.id}:0"
    rig.add_replica()
    record = until(lambda: objects.redis.lindex(staged, 0))
    objects.redis.lset(staged, 0, flipped(record, 8 * len(record) // 2))
    (tmp_path / "go").touch()
    batch.wait()
    until(objects.all_sealed)
    assert [r.error and r.error.code for r in batch.results()] == [code, None]
    batch.retry()
    assert next(batch.results()).content == "a"
    assert (batch.status().succeeded, batch.status().usage) == (2, total(batch))


def test_verify_tells_of_objects_with_no_checksum_and_of_totals_that_differ(
    rig, stored, cli, url, raw
):
    batch, objects = stored()
    objects.harm("rows", 0, without_checksum, None)
    finish(rig, batch, objects)
    assert outcomes(batch) == expected()
    verified = cli("verify", batch.id, "--redis", url)
    assert verified.exit_code == 0 and "10 rows have no checksum" in verified.stdout

    raw.hincrby(f"batchmill:batch:{batch.id}", "completion_tokens", 1)
    assert "completion_tokens, and not" in cli("verify", batch.id, "--redis", url).stdout
    harm(objects, "ids", 0)
    assert "so no row is lost" in cli("verify", batch.id, "--redis", url).stdout
    with pytest.raises(batchmill.BatchNotFound):
        cli("verify", "batch_none", "--redis", url)


@pytest.mark.parametrize(("where", "how"), CASES)
def test_verify_finds_damaged_ids(stored, cli, url, where, how):
    batch, objects = stored(where)
    harm(objects, "ids", 0, how)
    assert "so no row is lost" in cli("verify", batch.id, "--redis", url).stdout


def test_a_parcel_too_large_to_seal_keeps_its_results(served, raw, monkeypatch):
    monkeypatch.setattr(packing, "SPREAD", 1)
    monkeypatch.setattr(leases, "MAX_VALUE_BYTES", 2000)
    texts = [random.Random(n).randbytes(150).hex() for n in range(20)]
    batch = served.submit([*map(row, texts), row("long " * 1000)])
    until(lambda: batch.status().done and not raw.exists("batchmill:leases"))
    assert [r.content or r.error.code for r in batch.results()] == [*texts, "result_too_large"]
    batch.retry(overrides={"max_tokens": 1})
    assert [r.content for r in batch.results()] == [*texts, "long"]


def test_an_object_that_cannot_be_read_beside_others_that_can_is_damaged(rig, stored):
    batch, objects = stored()
    finish(rig, batch, objects)
    lost = {each.index for each in objects.rows_in(0)}
    for path in (objects.folder / batch.id).glob("results-0-*"):
        path.unlink()
        path.mkdir()
    assert outcomes(batch) == expected(lost, "result_damaged")
    for path in (objects.folder / batch.id).iterdir():
        if path.is_file():
            path.unlink()
            path.mkdir()
    with pytest.raises(batchmill.QueueUnavailable, match="cannot use the storage"):
        outcomes(batch)


def test_a_mount_that_goes_while_rows_run_fails_none(rig, client, raw, tmp_path):
    mount = tmp_path / "mount"
    use_storage(client, str(mount))
    batch = client.submit([row(f"hold {tmp_path}/go")])
    engine = rig.engines[rig.add_replica()]
    until(lambda: engine.running)
    mount.rename(tmp_path / "away")
    mount.mkdir()
    (tmp_path / "go").touch()
    batch.wait()
    until(lambda: not any(worker._leased for worker in rig.workers.values()))
    mount.rmdir()  # nothing was written under the mount point
    (tmp_path / "away").rename(mount)
    assert [result.error for result in batch.results()] == [None]


def test_a_retry_recounts_the_earlier_answers_that_went_with_damaged_rows(rig, client, url):
    batch = client.submit(numbered(ROWS, max_tokens=1))
    objects, replica = Objects(url, batch.id, None), rig.add_replica()
    batch.wait()
    until(objects.all_sealed)
    rig.stop_replica(replica)
    batch.retry(flags=["truncated"], overrides={"max_tokens": 20})
    harm(objects, "rows", 0)
    finish(rig, batch, objects)
    batch.retry()
    status = batch.wait()
    assert (status.usage, status.flags) == (total(batch), {})


def test_a_lost_refusal_does_not_promise_that_retry_mends_it(client, url):
    batch = client.submit([{"messages": 1}], model="m")
    harm(Objects(url, batch.id, None), "results", 0)
    assert next(batch.results()).error.message.endswith("submit the row again")


def test_large_staged_results_are_read_a_part_at_a_time(rig, client, monkeypatch):
    monkeypatch.setattr(packing, "SPREAD", 1)
    batch = client.submit(numbered(8))
    (parcel,) = rig.claim("replica", 64)
    for slot, each in list(rig.thread.run(parcel.undone()).items())[:7]:
        large = replace(record_for(each, Refusal("no"), 1), metadata=b'"%b"' % (b"x" * (3 << 20)))
        pending = leases.PendingResult(parcel.lease, slot, large)
        rig.thread.run(leases.commit(rig.connection, "m", [pending]))
    first = rig.connection.run("parcels", batch=batch.id, parcels=[0], with_rows=False, seen={})
    assert len(rig.thread.run(first)[2][0][4]) == 3
    batch.cancel()
    assert [r.error.code for r in batch.results()] == ["invalid_request"] * 7 + ["batch_cancelled"]
