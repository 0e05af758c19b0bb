import errno
import json

import pytest

import batchmill
from batchmill import Usage
from batchmill.protocol import RowFilter
from batchmill.protocol.errors import Refusal
from batchmill.protocol.stored import record_for
from batchmill.store import fleet, leases, ledger, retries, storage
from batchmill.store.queue.leases import PendingResult
from tests.support.queue import command, numbered, row, until, use_storage
from tests.support.store import answer, claim, fresh, queued, retry, status, stream_of

COUNTING = row("count to the seed", seed=2, n=3, max_tokens=4)  # 2, 3 and 4 words, then an EOS


def total(results):
    return sum((result.usage for result in results), batchmill.Usage())


def test_only_flagged_choices_run_again_and_every_token_is_accounted_for(rig, client):
    engine = rig.engines[rig.add_replica()]
    batch = client.submit([COUNTING, row("whole"), row("a b c d e f", max_tokens=2)])
    before = list(batch.results())
    assert [choice.flags for choice in before[0].choices] == [(), (), ("truncated",)]

    assert batch.retry(flags=["truncated"], overrides={"max_tokens": 50}).total == 3
    counted, whole, longer = after = list(batch.results())
    assert engine.sequences == 5 + 2
    assert counted.choices[:2] == before[0].choices[:2]
    assert (counted.choices[2].index, counted.choices[2].content) == (2, "one one one one")
    assert counted.usage.completion_tokens == counted.body["usage"]["completion_tokens"] == 12
    assert (whole, longer.content, longer.attempts) == (before[1], "a b c d e f", 2)

    status = batch.status()
    assert (status.flags, status.usage) == ({}, total(after))
    assert status.replaced_usage.completion_tokens == 4 + 2
    assert client.usage(by=[])[0].usage == status.usage + status.replaced_usage


def test_failed_rows_run_again_but_malformed_ones_cannot(served, url):
    batch = served.submit([row("fine"), row("mend me", stop_token_ids=[10**8]), "{oops"])
    fine = next(batch.results())
    batch.wait()
    done = command(
        "retry", batch.id, "--set", "stop_token_ids=[]", "--wait", "--json", "--redis", url
    )
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (3, 1)
    first, second, third = batch.results()
    assert (first, second.content, third.error.code) == (fine, "mend me", "invalid_json_line")


def test_a_retry_that_is_refused_keeps_the_earlier_answer(served, url):
    batch = served.submit([row("a b c", max_tokens=1)])
    before = batch.wait()
    batch.retry(flags=["truncated"], overrides={"stop_token_ids": [10**8]})
    assert [result.content for result in batch.results()] == ["a"]
    assert (
        "stop_token_ids"
        in json.loads(command("results", batch.id, "--redis", url).stdout)["batchmill"][
            "retry_error"
        ]
    )
    assert batch.status().usage == before.usage == served.usage(by=[])[0].usage


def test_a_cancelled_retry_keeps_the_earlier_answers(rig, client):
    replica = rig.add_replica()
    batch = client.submit(numbered(100, max_tokens=1))
    before = list(batch.results())
    rig.stop_replica(replica)
    assert batch.retry(flags=["truncated"]).pending == 100
    status = batch.cancel()
    assert (status.succeeded, status.cancelled, status.usage) == (100, 0, total(before))
    assert list(batch.results()) == before


def test_a_retry_resumes_a_cancelled_batch(rig, client, tmp_path):
    engine = rig.engines[rig.add_replica()]
    batch = client.submit([row("quick"), *[row(f"hold {tmp_path}/go")] * 200])
    until(lambda: batch.status().succeeded)
    with pytest.raises(batchmill.InvalidInput, match="still running"):
        batch.retry()
    batch.cancel()
    batch.retry(overrides={"max_tokens": 1})
    (tmp_path / "go").touch()
    assert [result.content for result in batch.results()] == ["quick"] + ["hold"] * 200
    until(lambda: engine.running == 0)


