"""Real vLLM with a worker that takes as long as an H100 would, beside vLLM's own batch tools.

Time runs from the loaded model to the written file.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from tokenizers import Tokenizer

from benchmarks import contenders, workloads
from benchmarks.contenders import Contender, Job
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.setting import Setting
from benchmarks.workloads import Request

ENGINE = {
    "worker_cls": "benchmarks.paced_worker.PacedWorker",
    "load_format": "dummy",
    "hf_overrides": {"num_hidden_layers": 1},
    "num_gpu_blocks_override": 12000,
    "block_size": 32,
    "max_model_len": 4096,
    "max_num_seqs": 1024,
    "max_num_batched_tokens": 16384,
    # The model itself never runs, and these only make it load alike and quickly for all.
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 30,
    "distributed_executor_backend": "uni",  # as on one GPU
}
ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": ":".join([str(Path(__file__).parents[1]), *sys.path]),
}
OURS = "Batchmill"
FIELD = {
    OURS: contenders.batchmill_run,
    "LLM.chat": contenders.llm_chat,
    "run_batch": contenders.run_batch,
}


class Workload(Struct, frozen=True):
    title: str
    gpu: str  # a key of the worker's `PACES`
    requests: Callable[[Setting], list[Request]]
    target: float  # times as fast as the faster peer


def _documents(setting: Setting) -> list[Request]:
    """The KV cache holds about a third of them."""
    tokenizer = Tokenizer.from_file(f"{setting.folder}/tokenizer.json")
    return workloads.shuffled(workloads.documents(tokenizer, 2100))


WORKLOADS = {
    "long": Workload("Long answers", "h100-8b", lambda _: workloads.long_answers(3000), 1.0),
    "labels": Workload("Short labels", "h100-8b", lambda _: workloads.labels(20_000, 4), 1.15),
    "small": Workload("Short labels", "h100-0.6b", lambda _: workloads.labels(20_000, 4), 1.5),
    "repeats": Workload(
        "Each value about four times", "h100-8b", lambda _: workloads.labels(20_000, 24, 5000), 2.5
    ),
    "documents": Workload("Shuffled shared documents", "h100-8b", _documents, 2.5),
}


def measure(contender: Contender, job: Job, gpu: str) -> Figures:
    with tempfile.NamedTemporaryFile("r") as log:
        paced = ENVIRONMENT | {"PACED_GPU": gpu, "PACED_LOG": log.name}
        outcome = contender(replace(job, environment=paced))
        (loaded, *_), *steps = [[*map(float, line.split())] for line in log]
    written = [usage["completion_tokens"] for usage in outcome.usages]
    if sorted(written) != sorted(request["max_tokens"] for request in job.requests):
        sys.exit(f"{contender.__name__} did not write the tokens that the rows ask for")
    seconds = outcome.written - loaded
    return {
        "s": seconds,
        "GPU busy %": 100 * sum(end - start for start, end, *_ in steps) / seconds,
        "steps": len(steps),
        "s to the first step": steps[0][0] - loaded,
        "s after the last": outcome.written - steps[-1][1],
    }


def compare(workload: Workload, setting: Setting) -> list[Target]:
    job = Job(setting.folder, ENGINE | setting.engine, workload.requests(setting))
    field = {n: c for n, c in FIELD.items() if c.__name__ not in setting.without}
    results = alternate(
        {name: partial(measure, each, job, workload.gpu) for name, each in field.items()},
        setting.rounds,
    )
    title = f"{workload.title}, `{workload.gpu}`"
    print_table(title, results)
    ours = results.pop(OURS)
    rounds = zip(ours, *results.values(), strict=True)
    ratios = [min(peer["s"] for peer in peers) / own["s"] for own, *peers in rounds if peers]
    return (
        [Target(f"{title}: times the faster peer", ratios, f"≥ {workload.target}")]
        if ratios
        else []
    )
