"""A program's batch, whose rows are the calls and steps of the program's rows."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from playwright.sync_api import expect

import batchmill
from tests.support.browser import HOSTILE, PHONE, card, fits, follow, press, shows
from tests.support.queue import row, until

pytestmark = pytest.mark.slow


async def talk(batch, file, then):
    async def found():
        return b'["a hit"]'

    calls = batch.conversation(file.encode(), line=7, file=file)
    history = [{"role": "user", "content": f"{file} {HOSTILE}"}]
    history.append((await calls.call({"messages": history})).message)
    await calls.step("search", b'{"for":"<b>"}', found)
    with suppress(batchmill.RowFailed):
        await calls.call({"messages": [*history, {"role": "user", "content": then}]})
        await calls.call(row("the end"))
    calls.end(failed=then == "raise")


async def program(url, gate):
    async with (
        batchmill.AsyncClient(url) as client,
        client.open_batch(owner="ada", cache="talks") as batch,
    ):
        batch.expect(3)
        await asyncio.gather(talk(batch, "a.csv", "raise"), talk(batch, "b.csv", f"hold {gate}"))


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def running(url, ada, rig, gate):
    """One row has failed, one waits in its second call for the gate, and one has not begun."""
    rig.add_replica()
    with ThreadPoolExecutor() as threads:
        ended = threads.submit(asyncio.run, program(url, gate))
        try:
            yield until(lambda: [b for b in ada.batches() if b.total == 6 and b.program.failed])[0]
        finally:
            gate.touch()
        ended.result()


def test_the_commands_count_its_rows_calls_and_steps(cli, url, running):
    assert cli("status", running.id, "--url", url).stdout.splitlines()[3:6] == [
        "rows     0 of 3 succeeded, 1 failed, 1 under way, 1 not begun",
        "calls    2 of 4 succeeded, 1 failed, 1 pending",
        "steps    2 recorded",
    ]
    header, listed = cli("list", "--url", url).stdout.splitlines()
    start, end = header.index("rows"), header.index("  ETA")
    counts = dict(zip(header[start:end].split(), listed[start:end].split(), strict=True))
    assert counts == {"rows": "3", "succeeded": "0", "failed": "1", "calls": "4", "steps": "2"}


def test_a_call_opens_its_rows_calls_in_order_while_they_are_made(visit, running, gate):
    shows(page := visit("/batches", viewport=PHONE), "33% of 3 rows", "3 calls, 2 steps")
    follow(page, running.id)
    shows(page, "Rows under way1", "Calls done31 failed", "Steps recorded2")
    expect(page.get_by_role("button", name="Rerun")).to_have_count(0)
    follow(page, "1 failed")
    shows(page, "Counts within 1 of 6 calls")
    follow(page, "a.csv:line-7/3")
    titles = page.get_by_role("heading", level=2)
    expect(titles).to_have_text(["Call 1", "Step 2: search", "Call 3"])
    shows(card(page, "Call 1"), f"a.csv {HOSTILE}")
    shows(card(page, "Step 2: search"), '"for": "<b>"', "a hit")
    shows(
        card(page, "Call 3"), "Repeats 2 messages of call 1, and then:userraise", "simulated fault"
    )
    assert fits(page)

    page.get_by_label("File").fill("b.csv")
    page.get_by_label("Line").fill("7")
    press(page, "Go to the row")
    shows(card(page, "Call 3"), "no result yet")
    gate.touch()
    shows(card(page, "Call 4"), "Answerthe end")
    shows(card(page, "Call 3"), "Answerhold")
    follow(card(page, "Call 3"), "In full")
    shows(card(page, "Conversation"), f"b.csv {HOSTILE}")
    follow(page, "7, with all its calls")
    page.get_by_label("Line").fill("8")
    press(page, "Go to the row")
    shows(page, "No call is of this line")
