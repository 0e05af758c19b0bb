"""Real vLLM with a worker that takes as long as an H100 would, beside vLLM's own batch tools.

Time runs from the loaded model to the written file.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from tokenizers import Tokenizer

from benchmarks import contenders, workloads
from benchmarks.contenders import Contender, Job
from benchmarks.rounds import Figures, Results, Target, alternate, print_table
from benchmarks.setting import Setting
from benchmarks.workloads import Request

ENGINE: dict[str, Any] = {
    "worker_cls": "benchmarks.paced_worker.PacedWorker",
    "block_size": 32,
    "max_model_len": 4096,
    "max_num_seqs": 1024,
    "max_num_batched_tokens": 16384,
    "enforce_eager": True,
    "distributed_executor_backend": "uni",  # as on one GPU
}
ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or the CPU build overrides `uni`
    "PYTHONPATH": ":".join([str(Path(__file__).parents[1]), *sys.path]),
}
# What a layout changes in the model's config. vLLM takes its kind of cache from the architecture.
LAYOUTS: dict[str, dict[str, Any]] = {
    "full attention": {},
    "sliding window": {  # as narrow and as frequent as gpt-oss's
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 128,
    },
    "hybrid": {  # as Qwen3.5 has it
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
}
OURS = "Batchmill"
FIELD = {
    OURS: contenders.batchmill_run,
    "LLM.chat": contenders.llm_chat,
    "run_batch": contenders.run_batch,
}


class Workload(Struct, frozen=True):
    title: str
    gpu: str  # a key of `PACES`
    requests: Callable[[Setting], list[Request]]
    target: float | None  # times as fast as the faster peer
    layout: str = "full attention"
    relative_to: str = ""  # a workload, if the target is a part of the gain on that
    busy: float | None = None  # a target for the worker, in percent of the time

    def __str__(self) -> str:
        return f"{self.title}, `{self.gpu}`, {self.layout}"


def _labels(_: Setting) -> list[Request]:
    return workloads.labels(20_000, 4)


def _documents(setting: Setting) -> list[Request]:
    """The KV cache holds about a third of them."""
    tokenizer = Tokenizer.from_file(f"{setting.folder}/tokenizer.json")
    return workloads.shuffled(workloads.documents(tokenizer, 2100))


WORKLOADS = {
    "long": Workload("Long answers", "h100-8b", lambda _: workloads.long_answers(3000), 1.0),
    "overflow": Workload(
        "Answers that overflow the cache", "h100-8b", lambda _: workloads.reasoning(1000), 1.03
    ),
    "labels": Workload("Short labels", "h100-8b", _labels, None, busy=98),
    "small": Workload("Short labels", "h100-0.6b", _labels, 3),
    "repeats": Workload(
        "Each value about four times", "h100-8b", lambda _: workloads.labels(20_000, 24, 5000), 2.5
    ),
    "documents": (_DOCUMENTS := Workload("Shuffled shared documents", "h100-8b", _documents, 2.5)),
    "hybrid-labels": Workload("Short labels", "h100-8b", _labels, 3, "hybrid"),
    "hybrid-documents": replace(_DOCUMENTS, target=0.9, layout="hybrid", relative_to="documents"),
    "sliding-documents": replace(
        _DOCUMENTS, target=0.9, layout="sliding window", relative_to="documents"
    ),
}
_measured: dict[Workload, Results] = {}


def write_model(source: Path, layout: str, folder: Path) -> str:
    """The source's tokenizer and template, with no weights."""
    for file in source.iterdir():
        if file.suffix in (".json", ".jinja", ".txt"):
            shutil.copyfile(file, folder / file.name)
    config = json.loads((source / "config.json").read_bytes()) | LAYOUTS[layout]
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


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
        "tokens computed": sum(tokens for _, _, tokens, *_ in steps),
        "s to the first step": steps[0][0] - loaded,
        "s after the last": outcome.written - steps[-1][1],
    }


def compare(workload: Workload, setting: Setting) -> list[Target]:
    gains, targets = _gains(workload, setting), []
    what = f"{workload}: times the faster peer"
    goal = f"≥ {workload.target}" if workload.target else ""
    if other := WORKLOADS.get(workload.relative_to):
        parts = [own / its for own, its in zip(gains, _gains(other, setting), strict=True)]
        targets.append(Target(f"{workload}: part of the gain with {other.layout}", parts, goal))
    if workload.busy:
        busy = [figures["GPU busy %"] for figures in _results(workload, setting)[OURS]]
        targets.append(Target(f"{workload}: the worker is busy, %", busy, f"≥ {workload.busy}"))
    return [t for t in (Target(what, gains, "" if other else goal), *targets) if t.measured]


def _gains(workload: Workload, setting: Setting) -> list[float]:
    rounds = zip(*_results(workload, setting).values(), strict=True)
    return [min(peer["s"] for peer in peers) / ours["s"] for ours, *peers in rounds if peers]


def _results(workload: Workload, setting: Setting) -> Results:
    """Each workload is timed once in a run, however many targets rest on it."""
    if workload not in _measured:
        field = {n: c for n, c in FIELD.items() if c.__name__ not in setting.without}
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            model = write_model(Path(setting.folder), workload.layout, Path(folder))
            job = Job(model, ENGINE | setting.engine, workload.requests(setting))
            timed = {name: partial(measure, its, job, workload.gpu) for name, its in field.items()}
            _measured[workload] = alternate(timed, setting.rounds)
        print_table(str(workload), _measured[workload])
    return _measured[workload]
