import tracemalloc

import pytest

from batchmill.submit.chunks import chunks_of
from tests.support.queue import numbered, row


def test_a_chunk_ends_at_its_rows_or_its_bytes():
    assert [len(chunk) for chunk in chunks_of(numbered(2100))] == [1024, 1024, 52]
    assert [len(chunk) for chunk in chunks_of([row("x" * 400_000)] * 7)] == [3, 3, 1]
    assert list(chunks_of([object, "a"])) == [[object], ["a"]]


@pytest.mark.slow
def test_submit_holds_few_large_rows_at_a_time(client):
    rows = (row(f"{n} " + "x" * (1 << 20)) for n in range(100))
    tracemalloc.start()
    try:
        assert client.submit(rows, model="m").status().pending == 100
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 40 << 20
