"""Rows that bring a draft, beside the same rows with none, on one engine with the real weights."""

import asyncio
import json
import random
import secrets
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenizers import Tokenizer

from batchmill.config import ModelConfig
from batchmill.protocol import Completion, Row
from batchmill_workers.respond import Responder
from benchmarks import workloads
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.setting import Setting
from benchmarks.workloads import Request

TOKENS = 200
AT_ONCE = (1, 4, 16)
NONE = "No draft"
GOOD = "The last tenth wrong"
_WRONG_WORD = " oxygen"  # one token, so that a spoiled text keeps the tokens around it


class Draft(NamedTuple):
    wrong: Callable[[random.Random], range | list[int]]  # the places of its mistakes
    field: str = "prediction"


DRAFTS = {
    GOOD: Draft(lambda draw: range(TOKENS * 9 // 10, TOKENS)),
    "A random tenth wrong": Draft(lambda draw: draw.sample(range(TOKENS), TOKENS // 10)),
    "Only the first 3 tokens right": Draft(lambda draw: range(3, TOKENS)),
    "All wrong": Draft(lambda draw: range(TOKENS)),
}
DRAFTS[f"{GOOD}, as `draft_input_ids`"] = DRAFTS[GOOD]._replace(field="draft_input_ids")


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
    draw, tokenizer = random.Random(0), Tokenizer.from_file(f"{setting.folder}/tokenizer.json")
    mistake = tokenizer.encode(_WRONG_WORD).ids[-1]
    stories = (f"Write a story with: {workloads.prose(draw, 30)}" for _ in range(rows))
    # No text can hold an EOS, so the answers must have none.
    requests = [workloads.request(text, TOKENS) for text in stories]
    requests = [each | {"ignore_eos": False, "min_tokens": TOKENS} for each in requests]
    expected = [done.raw[0].token_ids for done in runner.run(_answers(responder, requests))]
    first = requests[0] | {"draft_input_ids": expected[0]}
    runner.run(_answers(responder, [first]))  # vLLM compiles its scoring

    def spoiled(ids: list[int], draft: Draft) -> Request:
        wrong = set(draft.wrong(draw))
        ids = [mistake if at in wrong else token for at, token in enumerate(ids)]
        text = {"type": "content", "content": tokenizer.decode(ids)}
        return {draft.field: text if draft.field == "prediction" else ids}

    def one_round(draft: Draft | None) -> Figures:
        pairs = zip(requests, expected, strict=True)
        bodies = [each | spoiled(ids, draft) for each, ids in pairs] if draft else requests
        started = time.monotonic()
        found = runner.run(_answers(responder, bodies))
        seconds = time.monotonic() - started
        details = [json.loads(done.body)["usage"]["completion_tokens_details"] for done in found]
        accepted = statistics.mean(each.get("accepted_prediction_tokens", 0) for each in details)
        changed = sum(d.raw[0].token_ids != ids for d, ids in zip(found, expected, strict=True))
        return {"s": seconds, "accepted in a row": accepted, "rows changed": changed}

    drafts = {NONE: None} | DRAFTS
    results = alternate({name: partial(one_round, d) for name, d in drafts.items()}, setting.rounds)
    for figures in results.values():
        for own, plain in zip(figures, results[NONE], strict=True):
            own["times as fast"] = plain["s"] / own["s"]
    print_table(f"Drafts of {TOKENS} tokens, with {rows} in the engine at once", results)
    gains = {
        name: [figures["times as fast"] for figures in results[name]]
        for name, draft in DRAFTS.items()
        if draft.field == "prediction"
    }
    worst = min(gains.values(), key=statistics.median)
    targets = [Target(f"The worst prediction, {rows} at once, against none", worst, "≥ 0.95")]
    if rows == 1:
        targets.append(Target("A good prediction, alone, against none", gains[GOOD], "≥ 4"))
    return targets


async def _answers(responder: Responder, requests: list[Request]) -> list[Completion]:
    """The salt keeps each contender from the cache that another has filled."""
    own = {"cache_salt": secrets.token_hex()}
    rows = [Row(0, 1, "row", json.dumps(each | own).encode()) for each in requests]
    return await asyncio.gather(*map(responder.respond, rows))
