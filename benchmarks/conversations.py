"""Conversations of six turns that overflow the KV cache, on real vLLM with the paced worker.

A row program with no settings runs beside clients that keep a fixed number of them open.
"""

import itertools
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks import paced, talkers, workloads
from benchmarks.paced_servers import steps_since
from benchmarks.paces import PACES
from benchmarks.rounds import Figures, Results, Target, alternate, print_table, ratios
from benchmarks.setting import Setting
from benchmarks.talkers import Talker, Transcript

CONVERSATIONS, WARM_UP = 600, 8
USUAL_OPEN = 500  # datatrove's default
# For each length of the histories, the fastest number to keep open, between its neighbours.
BY_HAND = {1.0: (175, 200, 215), 0.5: (200, 300, 350), 2.0: (100, 108, 120)}
REPLICAS, CACHE_TOKENS = 4, 384_000  # they divide the cache of one between them
OURS, DATATROVE = "A row program", "datatrove"
EXCESS = "times the fewest"

_seeds = itertools.count()  # no text comes twice, so an engine has nothing from an earlier run


def compare(setting: Setting) -> list[Target]:
    model, engine, targets = setting.folder, paced.ENGINE | setting.engine, []
    block = engine["block_size"]
    with ExitStack() as stack:
        unset, keeping = {}, None
        if "async_llm" not in setting.without:
            keeping = stack.enter_context(talkers.async_llm(model, engine))
            _measure(keeping(WARM_UP), block, 1, WARM_UP)
        if "program" not in setting.without:
            unset[OURS] = stack.enter_context(talkers.program(model, engine))
        if "datatrove" not in setting.without:
            unset[DATATROVE] = stack.enter_context(talkers.datatrove(model, engine))
        for talker in unset.values():
            _measure(talker, block, 1, WARM_UP)

        for length in setting.histories:
            numbers = setting.open or (*BY_HAND[length], USUAL_OPEN)
            field = unset | ({_plain(n): keeping(n) for n in numbers} if keeping else {})
            timed = {name: partial(_measure, its, block, length) for name, its in field.items()}
            results = alternate(timed, setting.rounds)
            title = f"{CONVERSATIONS} conversations, histories times {length:g}"
            print_table(f"{title}, `h100-8b`", results)
            targets += _targets(title, results) if OURS in results else []
    return targets


def on_replicas(setting: Setting) -> list[Target]:
    """Their engines share this machine's cores, so only the tokens say much."""
    engine = paced.ENGINE | setting.engine
    block = engine["block_size"]
    engine = {"num_gpu_blocks_override": CACHE_TOKENS // REPLICAS // block} | engine
    with talkers.program(setting.folder, engine, REPLICAS) as talker:
        _measure(talker, block, 1, WARM_UP)
        timed = partial(_measure, talker, block, 1, workers=REPLICAS)
        results = alternate({OURS: timed}, setting.rounds)
    title = f"{CONVERSATIONS} conversations on {REPLICAS} replicas"
    print_table(f"{title}, `h100-8b`", results)
    excess = [figures[EXCESS] for figures in results[OURS]]
    return [Target(f"{title}: {EXCESS} tokens", excess, "≤ 1.1")]


def fewest_tokens(transcript: Transcript, block: int) -> int:
    """What is computed if nothing is evicted. The prefix cache holds only whole blocks."""
    total = 0
    for turns in transcript.usages:
        cached = 0
        for prompt, answer in turns:
            context = prompt + answer - 1  # an answer's last token is not fed back
            total += context - cached
            cached = context // block * block
    return total


def least_seconds(transcript: Transcript, block: int) -> float:
    """No schedule takes less: each token is computed, and each answer's token reads its context."""
    pace, turns = PACES["h100-8b"], itertools.chain(*transcript.usages)
    read = sum(answer * prompt + answer * (answer - 1) // 2 for prompt, answer in turns)
    return fewest_tokens(transcript, block) * pace.per_token + read * pace.per_context_token


def _measure(
    talker: Talker, block: int, length: float, count: int = CONVERSATIONS, workers: int = 1
) -> Figures:
    script = workloads.conversations(count, length, next(_seeds))
    transcript = talker.run(script)
    written = [[answer for _, answer in turns] for turns in transcript.usages]
    if written != [[script.fields["max_tokens"]] * len(turns) for turns in script.turns]:
        sys.exit("a contender did not write the tokens that the conversations ask for")
    steps, seconds = steps_since(talker.log, transcript.began), transcript.ended - transcript.began
    tokens = sum(step.tokens for step in steps)
    return {
        "s": seconds,
        "the least possible, s": least_seconds(transcript, block) / workers,
        "GPU busy %": 100 * sum(step.end - step.start for step in steps) / seconds / workers,
        "steps": len(steps),
        "tokens computed": tokens,
        EXCESS: tokens / fewest_tokens(transcript, block),
        "s to the first step": min(step.start for step in steps) - transcript.began,
        "s after the last": transcript.ended - max(step.end for step in steps),
    }


def _plain(open: int) -> str:
    return f"`AsyncLLM` with {open} open"


def _targets(title: str, results: Results) -> list[Target]:
    gains = {name: ratios(results, "s", name, OURS) for name in results if name != OURS}
    by_hand = [its for name, its in gains.items() if name != DATATROVE]
    best = [min(each) for each in zip(*by_hand, strict=True)]
    found = [
        (f"{USUAL_OPEN} open", gains.get(_plain(USUAL_OPEN)), "≥ 2.3"),
        ("the best number by hand", best, "≥ 0.9"),
        (DATATROVE, gains.get(DATATROVE), ""),
    ]
    return [Target(f"{title}: times as fast as {who}", its, aim) for who, its, aim in found if its]
