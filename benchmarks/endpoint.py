"""Batchmill on a paced `vllm serve`, beside a plain client that keeps a number of requests open.

The server and Batchmill's service stay up. Time runs from having the rows to having every answer.
"""

import asyncio
import secrets
import sys
import time
from collections.abc import Callable
from functools import partial

import aiohttp

from batchmill import Client, local
from benchmarks import paced
from benchmarks.paced_servers import Server, vllm_server
from benchmarks.rounds import Figures, Target, alternate, print_table, ratios
from benchmarks.setting import Setting
from benchmarks.workloads import Request

OURS = "Batchmill"
# For each workload, the numbers to keep open, and the target against the best of them.
BY_HAND = {
    "long": ((512, 1024, 2048), "≥ 0.95"),
    "labels": ((512, 1024, 2048), "≥ 0.95"),
    "documents": ((512,), "≥ 2"),
}

Sender = Callable[[list[Request]], list[int]]  # gives the tokens of each answer


def compare(setting: Setting) -> list[Target]:
    model, targets = setting.folder, []
    with (
        vllm_server(model, paced.ENGINE | setting.engine) as server,
        local(model, endpoint=server.url) as client,
    ):
        for name, (numbers, goal) in BY_HAND.items():
            workload = paced.WORKLOADS[name]
            senders: dict[str, Sender] = {OURS: partial(_submit, client)}
            for number in setting.open or numbers:
                senders[f"{number:,} open"] = partial(_post, server.url, model, number)
            requests = workload.requests(setting)
            timed = {who: partial(_measure, its, server, requests) for who, its in senders.items()}
            results = alternate(timed, setting.rounds)
            print_table(f"{workload}, on `vllm serve`", results)
            gains = [ratios(results, "s", who, OURS) for who in results if who != OURS]
            best = [min(each) for each in zip(*gains, strict=True)]
            targets.append(Target(f"{workload}: times the best plain client", best, goal))
    return targets


def _measure(send: Sender, server: Server, requests: list[Request]) -> Figures:
    salt = {"cache_salt": secrets.token_hex(8)}  # so the server has nothing from an earlier run
    salted, began = [request | salt for request in requests], time.time()
    written = send(salted)
    seconds, steps = time.time() - began, server.steps_since(began)
    if sorted(written) != sorted(request["max_tokens"] for request in requests):
        sys.exit("a contender did not write the tokens that the rows ask for")
    return {
        "s": seconds,
        "GPU busy %": 100 * sum(step.end - step.start for step in steps) / seconds,
        "steps": len(steps),
        "tokens computed": sum(step.tokens for step in steps),
        "s to the first step": steps[0].start - began,
    }


def _submit(client: Client, requests: list[Request]) -> list[int]:
    return [result.usage.completion_tokens for result in client.submit(requests).as_completed()]


def _post(url: str, model: str, number: int, requests: list[Request]) -> list[int]:
    waiting, written = iter(requests), []

    async def keep_one_open(http: aiohttp.ClientSession) -> None:
        for request in waiting:
            body = request | {"model": model}
            async with http.post(f"{url}/chat/completions", json=body) as reply:
                written.append((await reply.json())["usage"]["completion_tokens"])

    async def post_all() -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            await asyncio.gather(*(keep_one_open(http) for _ in range(number)))

    asyncio.run(post_all())
    return written
