"""A ticket becomes a batch once, whichever validator dies or stalls."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from batchmill.protocol.errors import QueueUnavailable
from batchmill.protocol.requests.rows import CHAT_URL
from batchmill.store import BatchRequest, StagedBatch, batches, delete_due, files, tickets
from batchmill_router.intake import validation
from batchmill_router.intake.children import Children
from batchmill_router.intake.validation import Validator
from tests.support.http import batch_when, create, ended, jsonl, line, upload
from tests.support.queue import leftover_keys, until, use_storage

ROWS = 2000


async def open_ticket(connection):
    async with files.Upload(connection, batches.new_id("file-"), "ada") as file:
        await file.write(jsonl(line(f"r{n}", model="m") for n in range(ROWS)))
        await file.finish("in.jsonl", None)
    request = BatchRequest(input_file_id=file.id, endpoint=CHAT_URL, completion_window="1h")
    options = {"key": None, "window_seconds": 3600, "keep_seconds": None}
    return file.id, (await tickets.create(connection, "ada", request, **options)).id


async def validate(connection, raw):
    running = [asyncio.create_task(Validator(connection, Children()).run()) for _ in range(2)]
    await asyncio.to_thread(until, lambda: not raw.exists("batchmill:validating"))
    for task in running:
        task.cancel()
    await asyncio.wait(running)


@asynccontextmanager
async def stalled_before_publishing(connection, monkeypatch):
    """A validator whose lease is over. It goes on after the block, and must fail."""
    publish, arrived, go_on = StagedBatch.publish_parcels, asyncio.Event(), asyncio.Event()

    async def stall(staged, *arguments):
        monkeypatch.setattr(StagedBatch, "publish_parcels", publish)
        arrived.set()
        await go_on.wait()
        return await publish(staged, *arguments)

    monkeypatch.setattr(StagedBatch, "publish_parcels", stall)
    claim = await tickets.claim(connection, 0)
    old = asyncio.create_task(
        validation.submit(connection.fenced(claim.batch, claim.token), claim, Children())
    )
    await arrived.wait()
    yield
    go_on.set()
    with pytest.raises(QueueUnavailable, match="FENCED"):
        await old


async def test_a_stalled_validator_is_replaced_and_can_do_no_harm(connection, raw, monkeypatch):
    file, batch = await open_ticket(connection)
    async with stalled_before_publishing(connection, monkeypatch):
        await files.delete(connection, file)  # its bytes stay until they have been read
        await validate(connection, raw)
    found = await batches.describe_one(connection, batch)
    assert (found.state, found.total) == ("running", ROWS)
    assert found.deadline == found.from_file.expires
    assert raw.hgetall("batchmill:backlog") == {"m": str(ROWS)}


async def test_a_validator_that_died_after_publishing_leaves_one_batch(connection, raw):
    _, batch = await open_ticket(connection)
    await validation.submit(connection, await tickets.claim(connection, 0), Children())
    await validate(connection, raw)
    assert raw.hget(f"batchmill:ticket:{batch}", "state") == "accepted"
    assert raw.hgetall("batchmill:backlog") == {"m": str(ROWS)}


async def test_a_batch_cancelled_in_validation_never_runs(connection, raw, monkeypatch):
    file, batch = await open_ticket(connection)
    async with stalled_before_publishing(connection, monkeypatch):
        await batches.cancel(connection, batch)
    found = await batches.describe_one(connection, batch)
    assert (found.state, found.has_rows) == ("cancelled", False)
    await files.delete(connection, file)
    await delete_due(connection)
    assert {key.split(":")[1] for key in leftover_keys(raw)} == {
        "ticket",
        "ticket-ages",
        "batches",
        "owned",
        "holdings",
    }


def test_a_storage_fault_is_shown_and_outlasted_or_else_fails_the_batch(
    api, client, tmp_path, monkeypatch
):
    monkeypatch.setattr(validation, "LEASE_SECONDS", 0.1)
    use_storage(client, str(tmp_path))
    file = upload(api, [line("a", model="m")]).id
    request = {"input_file_id": file, "endpoint": CHAT_URL, "completion_window": "24h"}
    (tmp_path / file).rename(tmp_path / "away")
    (error,) = ended(api, api.batches.create(**request)).errors.data
    assert error.code == "queue_unavailable" and "cannot use the storage" in error.message

    monkeypatch.setattr(validation, "MAX_TRIES", 10_000)
    batch = batch_when(api, api.batches.create(**request), lambda now: now.batchmill["waiting"])
    assert batch.status == "validating" and "cannot use the storage" in batch.batchmill["waiting"]
    (tmp_path / "away").rename(tmp_path / file)
    assert batch_when(api, batch, lambda now: now.status == "in_progress").errors is None


def test_a_batch_that_does_not_fit_in_redis_fails_with_that_cause(api, raw, monkeypatch):
    monkeypatch.setattr(validation, "LEASE_SECONDS", 0.1)
    submit = validation.submit

    async def when_full(*arguments):
        raw.config_set("maxmemory", 1)
        return await submit(*arguments)

    monkeypatch.setattr(validation, "submit", when_full)
    try:
        batch = ended(api, create(api, [line("a", model="m")]))
    finally:
        raw.config_set("maxmemory", 0)
    assert batch.status == "failed" and "is full" in batch.errors.data[0].message