@pytest.fixture
def cut_short(served, monkeypatch):
    """A batch whose retry was left half way by its caller."""
    batch = served.submit(numbered(640, max_tokens=1))
    batch.wait()
    reopened = retries._reopened
    with monkeypatch.context() as broken:
        broken.setattr(
            retries,
            "_reopened",
            lambda row, *rest: reopened(row, *rest) if row.index < 256 else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            batch.retry(flags=["truncated"], overrides={"max_tokens": 9})
    assert batch.status().retrying and 0 < batch.status().pending <= 256
    return batch


def test_a_router_finishes_a_retry_whose_caller_has_gone(cut_short, raw):
    raw.zadd("batchmill:retrying", {cut_short.id: 0})  # its lease runs out
    cut_short.wait()
    assert [result.content for result in cut_short.results()] == [f"row {n}" for n in range(640)]


def test_a_plain_retry_first_finishes_one_that_was_interrupted(cut_short):
    cut_short.retry()
    found = [(result.content, result.attempts) for result in cut_short.results()]
    assert found == [(f"row {n}", 2) for n in range(640)]


def test_another_retry_does_not_take_the_rows_of_one_that_was_interrupted(cut_short):
    with pytest.raises(batchmill.InvalidInput, match="still running"):
        cut_short.retry(text="row 1", overrides={"max_tokens": 1})
    assert len(list(cut_short.results(wait=False, text="row"))) == 640 - cut_short.status().pending
    cut_short.retry(flags=["truncated"], overrides={"max_tokens": 9})
    assert [r.content for r in cut_short.results(text="row")] == [f"row {n}" for n in range(640)]


def test_a_retry_that_fills_the_disk_half_way_goes_on_once_there_is_room(
    served, tmp_path, monkeypatch
):
    monkeypatch.setattr(retries, "LEASE_SECONDS", 0.2)
    use_storage(served, str(tmp_path))
    batch = served.submit(numbered(640, max_tokens=1))
    batch.wait()
    write = storage._write

    def nearly_full(files, folder, name, *rest):
        if name.startswith("rows-") and int(name.split("-")[1]) > 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(files, folder, name, *rest)

    with monkeypatch.context() as full:
        full.setattr(storage, "_write", nearly_full)
        with pytest.raises(batchmill.QueueUnavailable, match=r"No space.*is stored"):
            batch.retry(flags=["truncated"], overrides={"max_tokens": 9})
        assert "No space" in batch.status().waiting
    batch.wait()
    found = [(result.content, result.attempts) for result in batch.results()]
    assert found == [(f"row {n}", 2) for n in range(640)]
    assert batch.verify().findings == []


def test_a_retry_that_a_full_redis_refuses_leaves_the_batch_as_it_was(served, raw):
    batch = served.submit(numbered(3, max_tokens=1))
    before = batch.wait()
    raw.config_set("maxmemory", 1)
    try:
        with pytest.raises(batchmill.QueueUnavailable, match="is full"):
            batch.retry(flags=["truncated"])
    finally:
        raw.config_set("maxmemory", 0)
    assert batch.status() == before


def test_a_delete_during_a_retry_leaves_no_object(served, url, tmp_path, monkeypatch):
    use_storage(served, str(tmp_path))
    batch = served.submit(numbered(1, max_tokens=1))
    batch.wait()

    def delete_then_choose(*_):
        with batchmill.Client(url) as other:
            other.batch(batch.id).delete()
        return ()

    monkeypatch.setattr(RowFilter, "choices_in", delete_then_choose)
    with pytest.raises(batchmill.BatchNotFound):
        batch.retry(flags=["truncated"])
    until(lambda: list(tmp_path.iterdir()) == [])


async def test_a_reopened_parcel_keeps_its_other_results_and_counts_add_up(store):
    batch = await queued(store, [2, 2])
    sealed, still_open = await claim(store)
    body = {"choices": [{"index": 0, "flags": ["truncated"]}]}
    for parcel in (sealed, still_open):
        failure = record_for((await parcel.undone())[0], Refusal("no"), 1)
        await leases.commit(store, "m", [PendingResult(parcel.lease, 0, failure)])
        await answer(store, parcel, [1], body)
    await leases.seal(store, sealed)

    for wanted, done in ((["failed"], "01"), (["truncated"], "00")):
        await retry(store, batch, wanted)
        assert (await fleet.read(store)).backlog == {"m": 2 * done.count("0")}
        parcels = await claim(store)
        assert [parcel.done for parcel in parcels] == [done, done]
        for parcel in parcels:
            await answer(store, parcel, text=body)
            assert await leases.seal(store, parcel)
    now = await status(store, batch)
    assert (now.state, now.succeeded, now.failed, now.flags) == (
        "completed",
        4,
        0,
        {"truncated": 4},
    )
    assert now.usage == now.replaced_usage == Usage(40, 16, 20, 8)
    assert (await ledger.totals(store, [], None))[0].usage == now.usage + now.replaced_usage
    records = await fresh(stream_of(store, batch))
    assert sorted((r.index, r.attempts) for r in records) == [(0, 3), (1, 2), (2, 3), (3, 2)]
