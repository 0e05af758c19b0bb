"""`batchmill run`: a whole batch on this machine, resumable."""

import hashlib
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from batchmill.async_client import DEFAULT_OWNER, chunks_of
from batchmill.cli import options, progress
from batchmill.cli.output import check_writable, is_stream, write_lines
from batchmill.cli.reports import print_json
from batchmill.client import Batch, Client
from batchmill.errors import InvalidInput, ServiceError
from batchmill.model_config import ModelConfig
from batchmill.private_service import require_servers
from batchmill.result import output_line
from batchmill.resume import EarlierResults
from batchmill.settings import ServiceConfig, service_config
from batchmill.store.drafts import Terms
from batchmill.submission import Submission

LAST_USED = "last-used"


def run(
    source: options.Input,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="For the results; - prints them."),
    ],
    model: Annotated[
        str | None, typer.Option(help="A hub name or a folder; with --config, one of its models.")
    ] = None,
    config: options.Config = None,
    settings: options.Settings = None,
    engine_args: options.EngineArgs = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the queue and the log. Default: FILE.batchmill."),
    ] = None,
    strict: options.Strict = False,
    retry: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FLAG",
            callback=options.flags_or_failed,
            help="Rerun the last run's choices with this flag, or its `failed` rows, with --set.",
        ),
    ] = None,
    fail_on: options.FailOn = None,
    raw: options.Raw = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a batch on this machine. Run it again to resume."""
    if model is None and config is None:
        raise typer.BadParameter("give --model or --config")
    overrides = options.overrides_from(settings)
    service = service_config(model, config, options.engine_args_from(engine_args))
    if len(service.models) > 1:
        raise typer.BadParameter(f"choose one of {', '.join(service.models)}", param_hint="--model")
    if "model" in overrides:
        raise typer.BadParameter("name the model with --model", param_hint="--set")
    ((name, entry),) = service.models.items()
    _check_paths(source, output)
    require_servers()
    from batchmill_router.identity import identity_of
    from batchmill_router.launcher import LocalService
    from batchmill_router.private_redis import private_redis
    from batchmill_router.state_dir import locked

    root = state_dir or Path(f"{source.name if is_stream(output) else output}.batchmill")
    job = f"run-{_digest([os.path.relpath(source, root), model or name, identity_of(entry)])}"
    folder = _last_used(root, job) if retry else root / f"{job}-{_digest(overrides)}"
    with ExitStack() as stack:
        folder = stack.enter_context(locked(folder))
        url = stack.enter_context(private_redis(folder))
        client = stack.enter_context(Client(url))
        client._use_storage(str(folder / "storage"), id="state folder")
        if retry:
            batch, reused = _retry(client, retry, overrides), 0
        else:
            overrides["model"] = model or name
            batch, reused = _submit(client, source, entry, overrides, strict)
        (folder / LAST_USED).touch()
        status, gave_up = batch.status(), None
        if not status.done:
            with LocalService(ServiceConfig(service.models), url, folder) as local:
                try:
                    status = progress.watch(batch, local.doing)
                except KeyboardInterrupt:
                    progress.tell("stopping; the same command resumes", "run_interrupted")
                    raise
                except progress.Paused:
                    status = batch.cancel()
                    gave_up = (
                        f"too many rows killed or hung the engine (log: {local.log}); {output} has "
                        "the results so far, and the same command resumes"
                    )
        lines = (output_line(record, raw) for record in batch._records(ordered=True, wait=True))
        write_lines(output, lines if is_stream(output) else progress.counted(lines, "writing"))
    progress.tell_summary(status, resumed=reused, output=str(output))
    if as_json:
        print_json(status)
    if gave_up:
        raise ServiceError(gave_up)
    raise options.exit_for(status, fail_on)


def _check_paths(source: Path, output: Path) -> None:
    check_writable(output)
    if source.is_dir() or not os.access(source, os.R_OK):
        next(chunks_of(source))  # raises, with the cause
    if not is_stream(output) and output.exists() and output.samefile(source):
        raise InvalidInput(f"cannot write {output}: it is the input")


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def _last_used(root: Path, job: str) -> Path:
    marks = list(root.glob(f"{job}-*/{LAST_USED}"))
    if not marks:
        raise InvalidInput(f"{root} has no run of this input and model to retry")
    return max(marks, key=lambda mark: mark.stat().st_mtime_ns).parent


def _retry(client: Client, flags: list[str], overrides: dict[str, Any]) -> Batch:
    """Reopen the last batch. If it was interrupted, its unfinished rows run as well."""
    batch = client.batch(next(client.batches()).id)
    batch.cancel()
    batch.retry(flags=flags, overrides=overrides)
    return batch


def _submit(
    client: Client, source: Path, model: ModelConfig, overrides: dict[str, Any], strict: bool
) -> tuple[Batch, int]:
    """Queue the rows that have no result yet. Also return how many had one."""
    from batchmill_workers.preflight import checker_for

    with closing(EarlierResults(client._connection, model.engine)) as earlier:
        client._thread.run(earlier.load())
        submission = Submission(
            client._connection,
            Terms(DEFAULT_OWNER, labels=earlier.labels),
            overrides=overrides,
            strict=strict,
            earlier=earlier.take,
            check=checker_for(model) if strict else None,
        )
        batch = client._upload(submission, progress.counted(chunks_of(source), "reading", len))
        client._thread.run(earlier.retire())
    progress.tell_refusals(submission)
    return batch, earlier.reused
