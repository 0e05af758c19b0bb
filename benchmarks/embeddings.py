"""Distinct texts through `batchmill run` and through vLLM's `LLM.embed`, with the real weights."""

import random
import sys
from functools import partial

from batchmill_router.autoscale.limits import vllm_is_cpu_build
from batchmill_workers.profile import locate
from benchmarks import contenders, workloads
from benchmarks.contenders import Contender, Job
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.setting import Setting

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = 5000
ON_A_CPU = {"dtype": "float32", "enforce_eager": True, "distributed_executor_backend": "uni"}
OURS, THEIRS = "Batchmill", "LLM.embed"


def compare(setting: Setting) -> list[Target]:
    draw = random.Random(0)
    texts = [workloads.prose(draw, draw.randint(10, 100)) for _ in range(TEXTS * setting.scale)]
    engine = (ON_A_CPU if vllm_is_cpu_build() else {}) | setting.engine
    job = Job(str(locate(MODEL, weights=True)), engine, [{"input": text} for text in texts])
    field = {OURS: contenders.batchmill_run, THEIRS: contenders.llm_embed}
    results = alternate({n: partial(_measure, c, job) for n, c in field.items()}, setting.rounds)
    print_table(title := f"Embedding {len(texts):,} texts", results)
    pairs = list(zip(results[OURS], results[THEIRS], strict=True))
    if any(ours["tokens"] != theirs["tokens"] for ours, theirs in pairs):
        sys.exit("the two did not embed the same tokens")
    ratios = [theirs["s"] / ours["s"] for ours, theirs in pairs]
    return [Target(f"{title}: times as fast as `LLM.embed`", ratios, "≥ 0.97")]


def _measure(contender: Contender, job: Job) -> Figures:
    outcome = contender(job)
    return {
        "s": outcome.ended - outcome.began,
        "whole command, s": outcome.exited - outcome.launched,
        "tokens": sum(usage["prompt_tokens"] for usage in outcome.usages),
    }
