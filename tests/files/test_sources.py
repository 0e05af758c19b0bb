"""JSON arrays, Parquet, compression, shards and URLs."""

import bz2
import functools
import gzip
import http.server
import io
import json
import lzma
import threading
import tracemalloc
import zipfile
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

import batchmill
from batchmill import InvalidInput
from batchmill.inputs.reader import Reader
from tests.files.kit import columns, prompts, save, taken
from tests.spine.support import row

TEXTS = ['a ] } " \\', "é\u2028", "x" * 200_000, *map(str, range(300))]
RECORDS = [{"text": text} for text in TEXTS]


def parquet(table):
    out = io.BytesIO()
    pyarrow.parquet.write_table(table, out)
    return out.getvalue()


def zipped(data):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("rows", data)
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.json", json.dumps(RECORDS)),
        ("in.json", "\ufeff\r\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n")),
        ("in.json", "\n".join(map(json.dumps, RECORDS))),
        ("in.jsonl", json.dumps(RECORDS, indent=2, ensure_ascii=False)),
        ("in.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("in", json.dumps(RECORDS[:2]) + json.dumps(RECORDS[2:])),
    ],
    ids=range(6),
)
def test_json_is_read_however_it_is_laid_out(name, text):
    assert prompts(save(name, text)) == TEXTS


def test_a_bad_item_of_an_array_is_named_by_its_position():
    save("in.json", json.dumps([row("a"), 5, row("b", top_p=float("nan")), row("c")]))
    assert [each if isinstance(each, str) else each[0] for each in prompts("in.json", None)] == [
        "a", 2, 3, "c"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n{"text": "a"},\n', "line 3: malformed JSON: the file ends"),
        ('[\n{"text": "a"},\n{"text": "b', "line 3: malformed JSON: unterminated string$"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: malformed JSON: expecting ','"),
        ('// notes\n[\n{"text": "a"}\n]', "line 1: malformed JSON"),
        ("[" + '{"text": "a"},\n' * 9000 + "{text}]", "line 9001: malformed JSON"),
    ],
    ids=range(5),
)
def test_a_broken_array_is_refused_whole_by_its_line(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        prompts(save("in.json", text))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.json", "in.csv", "in.parquet"])
def test_memory_does_not_grow_with_the_input(name):
    texts = [f"{n} {'x' * 4000}" for n in range(4000)]
    content = {
        "in.json": lambda: json.dumps([{"text": text} for text in texts]),
        "in.csv": lambda: "\n".join(["text", *texts]),
        "in.parquet": lambda: parquet(pyarrow.table({"text": texts})),
    }
    items = Reader("{{ text }}").items(save(name, content[name]()))
    next(items)
    tracemalloc.start()
    arrow = max(pyarrow.total_allocated_bytes() for _ in items)
    python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert python + arrow < 4000 * 4000 * 0.75


def test_parquets_values_become_json():
    table = {
        "text": [b"bytes", b"\xff\x00"],
        "at": [datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), None],
        "price": [Decimal("1.10"), Decimal("0.00")],
        "score": pyarrow.array([0.1, float("nan")], "float32"),
        "scores": [[1.5, float("inf")], []],
        "pairs": pyarrow.array([[(1, "a")], None], pyarrow.map_("int8", "string")),
        "big": [2**63 - 1, None],
    }
    first, second = columns(save("in.parquet", parquet(pyarrow.table(table))))
    assert list(first.values()) == [
        "bytes", "2026-01-02T03:04:05+00:00", "1.10", 0.1, [1.5, "inf"], {"1": "a"}, 2**63 - 1
    ]  # fmt: skip
    assert list(second.values()) == ["/wA=", None, "0.00", None, [], None, None]


def test_parquet_with_no_prompt_holds_requests():
    rows = [row("a", max_tokens=4, custom_id="x"), row("b")]
    save("in.parquet", parquet(pyarrow.Table.from_pylist(rows)))
    assert [(r.custom_id, json.loads(r.body)) for r, _ in taken("in.parquet", None)] == [
        ("x", row("a", max_tokens=4)),
        ("line-2", row("b")),
    ]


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
        ("book.xlsx", "save its sheet as CSV"),
        ("memory://absent.csv", "No such file"),
        ("nosuch://ann:hunter2@host/in.csv", r"^cannot read nosuch://host/in\.csv: Protocol not"),
    ],
)
def test_an_input_that_cannot_be_read_gets_the_cause(source, cause):
    with pytest.raises(InvalidInput, match=cause):
        prompts(source)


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
