import json
from collections import UserDict

import pyarrow
import pytest

import batchmill
from batchmill.store import all_parcels
from batchmill.submit import chunks
from batchmill.submit.preparing import prepare
from tests.support.files import parquet, save
from tests.support.pool import use_children
from tests.support.queue import numbered, row

BAD = [
    *("", "{", "[" * 200, '{"prompt": "\\ud83d"}', '{"prompt": "a", "seed": NaN}'),
    *(row("a", temprature=1), row("a", custom_id="r1"), row("a", custom_id="line-3")),
]
RECORDS = [{"id": n % 50, "text": f"é{n}" * (n % 9), "of": {"n": n or None}} for n in range(60)]
TEMPLATE = {"prompt": "{{ text }}", "system": "{{ row.of }}", "id_column": "id"}


def lines(rows):
    return "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in rows)


def shards():
    save("a.jsonl", lines([*RECORDS, "[1]", "{"]))
    save("b.jsonl", lines(RECORDS))
    return "?.jsonl"


SOURCES = {
    "requests": lambda: (save("in.jsonl", lines([*numbered(20), *BAD] * 3)), {}),
    "objects": lambda: ([*numbered(20), *BAD, row({1}), row(b"a"), UserDict(row("a"))] * 3, {}),
    "shards": lambda: (shards(), TEMPLATE),
    "csv": lambda: (save("in.csv", "id,text,of\n" + '1,a,b\n2,,\n3,"b\n,",c\n4\n' * 9), TEMPLATE),
    "parquet": lambda: (save("in.parquet", parquet(pyarrow.Table.from_pylist(RECORDS))), TEMPLATE),
}


def stored(client, batch):
    parcels = client._thread.iterate(all_parcels(client._transport.connection, batch.id))
    return [[(each, record and record.error) for each, record in p.rows] for p in parcels]


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_other_processes_give_the_same_parcels_errors_and_digest(client, monkeypatch, source):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 4)
    rows, options = source()
    alone = client.submit(rows, model="m", key="k", **options)
    answers = use_children(monkeypatch)
    assert stored(client, client.submit(rows, model="m", **options)) == stored(client, alone)
    assert client.submit(rows, model="m", key="k", **options).id == alone.id
    assert len(answers) > 10


async def test_the_async_client_uses_them_too_and_a_fault_of_the_file_queues_nothing(
    url, monkeypatch
):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 100)
    answers = use_children(monkeypatch)
    save("in.json", json.dumps(numbered(2000))[:-1])
    async with batchmill.AsyncClient(url) as client:
        with pytest.raises(batchmill.InvalidInput, match="ends before the array does"):
            await client.submit("in.json", model="m")
        assert [status async for status in client.batches()] == []
    assert answers


def test_rows_that_overrides_make_large_are_prepared_a_few_at_a_time(client):
    overrides = {"chat_template_kwargs": {"notes": "x" * (1 << 20)}}
    assert len(prepare(numbered(10), overrides, True)[0]) == 4
    assert client.submit(numbered(10), model="m", overrides=overrides).status().pending == 10
