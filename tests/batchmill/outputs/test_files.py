import gzip
import zlib
from pathlib import Path

import pytest
import zstandard

from batchmill.inputs import AnswerColumns
from batchmill.outputs import ResultWriter
from batchmill.processes.pool import ProcessPool
from batchmill.protocol import Refusal, Row, record_for
from tests.support.queue import json_lines, row


def write_results(path, records, live=False):
    output = ResultWriter(path, AnswerColumns())
    output.write(([output.render(record)] for record in records), ProcessPool(), live)


def test_the_name_chooses_the_format_and_the_compression(written):
    (line,) = json_lines(gzip.decompress(written("out.jsonl.gz", [row("a")])).decode())
    assert line["custom_id"] == "line-1"
    assert gzip.decompress(written("OUT.TSV.GZ", [row("a")])).startswith(b"\xef\xbb\xbfline\tcus")


@pytest.mark.parametrize(
    ("suffix", "decompressor"),
    [("gz", lambda: zlib.decompressobj(31)), ("zst", zstandard.ZstdDecompressor().decompressobj)],
)
def test_a_live_compressed_file_shows_each_line_at_once(suffix, decompressor):
    path = Path(f"out.jsonl.{suffix}")

    def records():
        yield record_for(Row(0, 1, "first", b""), Refusal("no"), 0)
        assert b'"first"' in decompressor().decompress(path.read_bytes())

    write_results(path, records(), live=True)


def test_a_gzip_file_is_as_small_as_gzip_makes_it():
    rows = [Row(n, n + 1, f"row {n * n}", b"") for n in range(2000)]
    write_results(Path("out.jsonl.gz"), [record_for(row, Refusal("no"), 0) for row in rows])
    written = Path("out.jsonl.gz").read_bytes()
    assert len(written) < 1.05 * len(gzip.compress(gzip.decompress(written), 6))
