import random
from pathlib import Path

import pytest

from batchmill.outputs import table
from batchmill.submit import packing
from tests.support.damage import HARMS, Objects
from tests.support.files import read_csv
from tests.support.pool import use_children
from tests.support.queue import json_lines, row, until


@pytest.fixture
def damaged(served, url, monkeypatch):
    """A finished batch of many parcels in another order than the input's, one of them damaged."""
    monkeypatch.setattr(packing, "parcel_rows", lambda left: 2)
    monkeypatch.setattr(table, "PAGE_BYTES", 5000)
    rows = [
        row(f"row {n}", max_tokens=n % 7, metadata={"nN"[n % 2]: n, f"c{n // 50}": n / 2})
        for n in range(200)
    ]
    batch = served.submit(rows)
    batch.wait()
    objects = Objects(url, batch.id, None)
    until(objects.all_sealed)
    objects.harm("results", 50, HARMS["flip"], random.Random(0))
    return batch


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_other_processes_write_the_same_file(damaged, cli, url, monkeypatch, name):
    def exported():
        cli("results", damaged.id, "-o", name, "--raw", "--redis", url)
        return Path(name).read_bytes()

    alone = exported()
    assert name == "out.parquet" or b"result_damaged" in alone
    answers = use_children(monkeypatch)
    assert exported() == alone
    assert len(answers) > 3


def test_both_kinds_of_file_mark_a_shared_answer(served, cli, url):
    batch = served.submit([row(text, temperature=0) for text in "aba"])
    for name in ("out.csv", "out.jsonl"):
        cli("results", batch.wait().id, "-o", name, "--redis", url)
    assert [line["shared_answer"] for line in read_csv("out.csv")] == ["", "", "true"]
    lines = json_lines(Path("out.jsonl").read_text())
    assert [line["batchmill"].get("shared") for line in lines] == [None, None, True]
