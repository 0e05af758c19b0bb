"""How near an estimate from 2% of the rows comes to the whole run, at a GPU's pace."""

import tempfile
import time
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from batchmill import Client, Range
from benchmarks import paced
from benchmarks.paced_servers import local_client, paced_environment
from benchmarks.rounds import Target
from benchmarks.setting import Setting
from benchmarks.workloads import Request

_LONG = paced.WORKLOADS["long"]
WORKLOADS = paced.WORKLOADS | {
    "sorted": replace(
        _LONG, requests=lambda its: sorted(_LONG.requests(its), key=lambda row: row["max_tokens"])
    )
}


def compare(setting: Setting) -> list[Target]:
    def engine_of(name: str) -> tuple[str, str]:
        return WORKLOADS[name].gpu, WORKLOADS[name].layout

    targets = []
    for (gpu, layout), names in groupby(
        sorted(setting.workloads or WORKLOADS, key=engine_of), engine_of
    ):
        with (
            tempfile.TemporaryDirectory(prefix="bench-") as folder,
            paced_environment(PACED_GPU=gpu),
        ):
            model = paced.write_model(Path(setting.folder), layout, Path(folder))
            with local_client(model, paced.ENGINE | setting.engine) as client:
                for name in names:
                    rows = WORKLOADS[name].requests(setting)
                    targets += _measured(client, name, rows, setting.rounds)
    return targets


def _measured(client: Client, name: str, rows: list[Request], rounds: int) -> list[Target]:
    """An owner has a prefix cache of its own, so each batch starts cold."""
    found = [client.estimate(rows, sample=0.02, owner=f"{name} {n}") for n in range(rounds)]
    batch, began = client.submit(rows, owner=name), time.monotonic()
    real, seconds = batch.wait(), time.monotonic() - began
    batch.delete()
    usage, run = real.usage, real.usage - real.shared_usage
    figures: dict[str, tuple[list[Range], float]] = {
        "tokens": (
            [each.prompt_tokens + each.completion_tokens for each in found],
            usage.prompt_tokens + usage.completion_tokens,
        ),
        "tokens computed": ([each.computed_tokens for each in found], run.computed_tokens),
        "time": ([each.seconds for each in found], seconds),
    }
    targets = []
    for what, (ranges, truth) in figures.items():
        inside = sum(each.low <= truth <= each.high for each in ranges)
        ratios = [each.value / truth for each in ranges]
        print(
            f"{name}, {what}: {truth:,.1f}, in {inside} of {rounds} ranges;",
            *map("{:.2f}".format, ratios),
            flush=True,
        )
        targets.append(Target(f"`{name}`, {what}: estimate over real", ratios, "0.85 to 1.15"))
    return targets
