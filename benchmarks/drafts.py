"""Rows that bring a draft, beside the same rows with none, on one engine with the real weights."""

import asyncio
import json
import random
import secrets
import sys
import time
from collections.abc import Callable
from functools import partial

from batchmill.config import ModelConfig
from batchmill.protocol import Row
from batchmill_workers.respond import Responder
from benchmarks import workloads
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.setting import Setting
from benchmarks.workloads import Request

TOKENS = 200
AT_ONCE = (1, 16)
NONE = "No draft"

Spoiler = Callable[[list[int], random.Random], list[int]]


def _wrong_at_the_end(ids: list[int], draw: random.Random) -> list[int]:
    right = len(ids) * 9 // 10
    return ids[:right] + [token + 1 for token in ids[right:]]


def _wrong_here_and_there(ids: list[int], draw: random.Random) -> list[int]:
    wrong = set(draw.sample(range(len(ids)), len(ids) // 10))
    return [token + (at in wrong) for at, token in enumerate(ids)]


DRAFTS: dict[str, Spoiler] = {
    NONE: lambda ids, draw: [],
    "The last tenth wrong": _wrong_at_the_end,
    "A random tenth wrong": _wrong_here_and_there,
    "All wrong": lambda ids, draw: [token + 1 for token in ids],
}


def compare(setting: Setting) -> list[Target]:
    config = ModelConfig(setting.folder, {"dtype": "float32"} | setting.engine)
    with asyncio.Runner() as runner:
        responder = runner.run(Responder.start("m", config))
        try:
            return [t for rows in AT_ONCE for t in _compare(runner, responder, rows, setting)]
        finally:
            runner.run(responder.close())


def _compare(
    runner: asyncio.Runner, responder: Responder, rows: int, setting: Setting
) -> list[Target]:
    draw = random.Random(0)
    stories = (f"Write a story with: {workloads.prose(draw, 30)}" for _ in range(rows))
    requests = [workloads.request(text, TOKENS) for text in stories]
    expected = runner.run(_answers(responder, requests, [[]] * rows))
    runner.run(_answers(responder, requests[:1], expected[:1]))  # vLLM compiles its scoring

    def one_round(spoil: Spoiler) -> Figures:
        drafts = [spoil(ids, draw) for ids in expected]
        started = time.monotonic()
        found = runner.run(_answers(responder, requests, drafts))
        seconds = time.monotonic() - started
        if changed := sum(ids != same for ids, same in zip(found, expected, strict=True)):
            print(f"{changed} of {rows} rows came out otherwise", file=sys.stderr)
        return {"s": seconds, "rows changed": changed}

    results = alternate(
        {n: partial(one_round, spoil) for n, spoil in DRAFTS.items()}, setting.rounds
    )
    print_table(f"Drafts of {TOKENS} tokens, with {rows} in the engine at once", results)
    return [
        Target(
            f"{name}, {rows} at once: times as fast as with no draft",
            [a["s"] / b["s"] for a, b in zip(results[NONE], results[name], strict=True)],
            "≥ 2" if "tenth" in name else "",
        )
        for name in DRAFTS
        if name != NONE
    ]


async def _answers(
    responder: Responder, requests: list[Request], drafts: list[list[int]]
) -> list[list[int]]:
    """The salt keeps each contender from the cache that another has filled."""
    own = {"cache_salt": secrets.token_hex()}
    bodies = [r | own | {"draft_input_ids": ids} for r, ids in zip(requests, drafts, strict=True)]
    rows = [Row(0, 1, "row", json.dumps(body).encode()) for body in bodies]
    return [done.raw[0].token_ids for done in await asyncio.gather(*map(responder.respond, rows))]
