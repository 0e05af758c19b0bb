import asyncio
import random
from datetime import date, datetime, timedelta

import pytest

import batchmill
from batchmill.store import files
from batchmill.submit import packing
from batchmill.transport import http_staging
from batchmill_router.api.routes import queue as queue_routes
from tests.support.damage import HARMS, Objects
from tests.support.http import create, line, sdk
from tests.support.pool import use_children
from tests.support.queue import json_lines, limit, numbered, outcomes, row, until, use_storage


@pytest.mark.parametrize("storage", [False, True])
def test_rows_come_back_once_and_in_order(served, operator, storage, tmp_path, monkeypatch):
    monkeypatch.setattr(http_staging, "PART_BYTES", 2000)
    if storage:
        use_storage(operator, str(tmp_path))
    batch = served.submit(numbered(500, metadata={"big": 2**70, "text": "é\u2028"}))
    results = list(batch.results())
    assert [(r.custom_id, r.content) for r in results] == [
        (f"r{n}", f"row {n}") for n in range(500)
    ]
    assert all(r.metadata == {"big": 2**70, "text": "é\u2028"} for r in results)
    assert sorted(r.line for r in batch.as_completed()) == list(range(1, 501))
    status = batch.wait()
    assert (status.state, status.succeeded, status.models) == ("completed", 500, ("m",))
    assert batch.verify().findings == []


def test_a_bad_row_costs_only_itself_unless_the_submit_is_strict(served):
    rows = [row("fine"), "{broken", row("x", model="nope"), row("x", top_p=7, metadata=[1])]
    results = list(served.submit(rows).results())
    assert [r.error and (r.error.code, r.error.status_code) for r in results] == [
        *(None, ("invalid_json_line", 400)),
        *(("model_not_found", 404), ("invalid_request", 400)),
    ]
    assert (results[3].metadata, results[3].error.param) == ([1], "top_p")
    with pytest.raises(batchmill.InvalidInput, match="3 of 4 rows"):
        served.submit(rows, strict=True)
    with pytest.raises(batchmill.UnknownModel):
        served.submit([row("x")], model="nope")
    assert len(list(served.batches())) == 1


def test_a_table_fills_its_templates(served, tmp_path):
    (table := tmp_path / "in.csv").write_text("id,text\na,mill\nb,weir\n")
    batch = served.submit(table, prompt="Define {{ text }}", id_column="id")
    assert outcomes(batch) == [("a", "Define mill"), ("b", "Define weir")]


def test_identical_rows_share_an_answer(served):
    batch = served.submit([row("same", temperature=0)] * 5)
    assert [r.shared for r in batch.results()] == [False, True, True, True, True]


def test_a_key_gives_the_same_batch_for_the_same_rows_only(client):
    key = "a key/with?odd=parts&é"
    first = client.submit(numbered(3), model="m", key=key)
    assert client.submit(numbered(3), model="m", key=key).id == first.id
    with pytest.raises(batchmill.KeyConflict, match=first.id):
        client.submit(numbered(4), model="m", key=key)
    assert [status.id for status in client.batches(key=key, owner="default")] == [first.id]


def test_results_come_while_it_runs_and_a_cancel_keeps_them(served, tmp_path):
    batch = served.submit([row("quick"), row(f"hold {tmp_path}/go")])
    assert next(batch.as_completed()).content == "quick"
    assert [r.content for r in batch.results(wait=False)] == ["quick"]
    with pytest.raises(TimeoutError):
        batch.wait(0.05)
    assert batch.cancel().cancelled == 1
    assert [r.content or r.error.code for r in batch.results()] == ["quick", "batch_cancelled"]
    (tmp_path / "go").touch()
    batch.retry()
    assert batch.wait().succeeded == 2


def test_a_retry_reruns_flagged_rows_with_its_overrides(served):
    batch = served.submit([row("one two three four", max_tokens=2), row("a")])
    assert batch.wait().flags == {"truncated": 1}
    for wrong in ({"flags": ["nope"]}, {"overrides": {"model": 7}}, {"overrides": {"top_p": 7}}):
        with pytest.raises(batchmill.InvalidInput):
            batch.retry(**wrong)
    batch.retry(flags="truncated", overrides={"max_tokens": 9})
    assert [(r.content, r.attempts) for r in batch.results()] == [
        ("one two three four", 2),
        ("a", 1),
    ]


