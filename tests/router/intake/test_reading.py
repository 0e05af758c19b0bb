import csv
import gzip
import io
import json

import openai
import pyarrow.parquet as pq
import pytest

from batchmill.protocol import CHAT_URL, MAX_ROW_CHARACTERS
from batchmill_router.intake import reading
from tests.support.http import (
    answers,
    batch_when,
    download,
    ended,
    jsonl,
    line,
    running_api,
    sdk,
    upload,
)

pytestmark = pytest.mark.slow

TABLE = "\ufeffid;n\r\na;4\r\nb;5\r\n".encode()


def run(api, content, name, **extra):
    file = upload(api, content, name).id
    usual = {"endpoint": CHAT_URL, "completion_window": "1h"}
    return ended(api, api.batches.create(input_file_id=file, extra_body=extra, **usual))


def test_a_table_goes_in_and_a_table_comes_out(served):
    schema = {"properties": {"stars": {"type": "integer"}}}
    extra = {"prompt": '{"stars": {{ n }} }', "id_column": "id", "schema": schema, "model": "alias"}
    batch = run(served, TABLE, "../my *reviews*.csv", **extra)
    assert batch.model == "alias"

    def table(format):
        return served.files.content(batch.output_file_id, extra_query={"format": format}).content

    rows = csv.DictReader(io.StringIO(table("csv").decode("utf-8-sig")))
    assert [(row["custom_id"], row["stars"]) for row in rows] == [("a", "4"), ("b", "5")]
    assert pq.read_table(io.BytesIO(table("parquet")))["stars"].to_pylist() == [4, 5]
    with pytest.raises(openai.BadRequestError, match="`format`"):
        table("xlsx")

    again = run(served, table("parquet"), "again.parquet", prompt="{{ stars }} stars")
    assert list(answers(download(served, again.output_file_id)).values()) == ["4 stars", "5 stars"]


def test_compressed_requests_need_no_prompt(served):
    batch = run(served, gzip.compress(jsonl([line("a")])), "in.jsonl.gz")
    assert answers(download(served, batch.output_file_id)) == {"a": "hello"}


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({}, "a table needs a prompt"),
        ({"prompt": "{{ text }}"}, "cannot read in.csv"),
        ({"prompt": "{{ n "}, "prompt"),
        ({"prompt": "{{ n }}", "model": "nope"}, "no model 'nope'"),
    ],
)
def test_a_table_that_cannot_be_read_fails_with_the_cause(served, extra, cause):
    assert cause in run(served, TABLE, "in.csv", **extra).errors.data[0].message


def test_a_table_that_stalls_or_fills_the_disk_fails_its_batch_alone(url, monkeypatch):
    with running_api(url, max_upload_bytes=100_000) as base_url, sdk(base_url) as api:
        large = run(api, b"n\n" + b"1\n" * 500, "in.csv", prompt="{{ n }}" + "x" * 999, model="m")
        assert "over 100,000 bytes" in large.errors.data[0].message
        padded = run(
            api, jsonl(line(n) for n in range(500)), "in.jsonl", overrides={"user": "x" * 999}
        )
        assert "over 100,000 bytes" in padded.errors.data[0].message
        monkeypatch.setattr(reading, "CHUNK_SECONDS", 0.0001)
        endless = run(api, TABLE, "in.csv", prompt="{{ n }}", model="m")
        assert "takes too long" in endless.errors.data[0].message


def test_requests_in_json_lines_run_whatever_their_file_is_called(served):
    batch = run(served, jsonl([line("a")]), "rows.csv")
    assert answers(download(served, batch.output_file_id)) == {"a": "hello"}


def test_the_largest_row_fits_the_memory_that_its_child_gets(api):
    text = "😀" * (MAX_ROW_CHARACTERS - 1000)
    content = json.dumps(line("a", text, model="m"), ensure_ascii=False).encode()
    file = upload(api, content).id
    batch = api.batches.create(input_file_id=file, endpoint=CHAT_URL, completion_window="1h")
    batch = batch_when(api, batch, lambda now: now.status != "validating")
    assert (batch.status, batch.request_counts.total) == ("in_progress", 1)
