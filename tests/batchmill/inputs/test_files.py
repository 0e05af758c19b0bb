"""Compression, shards and URLs."""

import bz2
import functools
import gzip
import http.server
import io
import json
import lzma
import os
import re
import sys
import threading
import tomllib
import zipfile
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

import batchmill
from batchmill import InvalidInput
from batchmill.inputs.files import InputFile
from tests.support.files import parquet, prompts, reader, save
from tests.support.queue import ROOT, row


def zipped(data):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("rows", data)
    return out.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", lambda data: zstandard.compress(data[:9]) + zstandard.compress(data[9:])),
        (".zip", zipped),
    ],
)
def test_a_compressed_file_is_read_and_one_that_was_cut_short_is_refused(suffix, compress):
    texts = list(map(str, range(300)))
    for name, data in (
        ("in.parquet", parquet(pyarrow.table({"text": texts}))),
        ("in.csv", "\n".join(["text", *texts]).encode()),
    ):
        assert prompts(save(name + suffix, compress(data))) == texts
        with pytest.raises(InvalidInput, match=f"cannot read {name}"):
            prompts(save(name + suffix, compress(data)[:-30]))


def test_each_row_of_a_shard_is_named_by_its_file_and_line(served):
    save("part-1.csv", "id,text\nx,a\n,b\n")
    save("part-2.csv", "Text;ID\nc;\nd;x\n" + "long " * 3000 + ";z\n")
    results = list(served.submit("part-*.csv", prompt="{{ text }}", id_column="id").results())
    assert [(r.custom_id, r.file, r.line, r.content) for r in results[:3]] == [
        ("x", "part-1.csv", 2, "a"),
        ("part-1.csv:line-3", "part-1.csv", 3, "b"),
        ("part-2.csv:line-2", "part-2.csv", 2, "c"),
    ]
    assert results[3].error.message == (
        "part-2.csv, line 3: `custom_id` 'x' is already the id of part-1.csv, line 2"
    )
    assert results[4].error.message.startswith("part-2.csv, line 4: the prompt is too long")


def test_a_later_shard_that_lacks_a_column_queues_nothing(client):
    save("part-1.csv", "text\na\n")
    save("part-2.csv", "body\nb\n")
    with pytest.raises(
        InvalidInput, match=r"part-2\.csv: the header is line 1, and there is no column `text`"
    ):
        client.submit("part-*.csv", model="m", prompt="{{ text }}")
    assert list(client.batches()) == []


def test_a_url_can_reach_into_an_archive():
    save("all.zip", zipped(b"text\na\n"))
    assert prompts("zip://ro*::all.zip") == ["a"]


def test_a_name_that_looks_like_a_glob_is_a_file_first():
    assert prompts(save("in[1].csv", "text\na\n")) == ["a"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("none-*.csv", "no file matches"),
        (".", "it is a folder"),
        ("book.ods", "save it as .xlsx or CSV"),
        ("memory://absent.csv", "No such file"),
        ("nosuch://ann:hunter2@host/in.csv", r"^cannot read nosuch://host/in\.csv: Protocol not"),
    ],
)
def test_an_input_that_cannot_be_read_gets_the_cause(source, cause):
    with pytest.raises(InvalidInput, match=cause):
        prompts(source)


@pytest.mark.parametrize(
    ("source", "package", "extra"),
    [
        ("s3://b/in.csv", "s3fs", "s3"),
        ("gs://b/*.csv", "gcsfs", "gcs"),
        ("zip://in.csv::az://b/in.zip", "adlfs", "azure"),
    ],
)
def test_a_missing_back_end_names_its_extra(monkeypatch, source, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    for scheme in ("s3", "gs", "az"):  # another test may have loaded its class
        monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(InvalidInput, match=re.escape(f"`batchmill[{extra}]`")):
        prompts(source)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][extra][0].startswith(package)
    assert f"--extra {extra} " in (ROOT / "deploy/Dockerfile").read_text()


async def test_the_async_client_reads_urls_and_records(rig, url, tmp_path):
    async def records():
        yield {"text": "c"}

    folder = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(
        {f"{folder}/1.csv": b"text\na\n", f"{folder}/2": parquet(pyarrow.table({"text": ["b"]}))}
    )
    rig.add_replica()
    async with batchmill.AsyncClient(url) as client:
        batches = [await client.submit(s, prompt="{{ text }}") for s in (f"{folder}/*", records())]
        assert [(r.file, r.content) for batch in batches async for r in batch.results()] == [
            (f"{folder}/1.csv", "a"),
            (f"{folder}/2", "b"),
            (None, "c"),
        ]


def test_a_signed_link_is_read_and_its_signature_is_never_shown():
    save("in.csv.gz", gzip.compress(b"text\na\n"))
    save("in.parquet", parquet(pyarrow.table({"text": ["b"]})))
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        link = f"http://127.0.0.1:{server.server_port}/%s?signature=hunter2"
        try:
            assert prompts(link % "in.csv.gz") + prompts(link % "in.parquet") == ["a", "b"]
            with pytest.raises(InvalidInput, match=r"absent\.csv") as caught:
                prompts(link % "absent.csv")
        finally:
            server.shutdown()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.csv.gz", b"text\na\n"),  # as a browser saves a download that it has unpacked
        ("in.csv", gzip.compress(b"text\na\n", mtime=0)),
        ("in.csv.zst", b"\x50\x2a\x4d\x18" + bytes(4) + zstandard.compress(b"text\na\n")),  # pzstd
    ],
    ids=["unpacked", "unmarked", "pzstd"],
)
def test_the_bytes_say_how_a_file_is_compressed(name, data):
    assert prompts(save(name, data)) == ["a"]


def test_a_table_that_only_starts_like_bzip2_is_text():
    assert prompts(save("in.csv", "BZh,text\n1,a\n")) == ["a"]


def test_a_row_from_a_pipe_comes_before_the_pipe_closes():
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as pipe:
        print(json.dumps(row("first")), file=pipe, flush=True)
        assert "first" in next(reader().items(f"/dev/fd/{reading}")).value


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("https://TOKEN@host/a.csv", "https://host/a.csv"),
        ("https://ada:se/cret@host:8080/a.csv?signature=x@y", "https://host:8080/a.csv"),
        ("zip://*.csv::https://ada:p@ss@host/a.zip", "zip://*.csv::https://host/a.zip"),
        ("sftp://ada:secret@host/a.csv", "sftp://host/a.csv"),
        *[(same, same) for same in ("https://host:8080/@ada/a.csv", "http://[::1]/@a.csv")],
        ("abfs://container@account/a.csv", "abfs://container@account/a.csv"),
    ],
)
def test_a_urls_name_has_all_but_its_secrets(address, name):
    assert InputFile(address).name == name