def test_a_deadline_expires_what_is_unfinished(client):
    assert client.submit([row("x")], model="m", deadline=0.05).wait().state == "expired"


def test_a_deleted_batch_is_gone_and_its_tokens_stay(served):
    batch = served.submit(numbered(2), owner="ann")
    used = batch.wait().usage
    batch.delete()
    for gone in (batch, served.batch("../usage"), served.batch("")):
        for call in (gone.status, gone.delete, gone.cancel, gone.pause, gone.retry, gone.wait):
            with pytest.raises(batchmill.BatchNotFound):
                call()
        with pytest.raises(batchmill.BatchNotFound):
            list(gone.results())
    (entry,) = served.usage(since=datetime.now() - timedelta(2))
    assert (entry.owner, entry.model, entry.succeeded, entry.usage) == ("ann", "m", 2, used)
    assert served.usage(by=())[0].owner is None
    assert served.usage(since=date.today() + timedelta(2)) == []


def test_generate_leaves_nothing_behind(served, raw):
    assert served.generate(row("hi")).content == "hi"
    with pytest.raises(batchmill.RowFailed, match="top_p"):
        served.generate(row("x", top_p=7))
    assert raw.keys("batchmill:batch:*") == []


async def test_the_async_client_does_the_same(served):
    async def rows():
        for each in numbered(3):
            yield each

    async with batchmill.AsyncClient() as client:
        batch = await client.submit(rows())
        assert [r.content async for r in batch.results()] == ["row 0", "row 1", "row 2"]
        answers = await asyncio.gather(*(client.generate(row(str(n))) for n in range(30)))
        assert [each.content for each in answers] == list(map(str, range(30)))
        assert "".join([d.content or "" async for d in client.stream(row("a b"))]) == "a b"


def test_a_paused_batch_leaves_the_backlog_and_waits_for_resume(rig, client):
    batch, other = client.submit(numbered(3)), client.submit(numbered(1))
    status = batch.pause()
    assert (status.state, status.pending) == ("paused", 3) and "resume" in status.waiting
    rig.add_replica()
    other.wait()
    assert batch.pause().succeeded == 0
    assert client._thread.run(client._transport.fleet())[0].backlog == 0
    assert batch.resume().state != "paused"
    assert batch.wait().succeeded == 3
    with pytest.raises(batchmill.InvalidInput, match="it is completed"):
        batch.pause()


def test_a_change_of_priority_changes_who_is_next(rig, client):
    first, second = client.submit(numbered(1), priority=5), client.submit(numbered(1))
    assert second.set_priority(6).priority == 6
    assert [p.lease.batch for p in rig.claim("idle", 2)] == [second.id, first.id]
    with pytest.raises(batchmill.InvalidInput, match="whole number"):
        first.set_priority(10**7)


def test_a_list_is_filtered_by_all_that_is_given(rig, client):
    def ids(**wanted):
        return [status.id for status in client.batches(**wanted)]

    old = client.submit([row("x")], model="alias", owner="ann", key="k").cancel().id
    new = client.submit([row("x")], model="m", key="k").id
    assert ids() == ids(key="k") == ids(model="m") == [new, old]
    assert ids(owner="ann") == ids(model="alias") == ids(state="cancelled") == [old]
    assert ids(owner="ann", state="queued") == ids(key="other") == []
    with pytest.raises(batchmill.InvalidInput, match="not one of"):
        ids(state="done")


def test_a_batch_from_a_file_shows_while_it_validates_and_if_that_fails(
    served, base_url, monkeypatch
):
    content, may_read = files.content, []

    async def held(*arguments):
        while not may_read:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        async for chunk in content(*arguments):
            yield chunk

    monkeypatch.setattr(files, "content", held)
    with sdk(base_url, "secret") as api:
        good, bad = (served.batch(create(api, rows).id) for rows in ([line("a")], ["oops"]))
        assert [(s.id, s.state) for s in served.batches()] == [
            *((bad.id, "validating"), (good.id, "validating"))
        ]
        assert list(good.results(wait=False)) == []
        may_read.append(True)
        assert outcomes(good) == [("a", "hello")]
        assert bad.wait().error.startswith("line 1: ")
        assert [s.state for s in served.batches(owner="default")] == ["failed", "completed"]
        assert list(bad.results()) == []
        bad.delete()
        assert [s.id for s in served.batches()] == [good.id]
        for file in api.files.list(purpose="batch"):
            api.files.delete(file.id)


