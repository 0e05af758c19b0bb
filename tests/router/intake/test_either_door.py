"""A file gives the same batch through `submit` and through an upload, to either kind of reader."""

import gzip
import inspect
import json
from pathlib import Path

import httpx
import msgspec
import openai
import pyarrow.parquet
import pytest

import batchmill
from batchmill.cli.options import Input
from batchmill.protocol import CHAT_URL, RESPONSES_URL, QueueOptions, ReadOptions, RowOptions
from batchmill.store import all_parcels
from tests.batchmill.inputs.test_cases import FILES, FLAGS
from tests.support.files import parquet
from tests.support.http import ADA, download, ended, jsonl, line, upload
from tests.support.models import RED, encoded, picture, shown
from tests.support.queue import numbered

pytestmark = pytest.mark.slow

LINES = jsonl([line("a", "café"), line("b", temperature="hot"), line("c", max_tokens=1)])
ARRAY = json.dumps([line("a"), line("b")], indent=2).encode()
CSV = "id,text\na,café\nb,weir\nc,weir\n"
SAY = {"prompt": "{{ text }}"}
GREEDY = SAY | {"overrides": {"temperature": 0}}
MADE = {
    "lines": ("in.jsonl", LINES, {}),
    "no extension": ("upload", LINES, {}),
    "marks and CRLF": ("in.jsonl", (b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n")), {}),
    "array": ("a.json", ARRAY, {}),
    "array with a limit": ("a.json", ARRAY, {"limit": 1000}),
    "gzip under a plain name": ("b.jsonl", gzip.compress(LINES), {}),
    "limit": ("in.jsonl", LINES, {"limit": 2}),
    "UTF-16 lines": ("in.jsonl", LINES.decode().encode("utf-16"), {"encoding": "utf-16"}),
    "table": ("in.csv", CSV.encode(), SAY | {"system": "Be brief.", "id_column": "id"}),
    "cp1252": ("in.csv", CSV.encode("cp1252"), SAY | {"encoding": "cp1252"}),
    "unquoted": ("in.tsv", b'id\ttext\na\t"so"\n', SAY | {"quoted": False}),
    "choices": ("in.csv", CSV.encode(), SAY | {"choices": ["café", "weir"]}),
    "shared": ("in.csv", CSV.encode(), GREEDY),
    "not shared": ("in.csv", CSV.encode(), GREEDY | {"dedupe": False, "priority": 3}),
}
INPUTS = MADE | {
    file.name: (
        file.name,
        file.read_bytes(),
        {"prompt": FLAGS[file.name][-1]} if file.name in FLAGS else {},
    )
    for file in FILES
}
REFUSED = {
    "a table with no prompt": ("in.csv", CSV.encode(), {}, "a table needs a prompt"),
    "a wrong column": ("in.csv", CSV.encode(), {"prompt": "{{ txet }}"}, "no column `txet`"),
    "a wrong encoding": ("in.csv", CSV.encode("cp1252"), SAY, "not valid UTF-8"),
    "a document": ("in.md", b"# Mills", SAY, "it is a document"),
    "a bad row, strictly": ("in.jsonl", LINES, {"strict": True}, "1 of 3 rows cannot run"),
    "cut gzip": ("in.jsonl.gz", gzip.compress(LINES)[:-12], {}, "cannot read in.jsonl.gz"),
}


def uploaded(api, name, content, options, **more):
    endpoint = RESPONSES_URL if name.startswith("responses") else CHAT_URL
    usual = {"endpoint": endpoint, "completion_window": "24h"}
    file = upload(api, content, name).id
    return api.batches.create(input_file_id=file, extra_body=options, **usual, **more)


def submitted(client, name, content, options):
    Path(name).write_bytes(content)
    return client.submit(name, owner="ada", **options)


def seen_by_the_client(client, id):
    async def rows():
        connection = client._transport.connection
        return [row async for parcel in all_parcels(connection, id) for row, _ in parcel.rows]

    status = msgspec.structs.asdict((batch := client.batch(id)).wait())
    for name in ("id", "created_at", "started_at", "finished_at", "rows_per_second", "gpu_seconds"):
        del status[name]
    batch.write("out.parquet")
    table = pyarrow.parquet.read_table("out.parquet")
    return status, client._thread.run(rows()), table.drop_columns(["tool_calls"]), batch.summary()


def seen_by_openai(api, id):
    batch = api.batches.retrieve(id)
    files = [
        download(api, file) if file else [] for file in (batch.output_file_id, batch.error_file_id)
    ]
    lines = [[(each["custom_id"], each["response"]["status_code"]) for each in f] for f in files]
    own = {name: batch.batchmill[name] for name in ("state", "priority", "models", "flags")}
    return batch.status, batch.model, batch.request_counts, batch.usage, own, lines


@pytest.mark.parametrize(("name", "content", "options"), INPUTS.values(), ids=INPUTS)
def test_a_file_gives_one_batch_by_either_door(served, client, name, content, options):
    options = options | {"model": "m"}
    one = ended(served, uploaded(served, name, content, options))
    other = submitted(client, name, content, options)
    assert one.errors is None and one.request_counts.total
    assert seen_by_the_client(client, one.id) == seen_by_the_client(client, other.id)
    assert seen_by_openai(served, one.id) == seen_by_openai(served, other.id)
    assert [b.id for b in served.batches.list()] == [s.id for s in client.batches()]


@pytest.mark.parametrize(("name", "content", "options", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_file_is_refused_for_one_cause_at_either_door(
    served, client, name, content, options, cause
):
    failed = ended(served, uploaded(served, name, content, options))
    with pytest.raises(batchmill.InvalidInput, match=cause) as refusal:
        submitted(client, name, content, options)
    messages = [failed.errors.data[0].message, client.batch(failed.id).status().error]
    assert all(cause in each and " --" not in each for each in (*messages, str(refusal.value)))


def test_an_upload_can_be_one_document(served):
    batch = ended(served, uploaded(served, "in.md", b"Mills", SAY | {"documents": True}))
    (answered,) = download(served, batch.output_file_id)
    assert answered["batchmill"]["metadata"] == {"path": "in.md", "text": "Mills"}
    assert answered["response"]["body"]["choices"][0]["message"]["content"] == "Mills"


def test_an_uploads_template_gets_the_images_in_it_and_none_from_the_disk(served, base_url):
    def checked(name, content, **options):
        asked = {"input_file_id": upload(served, content, name).id, "model": "m"} | options
        reply = httpx.post(f"{base_url}/batches/check", json=asked, headers=ADA, timeout=60)
        return reply.json()["data"]

    (file := Path("a.png").absolute()).write_bytes(png := encoded(RED))
    cells = [{"bytes": png, "path": None}, {"bytes": None, "path": str(file)}]
    table, show = parquet(pyarrow.table({"path": cells})), {"prompt": "{{ image(path) }}"}
    held, named = checked("in.parquet", table, **show)
    (own,) = checked("b.png", png, documents=True, **show)
    assert held["request"]["messages"] == own["request"]["messages"] == shown(picture(png))
    assert (named["request"], named["error"]["code"]) == (None, "invalid_image_url")
    batch = ended(served, uploaded(served, "in.parquet", table, show))
    error = download(served, batch.error_file_id)[-1]["response"]["body"]["error"]
    assert "a service opens no path or URL" in error["message"]


def test_an_idempotency_key_is_the_batchs_key_and_holds_every_parameter(served, client):
    file, usual = upload(served, CSV.encode(), "in.csv").id, {"completion_window": "24h"}

    def create(key="k", **options):
        headers = {"idempotency-key": key}
        return served.batches.create(
            input_file_id=file,
            endpoint=CHAT_URL,
            extra_body=options,
            extra_headers=headers,
            **usual,
        )

    batch = ended(served, create(**SAY))
    assert batch.batchmill["key"] == "k"
    assert [status.id for status in client.batches(owner="ada", key="k")] == [batch.id]
    for other in ({}, SAY | {"limit": 1}, SAY | {"dedupe": False}, SAY | {"priority": 1}):
        with pytest.raises(openai.ConflictError):
            create(**other)
    with pytest.raises(batchmill.KeyConflict):
        client.submit(numbered(1), owner="ada", key="k")
    client.submit(numbered(1), owner="ada", key="taken")
    with pytest.raises(openai.ConflictError):
        create("taken", **SAY)
    served.files.delete(file)
    assert create(**SAY).id == batch.id


def test_every_option_of_the_spec_is_at_every_door():
    queued = {*QueueOptions.__struct_fields__} - {"kind", "labels"}
    for client in (batchmill.Client, batchmill.AsyncClient):
        given = inspect.signature(client.submit).parameters.keys() - {"self", "rows", "on_refusal"}
        assert given == {*RowOptions.__struct_fields__} | queued
    assert {*ReadOptions.__struct_fields__} <= inspect.signature(Input).parameters.keys()
