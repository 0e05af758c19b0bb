"""`batchmill estimate`: what a job would take, from a sample of its rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.reports import amount, money, print_json, visible
from batchmill.cli.run_job import Job, on_its_service
from batchmill.cli.runners import Runner, on_service, on_this_machine
from batchmill.local_client import require_servers
from batchmill.quality import Estimate, Estimator, Range


def _rows_or_share(text: str) -> float:
    with options.as_usage():
        if not text.endswith("%"):
            return float(text)
        if not 0 < (share := float(text[:-1]) / 100) < 1:
            raise ValueError("a share is above 0% and below 100%")
        return share


@options.takes_input
def estimate(
    input: options.Input,
    model: options.LocalModel = None,
    sample: Annotated[
        float | None,
        Option(metavar="N|P%", parser=_rows_or_share, help="Default: 2%, from 200 to 5,000 rows."),
    ] = None,
    gpu_hour: Annotated[
        float | None, Option(metavar="PRICE", help="Of one GPU for an hour. Default: the config's.")
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="OUTPUT", help="Use the cache of this output's run."),
    ] = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    endpoint: options.EndpointUrls = None,
    state_dir: options.StateDir = None,
    url: options.Service = None,
    cache: options.ServiceCache = None,
    no_dedupe: options.NoDedupe = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a sample, and tell the whole job's tokens, time and cost. `run` reuses its answers."""
    overrides = input.overrides()
    local = {"config": config, "engine-args": engine_args, "state-dir": state_dir}
    options.check_place(url, cache, local | {"endpoint": endpoint})
    served = (
        {} if url else dict([options.model_from(model, config, engine_args, overrides, endpoint)])
    )
    model = model or next(iter(served), None)
    if served:
        require_servers(served.values())
    items = progress.counted(input.rows(), "reading")
    estimator = Estimator(items, overrides | ({"model": model} if model else {}), sample, gpu_hour)
    full = Job(input.sources, output, model, {}, dedupe=not no_dedupe)
    # Its batches go by another output's name, so that they take the place of no run's.
    job = replace(full, output=str(Path(full.estimate_folder(), "sample")))
    running: AbstractContextManager[Runner]
    if url:
        cache = cache or (output and on_its_service(full, None)[1])
        running = on_service(job, url, cache, keeps_answers=bool(cache))
    else:
        root = state_dir or (full.state_folder() if output else full.estimate_folder())
        running = on_this_machine(job, served, root, None, False)
    with running as runner:
        found = runner.estimate(estimator)
    if as_json:
        print_json(found)
    else:
        print(_as_text(found, is_kept=bool(cache or not url)))


def _as_text(found: Estimate, is_kept: bool) -> str:
    def spread(figure: Range, show: Callable[[float], str], unit: str = "") -> str:
        low, high = show(figure.low), show(figure.high)
        return show(figure.value) + unit + (f" ({low} to {high})" if low != high else "")

    count, percent = "{:,.0f}".format, "{:.1%}".format
    kept = "kept" if is_kept else "not kept, for want of -o or --cache"
    flags = [spread(s, percent, f" {flag}") for flag, s in found.flags.items() if s.value]
    unseen = [share.high for share in found.flags.values() if not share.value]
    if any(unseen):
        flags.append(f"{'any other' if flags else 'each'} below {max(unseen):.1%}")
    replicas = f"{found.replicas} replica" + "s" * (found.replicas > 1)
    lines = [
        (
            "rows",
            f"{found.rows:,}; a sample of {found.sampled:,} has run, and its answers are {kept}",
        ),
        ("cache", found.reused.value and spread(found.reused, count, " rows were known")),
        ("tokens", spread(found.prompt_tokens, count, " prompt")),
        ("", spread(found.completion_tokens, count, " completion")),
        ("", spread(found.computed_tokens, count, " to compute")),
        ("gpu", spread(found.gpu_hours, amount, " GPU-hours")),
        ("time", f"{spread(found.seconds, _duration)} on {replicas}, once loaded"),
        ("cost", spread(found.cost, money) if found.cost else "give --gpu-hour to see it"),
        ("flags", ", ".join(flags) or "none"),
        ("error", found.first_error),
    ]
    return "\n".join(f"{name:<8} {visible(text)}" for name, text in lines if text)


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 100 else ("s", 1)
    return f"{seconds / size:,.1f} {unit}"