def test_damage_costs_only_the_rows_that_it_touches(served, url, tmp_path):
    batch = served.submit(numbered(100))
    batch.wait()
    objects = Objects(url, batch.id, tmp_path)
    until(objects.all_sealed)
    lost = {each.custom_id for each in objects.rows_in(0)}
    objects.harm("results", 0, HARMS["flip"], random.Random(0))
    results = list(batch.results())
    assert len(results) == 100 and {r.custom_id for r in results if r.error} == lost


@pytest.mark.parametrize("quota", [{"max_pending_rows": 150}, {"max_stored_bytes": 10_000}])
def test_a_submit_past_a_quota_is_refused_whole_with_the_cause(client, url, raw, quota):
    limit(url, ann=quota)
    first = client.submit(numbered(100), model="m", owner="ann", key="k")
    with pytest.raises(batchmill.QuotaExceeded, match=next(iter(quota))):
        client.submit(numbered(100), model="m", owner="ann")
    assert raw.keys("batchmill:batch:*") == [f"batchmill:batch:{first.id}"]
    assert client.submit(numbered(100), model="m", owner="ann", key="k").id == first.id
    client.submit(numbered(100), model="m", owner="bob")
    first.delete()
    client.submit(numbered(100), model="m", owner="ann")


def test_a_batch_that_can_never_fit_is_told_so_with_its_rows(client, url):
    limit(url, default={"max_pending_rows": 500})
    with pytest.raises(batchmill.QuotaExceeded, match=r"600 rows.* 500, so it can never fit"):
        client.submit(numbered(600), model="m")


def test_a_retry_whose_overrides_would_pass_the_quota_is_refused_whole(served, url):
    limit(url, default={"max_stored_bytes": 200_000})
    batch = served.submit(numbered(200))
    before, large = batch.wait(), {"user": "x" * 20_000}
    with pytest.raises(batchmill.QuotaExceeded, match="max_stored_bytes"):
        batch.retry(where=[], overrides=large)
    assert batch.status() == before
    for rerun in ("row 100", "row 101", "row 102"):
        batch.retry(text=rerun, overrides=large)
        assert batch.wait().succeeded == 200
    with pytest.raises(batchmill.QuotaExceeded, match="max_stored_bytes"):  # those count now
        batch.retry(text="row 103", overrides={"user": "x" * 70_000})


def test_answers_that_go_far_past_the_stored_bytes_make_their_batch_wait(served, url):
    limit(url, default={"max_stored_bytes": 100_000})
    batch = served.submit(numbered(1000))
    until(lambda: "delete batches, files or" in (batch.status().waiting or ""))
    assert batch.status().pending > 300
    assert served.generate(row("x"), owner="bob").content == "x"
    limit(url, default={"max_stored_bytes": None})
    assert batch.wait().succeeded == 1000


def test_past_the_days_tokens_accepted_rows_wait_and_say_why(rig, client, url):
    limit(url, default={"tokens_per_day": 100})
    batch = client.submit(numbered(400))
    rig.add_replica()
    until(lambda: "tokens_per_day" in (batch.status().waiting or ""))
    assert batch.status().state == "running" and batch.status().pending > 200
    for refused in (lambda: client.submit([row("x")]), lambda: list(client.stream(row("x")))):
        with pytest.raises(batchmill.QuotaExceeded, match="tokens_per_day"):
            refused()
    assert client.generate(row("x"), owner="bob").content == "x"
    limit(url, default={"tokens_per_day": 10**6})
    assert batch.wait().succeeded == 400


@pytest.mark.parametrize("reply_bytes", [1, queue_routes.REPLY_BYTES])
def test_an_export_with_reads_under_way_has_each_row_once_however_little_a_reply_holds(
    served, monkeypatch, tmp_path, reply_bytes
):
    monkeypatch.setattr(packing, "PARCEL_ROWS", 1)
    monkeypatch.setattr(queue_routes, "REPLY_BYTES", reply_bytes)
    batch = served.submit(numbered(300))
    batch.wait()
    answers = use_children(monkeypatch)
    assert batch.write(tmp_path / "out.jsonl").rows == 300
    lines = json_lines((tmp_path / "out.jsonl").read_text())
    assert [each["custom_id"] for each in lines] == [f"r{n}" for n in range(300)]
    assert answers
