"""What filling a cache costs the paced labels, on one service that is up.

Time runs from the start of `submit` until the results are written and the cache lists every answer.
"""

import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import batchmill
from benchmarks import paced, workloads
from benchmarks.paced_servers import MODEL, Server, server_with_storage
from benchmarks.rounds import Figures, Target, alternate, print_table, ratios
from benchmarks.setting import Setting
from benchmarks.workloads import Request

ROWS, WARM_UP_ROWS, OUTPUT_TOKENS = 20_000, 2000, 4
POLL_SECONDS, PATIENCE_SECONDS = 0.02, 120
WITH, WITHOUT = "With a new cache", "With none"


def compare(setting: Setting) -> list[Target]:
    # No text comes twice, so the prefix cache helps only with the system prompt, which all share.
    fresh = iter(workloads.labels(WARM_UP_ROWS + 2 * setting.rounds * ROWS, OUTPUT_TOKENS))
    with (
        server_with_storage(setting.folder, paced.ENGINE | setting.engine) as server,
        batchmill.Client(server.url) as client,
    ):

        def timed(cache: str | None, rows: int = ROWS) -> Figures:
            return _measure(server, client, list(islice(fresh, rows)), cache)

        timed(None, WARM_UP_ROWS)
        sides = {WITH: lambda: timed("labels"), WITHOUT: lambda: timed(None)}
        results = alternate(sides, setting.rounds)
    print_table(f"Filling a cache with {ROWS:,} short labels, `h100-8b`", results)
    costs = [100 * (ratio - 1) for ratio in ratios(results, "s", WITH, WITHOUT)]
    return [Target("Filling a cache: more time for the paced labels, %", costs, "< 3")]


def _measure(
    server: Server, client: batchmill.Client, rows: list[Request], cache: str | None
) -> Figures:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        began = time.time()
        batch = client.submit(rows, model=MODEL, cache=cache)
        exported = batch.write(Path(folder, "out.jsonl"))
        written = time.time()
        while cache and [each.answers for each in client.caches()] != [len(rows)]:
            if time.time() > written + PATIENCE_SECONDS:
                sys.exit(f"the cache lacks some of {len(rows):,} answers: {client.caches()}")
            time.sleep(POLL_SECONDS)
        ended = time.time()
    steps = server.steps_since(began)
    computed = sum(step.new_sequences for step in steps)
    if not batch.status().succeeded == exported.rows == computed == len(rows):
        sys.exit(f"not every row was computed and written once: {batch.status()}")
    batch.delete()
    if cache:
        client.delete_cache(cache)
    return {
        "s": ended - began,
        "s to the first step": steps[0].start - began,
        "s of steps": sum(step.end - step.start for step in steps),
        "s from the last to the file": written - steps[-1].end,
        "s more for the cache": round(ended - written, 2),
        "tokens computed": sum(step.tokens for step in steps),
    }
