"""Work whose cost an owner chooses is done in a capped child, which ends with a cancel."""

import asyncio
import csv
import io
import shutil
import time
import tracemalloc

import httpx
import openai
import psutil
import pytest

import batchmill
from batchmill.protocol import CHAT_URL, InvalidInput
from batchmill_router.intake import children
from tests.support.http import ADA, batch_when, create, ended, line, unread, upload
from tests.support.queue import json_lines, limit, numbered, row, until

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ n }}"


def running(module):
    found = psutil.Process().children()
    return [p for p in found if p.status() != "zombie" and module in " ".join(p.cmdline())]


def of_table(api, content, **extra):
    asked = {"input_file_id": upload(api, content, "in.csv").id, "completion_window": "1h"}
    return api.batches.create(**asked, endpoint=CHAT_URL, extra_body=extra | {"model": "m"})


def test_cancelling_a_batch_ends_the_child_that_reads_its_file(served):
    looping = [of_table(served, b"n\n" + b"1\n" * 9999, prompt=LOOPS) for _ in range(2)]
    until(lambda: len(running("intake.reading")) == 2)
    busy, following = running("intake.reading"), create(served, [line("a")])
    for batch in looping:
        served.batches.cancel(batch.id)
    assert ended(served, following).status == "completed"
    until(lambda: not any(child.is_running() for child in busy))


def test_a_row_that_a_template_makes_huge_is_never_in_the_apis_memory(api, base_url):
    huge = '{{ "\N{GRINNING FACE}" * 8000000 }}{{ n }}'
    tracemalloc.start()
    try:
        batch = of_table(api, b"n\n1\n", prompt=huge)
        assert batch_when(api, batch, lambda now: now.status != "validating").request_counts.total
        asked = {"input_file_id": batch.input_file_id, "prompt": huge}
        checked = httpx.post(f"{base_url}/batches/check", json=asked, headers=ADA, timeout=60)
        assert "too large to check beforehand" in checked.json()["error"]["message"]
        api.batches.cancel(batch.id)
        assert api.files.content(ended(api, batch).error_file_id).text
        assert tracemalloc.get_traced_memory()[1] < 32_000_000  # the size of the row
    finally:
        tracemalloc.stop()


def test_a_table_of_too_many_columns_is_refused_by_name(served, base_url):
    rows = [row("x", metadata={f"{n}-{key}": 1 for key in range(10)}) for n in range(1100)]
    with batchmill.Client(base_url, api_key="ada-secret") as client:
        file = ended(served, client.submit(rows)).output_file_id
    with pytest.raises(openai.BadRequestError, match="over 10,000 columns"):
        served.files.content(file, extra_query={"format": "parquet"})
    assert len(json_lines(served.files.content(file).text)) == 1100


def test_a_download_whose_caller_leaves_ends_its_child(served, base_url):
    batch = ended(served, create(served, [line("a")]))
    with unread(base_url, f"batches/{batch.id}/content?format=parquet"):
        (child,) = until(lambda: running("intake.exporting"))
        child.suspend()
    until(lambda: not child.is_running())


def test_a_download_is_filtered_and_named_after_its_file(served, base_url):
    lines = [line("cut", "one two three", max_tokens=1), line("whole"), line("bad", size=1)]
    file = upload(served, lines, 'my "réviews".jsonl').id
    batch = served.batches.create(input_file_id=file, endpoint=CHAT_URL, completion_window="1h")

    def got(**query):
        path = f"{base_url}/batches/{ended(served, batch).id}/content"
        reply = httpx.get(path, params=query | {"format": "csv"}, headers=ADA, timeout=60)
        return reply, list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"))))

    reply, rows = got()
    assert [each["custom_id"] for each in rows] == ["cut", "whole", "bad"]
    assert reply.headers["content-disposition"].endswith("r%C3%A9views%2522-results.csv")
    (only,) = got(where=["state:succeeded", "flag:truncated"], text="TWO", raw=True)[1]
    assert (only["custom_id"], only["raw"]) == ("cut", "one")


def test_a_repeated_id_in_a_table_fails_only_its_row(served):
    batch = ended(served, of_table(served, b"id,n\na,1\na,2\n", prompt="{{ n }}", id_column="id"))
    (failed,) = json_lines(served.files.content(batch.error_file_id).text)
    assert (batch.status, batch.request_counts.completed) == ("completed", 1)
    assert failed["response"]["body"]["error"]["code"] == "duplicate_custom_id"


def test_a_file_that_can_never_fit_is_told_its_rows(served, url):
    limit(url, ada={"max_pending_rows": 500})
    (error,) = ended(served, create(served, numbered(600))).errors.data
    assert "has 600 rows" in error.message and "can never fit" in error.message


def hoard(link):
    while size := link.recv():
        held = b"x" * size
        link.send(len(held))
    time.sleep(600)


async def test_a_child_has_so_much_memory_and_an_owners_children_together(tmp_path, monkeypatch):
    monkeypatch.setattr(children, "CHILD_BYTES", 1 << 30)
    capped, folder = children.Children(), str(tmp_path)
    async with capped.started("ada", hoard, folder) as child:
        with pytest.raises(InvalidInput, match="1 GiB of memory"):
            await child.ask(1 << 30)
    async with (
        capped.started("ada", hoard, folder) as small,
        capped.started("ada", hoard, folder) as large,
        capped.started("bob", hoard, folder) as his,
    ):
        await asyncio.gather(small.ask(1), large.ask(200 << 20), his.ask(200 << 20))
        monkeypatch.setattr(children, "OWNER_BYTES", small.memory + large.memory - (50 << 20))
        with pytest.raises(InvalidInput, match="memory"):
            await large.ask(0)
        assert [await each.ask(1) for each in (small, his)] == [1, 1]


async def test_what_an_owner_has_left_on_the_scratch_disk_counts_against_its_next_child(tmp_path):
    capped = children.Children()
    with capped.scratch_folder("ada") as kept, capped.scratch_folder("ada") as folder:
        with io.FileIO(f"{kept}/sparse", "w") as file:
            file.truncate(2 * shutil.disk_usage(kept).free)
        async with (
            capped.started("ada", hoard, folder) as hers,
            capped.started("bob", hoard, str(tmp_path)) as his,
        ):
            with pytest.raises(InvalidInput, match="half of the free disk"):
                await hers.ask(0)
            assert await his.ask(1) == 1
