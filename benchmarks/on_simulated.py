"""The benchmarks with a simulated engine: the cost of a row, a flood of single jobs, the tail."""

import asyncio
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import psutil
import redis

import batchmill
from batchmill.config.model import ModelConfig, Replicas
from benchmarks import instant, timed, workloads
from benchmarks.rounds import Figures, Target, alternate, print_ratio, print_table
from benchmarks.services import batchmill_service, per_row_service, use_storage
from benchmarks.setting import Setting
from benchmarks.workloads import Request

Service = Callable[[ModelConfig, str], AbstractContextManager[str]]

PARTS = {"router": ":router", "replica": "ServeReplica:batchmill:model", "Redis": "redis-server"}
CALLS_A_MINUTE = 5000
WAITERS = 10_000
FLOOD_SECONDS = 44  # half of it outlasts the keys that claims leave for a while


def seconds_for(url: str, requests: list[Request]) -> float:
    """From the first claim to the last commit."""
    with batchmill.Client(url) as client:
        status = client.submit(requests, model="m").wait()
    if status.succeeded != len(requests) or not (status.started_at and status.finished_at):
        sys.exit(f"only {status.succeeded} of {len(requests)} rows succeeded")
    return (status.finished_at - status.started_at).total_seconds()


def cpu_seconds(title: str) -> float:
    family = psutil.Process().children(recursive=True)
    found = [p for p in family if p.status() != "zombie" and title in " ".join(p.cmdline())]
    return sum(sum(process.cpu_times()[:2]) for process in found)


def costs_of(url: str, requests: list[Request], parts: dict[str, str]) -> tuple[float, Figures]:
    """The batch's seconds, and what a row costs the processes whose titles `parts` gives."""
    before = {part: cpu_seconds(title) for part, title in parts.items()}
    seconds = seconds_for(url, requests)
    spent = {part: cpu_seconds(title) - before[part] for part, title in parts.items()}
    return seconds, {f"{part} CPU µs a row": s / len(requests) * 1e6 for part, s in spent.items()}


def overhead(setting: Setting) -> None:
    model = ModelConfig(setting.folder, engine={"max_num_seqs": 1024, "token_seconds": 0})

    def measure(service: Service, replica: str, rows: int, parts: dict[str, str]) -> Figures:
        requests = workloads.unique(rows, median_tokens=24, max_output=128)
        with service(model, replica) as url:
            seconds_for(url, requests[:500])
            seconds, costs = costs_of(url, requests, parts)
            return {"rows/s": rows / seconds} | costs

    theirs = PARTS | {"router": "peers.per_row", "replica": "RowAtATime"}
    for title, replica in (
        ("Instant engine, with the template, the tokenizer and finishing", timed.REPLICA),
        ("Instant engine, with ready-made results", instant.REPLICA),
    ):
        field = {
            "Batchmill": partial(measure, batchmill_service, replica, 30_000, PARTS),
            "a call a row": partial(measure, per_row_service, replica, 3000, theirs),
        }
        results = alternate(dict(field), setting.rounds)
        print_table(title, results)
        print_ratio(results, "rows/s", "Batchmill", "a call a row", ">= 15")


def flood(setting: Setting) -> None:
    model = ModelConfig(setting.folder, engine={"max_num_seqs": 256, "token_seconds": 0.01})

    def measure(flooded: bool) -> Figures:
        with batchmill_service(model, timed.REPLICA) as url, tempfile.TemporaryDirectory() as to:
            with batchmill.Client(url) as client:
                use_storage(client, to)  # or the bulk batch's results would grow in Redis
            return asyncio.run(_beside_bulk(url, flooded))

    field = {"with the flood": partial(measure, True), "bulk alone": partial(measure, False)}
    results = alternate(dict(field), setting.rounds)
    print_table(f"{CALLS_A_MINUTE:,} `generate` calls a minute and {WAITERS:,} waiters", results)
    print_ratio(results, "rows/s", "with the flood", "bulk alone", ">= 0.9")


async def _beside_bulk(url: str, flooded: bool) -> Figures:
    """The waiters are `generate` calls of a lower priority, so they outlast the bulk batch."""
    request = workloads.request("Name a fruit.", 50)
    async with batchmill.AsyncClient(url) as client, asyncio.TaskGroup() as calls:
        bulk = await client.submit([request] * 50_000)
        for _ in range(WAITERS if flooded else 0):
            calls.create_task(client.generate(request, priority=-1))
        while flooded and len(client._waiter._waiters) < WAITERS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

        async def sample() -> tuple[float, int, dict[str, float]]:
            with redis.Redis.from_url(url) as raw:
                info = raw.info()
            levels = {
                "Redis connections": info["connected_clients"],
                "Redis MB": info["used_memory"] / 1e6,
                "client MB": psutil.Process().memory_info().rss / 1e6,
            }
            return time.monotonic(), sum(e.succeeded for e in await client.usage()), levels

        await asyncio.sleep(3)
        samples, made = [await sample()], 0
        began = samples[0][0]
        for until in (FLOOD_SECONDS / 2, FLOOD_SECONDS):
            while (elapsed := time.monotonic() - began) < until:
                while flooded and made < elapsed * CALLS_A_MINUTE / 60:
                    calls.create_task(client.generate(request))
                    made += 1
                await asyncio.sleep(0.01)
            samples.append(await sample())
        if (await bulk.cancel()).state != "cancelled":
            sys.exit("the bulk batch ended before the measurement did")
    (_, first, _), (_, _, halfway), (ended, last, final) = samples
    figures = {"rows/s": (last - first) / (ended - began)}
    for what in halfway:
        figures |= {f"{what}, halfway": halfway[what], f"{what}, at the end": final[what]}
    return figures


def tail(setting: Setting) -> list[Target]:
    """The ideal time is the work over the capacity, as if rows could be cut and moved freely."""
    replicas, max_num_seqs, token_seconds = 8, 32, 0.008
    stated = workloads.unique(10_000, median_tokens=80, max_output=1024)
    unstated = [each | {"max_tokens": 1024, "seed": each["max_tokens"]} for each in stated]
    work = sum(request["max_tokens"] * token_seconds for request in stated)
    ideal = work / (max_num_seqs * (replicas - 0.5))

    def measure(requests: list[Request]) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            engine = {
                "max_num_seqs": max_num_seqs,
                "token_seconds": token_seconds,
                "one_slow": f"{folder}/slow",
            }
            model = ModelConfig(setting.folder, engine=engine, replicas=Replicas(min=replicas))
            with batchmill_service(model, timed.REPLICA) as url:
                seconds = seconds_for(url, requests)
        return {"s": seconds, "÷ the ideal": seconds / ideal}

    field = {"limits differ": partial(measure, stated), "one limit": partial(measure, unstated)}
    results = alternate(dict(field), setting.rounds)
    print_table(f"{len(stated):,} rows on 8 replicas, one at half speed", results)
    return [
        Target(
            f"8 simulated replicas, long-tailed answers, {name}: times the ideal time",
            [figures["÷ the ideal"] for figures in rounds],
            "≤ 1.05",
        )
        for name, rounds in results.items()
    ]
