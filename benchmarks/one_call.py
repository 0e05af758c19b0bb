"""What a row program costs on rows of one call: the paced labels, beside `map` with a prompt.

Time runs from the call of `map` to its table, on one service that is up.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import pyarrow

from batchmill import Client
from benchmarks import paced, workloads
from benchmarks.paced_servers import local_client, paced_environment, steps_since
from benchmarks.rounds import Figures, Results, Target, alternate, print_table, ratios
from benchmarks.setting import Setting

ROWS, WARM_UP_ROWS, OUTPUT_TOKENS = 20_000, 500, 4
FIELDS = workloads.fields_for(OUTPUT_TOKENS)
PROGRAM, PROMPT = "A row program", "A prompt"

Mapper = Callable[[Client, Any, str], Any]  # from a table and the system prompt


def with_program(client: Client, table: Any, system: str) -> Any:
    async def label(row: dict[str, Any], llm: Any) -> dict[str, Any]:
        reply = await llm.chat(row["text"], system=system, **FIELDS)
        return {"content": reply.content}

    return client.map(table, label)


def with_prompt(client: Client, table: Any, system: str) -> Any:
    return client.map(table, prompt="{{ text }}", system=system, overrides=FIELDS)


def compare(setting: Setting) -> list[Target]:
    targets = []
    for gpu in ("h100-8b", "h100-0.6b"):
        results = _results(setting, gpu)
        print_table(f"{ROWS:,} short labels through `map`, `{gpu}`", results)
        what = f"A program of one call, `{gpu}`: times as fast as a prompt"
        targets.append(Target(what, ratios(results, "s", PROMPT, PROGRAM), "≥ 0.85"))
    return targets


def _results(setting: Setting, gpu: str) -> Results:
    # No text comes twice, so the prefix cache helps only with the system prompt, which all share.
    requests = workloads.labels(2 * (WARM_UP_ROWS + setting.rounds * ROWS), OUTPUT_TOKENS)
    system = requests[0]["messages"][0]["content"]
    fresh = iter([request["messages"][1]["content"] for request in requests])
    del requests  # or the garbage collector would walk them on the program's time

    def timed(mapper: Mapper, rows: int = ROWS) -> Figures:
        table = pyarrow.table({"text": list(islice(fresh, rows))})
        began, cpu = time.time(), time.process_time()
        table = mapper(client, table, system)
        ended, cpu = time.time(), time.process_time() - cpu
        steps = steps_since(log, began)
        if table["content"].null_count or sum(step.new_sequences for step in steps) != rows:
            sys.exit(f"not every row was computed once: {table['error'].drop_null()[:1]}")
        return {
            "s": ended - began,
            "GPU busy %": 100 * sum(step.end - step.start for step in steps) / (ended - began),
            "steps": len(steps),
            "tokens computed": sum(step.tokens for step in steps),
            "s to the first step": steps[0].start - began,
            "s after the last": ended - steps[-1].end,
            "s of the caller's CPU": cpu,
        }

    mappers = {PROGRAM: with_program, PROMPT: with_prompt}
    with (
        paced_environment(PACED_GPU=gpu) as log,
        local_client(setting.folder, paced.ENGINE | setting.engine) as client,
    ):
        for mapper in mappers.values():
            timed(mapper, WARM_UP_ROWS)
        return alternate({n: partial(timed, its) for n, its in mappers.items()}, setting.rounds)
