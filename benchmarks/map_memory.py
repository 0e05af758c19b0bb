"""What `map` needs beyond the table that it takes and the one that it returns.

    python -m benchmarks.map_memory 100000 1000000 [--program]

Each size has a process of its own, with a pandas frame. The model answers at once.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import batchmill
from batchmill.config import ModelConfig
from benchmarks.bulk import reviews
from benchmarks.instant import REPLICA
from benchmarks.release import ROOT
from benchmarks.rounds import Figures, print_table
from benchmarks.scale import high_water_megabytes
from benchmarks.services import batchmill_service, use_storage


async def echo(row: dict[str, Any], llm: Any) -> dict[str, Any]:
    return {"content": (await llm.chat(row["text"])).content}


def measure(url: str, rows: int, program: bool) -> Figures:
    import pandas
    import pyarrow

    texts = pyarrow.array(reviews(rows), pyarrow.large_string(), size=rows)
    frame = pandas.DataFrame({"id": range(rows), "text": pandas.arrays.ArrowExtensionArray(texts)})
    pyarrow.default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, started = psutil.Process().memory_info().rss / 1e6, time.monotonic()
    with batchmill.Client(url) as client:
        result = client.map(frame, echo) if program else client.map(frame, prompt="{{ text }}")
    seconds, peak = time.monotonic() - started, high_water_megabytes(os.getpid()) or 0
    if not (result["content"] == result["text"].str[:200]).all():
        sys.exit("an answer is not beside its row")
    given, whole = (each.memory_usage(deep=True).sum() / 1e6 for each in (frame, result))
    return {
        "s": seconds,
        "the input, MB": given,
        "the new columns, MB": whole - given,
        "the peak beyond both, MB": peak - before - (whole - given),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--program", action="store_true", help="one of one call, for a prompt")
    given, results = parser.parse_args(), {}
    with (
        tempfile.TemporaryDirectory() as storage,
        batchmill_service(ModelConfig(str(ROOT)), REPLICA) as url,  # any folder will do
        batchmill.Client(url) as client,
    ):
        use_storage(client, storage)
        for rows in given.sizes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(measure, url, rows, given.program).result()
            results[f"{rows:,} rows"] = [figures]
    print_table("The memory of `map`", results)


if __name__ == "__main__":
    main()
