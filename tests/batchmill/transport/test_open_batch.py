import asyncio

import pytest
from structlog.testing import capture_logs

import batchmill
from batchmill import Progress, RowFailed
from batchmill.cli import progress
from batchmill.store import calls
from tests.support.queue import limit, row


@pytest.fixture
async def opened(client):
    async with batchmill.AsyncClient() as its:
        yield its


async def talk(batch, number, turns=3, **fields):
    """The simulated engine repeats what it is told."""
    conversation, history, said = batch.conversation(b"%d" % number), [], []
    for turn in range(turns):
        history.append({"role": "user", "content": f"row {number} turn {turn}"})
        result = await conversation.call({"messages": history, **fields})
        history.append(result.message)
        said.append((result.content, result.reused))
    conversation.end()
    return said


def spoken(rows, turns=3, reused=False):
    return [[(f"row {n} turn {t}", reused) for t in range(turns)] for n in range(rows)]


async def talk_all(batch, rows, **how):
    return await asyncio.gather(*(talk(batch, number, **how) for number in range(rows)))


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (value := await condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return value


async def test_calls_are_rows_of_one_batch_and_each_goes_where_its_prefix_is(rig, opened):
    replicas = [rig.add_replica(), rig.add_replica()]
    async with opened.open_batch(overrides={"max_tokens": 20}) as batch:
        assert await talk_all(batch, 40) == spoken(40)
    status = await opened.batch(batch.id).status()
    assert (status.state, status.total, status.succeeded) == ("completed", 120, 120)
    assert status.program == Progress(rows=40, begun=40, succeeded=40)
    (entry,) = await opened.usage(by="owner")
    assert entry.usage == status.usage
    for number in range(40):
        its = [sum(f"row {number} turn 0" in p for p in rig.engines[r].prompts) for r in replicas]
        assert sorted(its) == [0, 3]
    ids = [r.custom_id async for r in opened.batch(batch.id).results() if r.line == 7]
    assert ids == ["line-7/1", "line-7/2", "line-7/3"]
    assert (await opened.batch(batch.id).verify()).findings == []
    with pytest.raises(batchmill.InvalidInput, match="run that again"):
        await opened.batch(batch.id).retry()


async def test_a_cache_gives_each_row_its_own_samples_and_steps_again(rig, opened):
    engine, computed = rig.engines[rig.add_replica()], []

    async def program(batch, key):
        async def compute():
            computed.append(key)
            return b"[%d]" % len(computed)

        conversation = batch.conversation(key)
        ids = [(await conversation.call(row("same"))).body["id"] for _ in range(2)]
        value = await conversation.step("look", b'{"q":1}', compute)
        conversation.end()
        return *ids, value

    async def run(*keys):
        async with opened.open_batch(cache="c") as batch:
            found = await asyncio.gather(*(program(batch, key) for key in keys))
        return dict(zip(keys, found, strict=True)), await opened.batch(batch.id).status()

    first, _ = await run(b"a", b"b")
    assert len({part for its in first.values() for part in its}) == 6
    second, status = await run(b"c", b"b", b"a")
    assert second == first | {b"c": second[b"c"]}
    assert (engine.sequences, sorted(computed)) == (6, [b"a", b"b", b"c"])
    assert (status.total, status.steps, status.reused) == (9, 3, 6)
    (entry,) = await opened.usage(by="owner")
    assert (entry.succeeded, entry.shared_usage) == (10, status.shared_usage)
    names = []
    await opened.batch(status.id).write(
        "out.jsonl", reparse=lambda name, row, result: names.append(name) or result
    )
    assert names == ["m"] * 6  # a step has no tokens to parse


async def test_an_answer_that_cannot_differ_serves_any_row_and_comes_from_a_plain_batch(
    rig, opened
):
    engine = rig.engines[rig.add_replica()]
    await (await opened.submit([row("row 0 turn 0", temperature=0)], cache="c")).wait()
    async with opened.open_batch(cache="c") as batch:
        assert await talk(batch, 0, 2, temperature=0) == [
            ("row 0 turn 0", True),
            ("row 0 turn 1", False),
        ]
    assert engine.sequences == 2


async def test_a_row_that_resumes_from_the_cache_waits_as_a_new_one(rig, opened, raw):
    replica = rig.add_replica()
    async with opened.open_batch(cache="c") as batch:
        await talk(batch, 0, turns=1)
    rig.stop_replica(replica)
    async with opened.open_batch(cache="c") as batch:
        talking = asyncio.create_task(talk(batch, 0, turns=2))

        async def queues():
            return raw.keys(f"batchmill:todo:{batch.id}:*") + raw.keys("batchmill:begun:*")

        found = await eventually(queues)
        rig.add_replica()
        await talking
    assert found == [f"batchmill:todo:{batch.id}:m"]


async def test_a_bad_call_costs_only_itself(rig, opened):
    rig.add_replica()
    async with opened.open_batch() as batch:
        conversation = batch.conversation(b"", line=9)
        for request, cause in [
            (row("x", temperature=-1), "line 9: .*temperature"),
            (row("x", model="other"), "no model 'other'"),
            (row("long " * 5000), "context"),
        ]:
            with pytest.raises(RowFailed, match=cause):
                await conversation.call(request)
        assert (await conversation.call(row("fine"))).content == "fine"
        conversation.end()


async def test_a_program_keeps_within_its_owners_pending_rows(url, rig, opened):
    limit(url, default={"max_pending_rows": 5})
    rig.add_replica()
    async with opened.open_batch() as batch:
        assert await talk_all(batch, 12, turns=2) == spoken(12, 2)


async def test_a_cancel_fails_the_calls_and_an_exception_cancels(rig, opened):
    async with opened.open_batch() as batch:
        waiting = asyncio.create_task(talk(batch, 0))
        await eventually(lambda: _total(opened, batch.id))
        await opened.batch(batch.id).cancel()
        with pytest.raises(RowFailed, match="cancelled"):
            await waiting
        assert batch.stopped.code == "batch_cancelled"

    with pytest.raises(KeyError):
        async with opened.open_batch() as batch:
            raise KeyError
    assert (await opened.batch(batch.id).status()).state == "cancelled"


async def test_a_failure_of_the_queue_is_no_error_of_a_call(rig, opened):
    caught = []

    async def program():
        async with opened.open_batch() as batch:
            await opened.batch(batch.id).delete()
            try:
                await talk(batch, 0)
            except Exception as error:
                caught.append(error)

    with pytest.raises(batchmill.BatchNotFound):
        await program()
    assert caught == []


async def test_a_program_takes_over_from_one_that_died_but_not_from_one_that_runs(
    rig, opened, raw, monkeypatch
):
    monkeypatch.setattr(calls, "SUCCEEDED_SECONDS", 30)
    rig.add_replica()
    dead, _ = await opened._transport.open_batch(batchmill.protocol.QueueOptions(cache="c"))
    raw.hset(f"batchmill:batch:{dead}", "heard", 1)
    async with opened.open_batch(cache="c") as one, opened.open_batch(cache="c") as other:
        assert [await talk(one, 0), await talk(other, 1)] == spoken(2)
    assert (await opened.batch(dead).status()).state == "cancelled"


async def test_the_commands_tell_a_programs_rows_from_its_calls(rig, opened, raw, cli):
    rig.add_replica()
    async with opened.open_batch() as batch:
        batch.expect(2)
        await talk(batch, 0)
        watched = opened.batch(batch.id)

        async def has_reported():
            return (await watched.status()).program.succeeded

        await eventually(has_reported)
        with batchmill.Client() as plain, capture_logs() as said:
            next(progress.watching(plain.batch(batch.id), lambda: ""))
    assert (said[0]["done"], said[0]["total"], said[0]["calls"]) == (1, 2, 3)

    raw.hset(f"batchmill:results:{batch.id}", "0", "damaged")
    found = cli("verify", batch.id).stdout
    assert "3 calls and steps" in found and "run the program again" in found
    (lost,) = [result.error.message async for result in watched.results() if result.error]
    assert "retry" not in found + lost


async def _total(client, id):
    return (await client.batch(id).status()).total
