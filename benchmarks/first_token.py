"""How long a streamed answer takes to begin on a full engine, beside `vllm serve`.

Both run the paced worker on the same long answers. Batchmill has them as batches, and `vllm serve`
from a client that keeps a number of requests open.
"""

import asyncio
import json
import statistics
import time
from functools import partial
from pathlib import Path

import aiohttp

import batchmill
from batchmill_workers.replica.stock import full_load_for
from benchmarks import paced, workloads
from benchmarks.paced_servers import batchmill_server, vllm_server
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.setting import Setting

SEATS = 1024
LOAD = workloads.long_answers(10_000)
BATCH_ROWS = 500
FILLING_SECONDS = 12
PROBES = 40
PAUSE_SECONDS = 0.25
OURS = "Batchmill"


def compare(setting: Setting) -> list[Target]:
    engine = paced.ENGINE | setting.engine | {"max_num_seqs": SEATS}
    # Either no request waits for a seat, or as many do as in a replica that is running low.
    peers = {f"vllm serve, {count:,} open": count for count in (SEATS - 1, full_load_for(SEATS))}
    theirs = {name: partial(_vllm, setting.folder, engine, n) for name, n in peers.items()}
    results = alternate({OURS: partial(_ours, setting.folder, engine), **theirs}, setting.rounds)
    print_table("The first token on a full engine, `h100-8b`", results)
    return [
        Target(
            f"The first token: times as long as from {name}",
            [a["ms"] / b["ms"] for a, b in zip(results[OURS], results[name], strict=True)],
            "≤ 1.5",
        )
        for name in peers
    ]


def _ours(model: str, engine: dict[str, object]) -> Figures:
    with (
        batchmill_server("--model", model, "--engine-args", json.dumps(engine)) as (url, log),
        batchmill.Client(url) as client,
    ):
        # One batch would start with its longest answers, which is another load than the peer's.
        for start in range(0, len(LOAD), BATCH_ROWS):
            client.submit(LOAD[start : start + BATCH_ROWS], model=model, priority=-start)
        return asyncio.run(_probe(url, model, log, 0))


def _vllm(model: str, engine: dict[str, object], open_requests: int) -> Figures:
    with vllm_server(model, engine) as (url, log):
        return asyncio.run(_probe(url, model, log, open_requests))


async def _probe(url: str, model: str, steps: Path, open_requests: int) -> Figures:
    route, waiting = f"{url}/chat/completions", iter(LOAD)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

        async def keep_one_open() -> None:
            for request in waiting:
                async with http.post(route, json=request | {"model": model}) as reply:
                    await reply.read()

        load = [asyncio.create_task(keep_one_open()) for _ in range(open_requests)]
        await asyncio.sleep(FILLING_SECONDS)
        since, waits = time.time(), []
        for number in range(PROBES):
            request = workloads.request(f"Question {number}. What turns the wheel?", 8)
            started = time.monotonic()
            async with http.post(route, json=request | {"model": model, "stream": True}) as reply:
                times = [time.monotonic() async for line in reply.content if _has_text(line)]
            waits.append(1000 * (times[0] - started))
            await asyncio.sleep(PAUSE_SECONDS)
        for task in load:
            task.cancel()
        await asyncio.gather(*load, return_exceptions=True)
    lines = (await asyncio.to_thread(steps.read_text)).splitlines()[:-1]
    sizes = [int(line.split()[3]) for line in lines if float(line.split()[0]) > since]
    return {
        "ms": statistics.median(waits),
        "ms, 9 in 10": statistics.quantiles(waits, n=10)[-1],
        "sequences a step": statistics.mean(sizes),
    }


def _has_text(line: bytes) -> bool:
    if not line.startswith(b"data: {"):
        return False
    return any(choice["delta"].get("content") for choice in json.loads(line[6:])["choices"])
