"""`batchmill run`: a whole batch on this machine, resumable."""

import hashlib
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.structs import replace
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.reports import print_json
from batchmill.cli.serve import check_free
from batchmill.cli.used_controls import UsedControls
from batchmill.client import Batch, ResumingClient
from batchmill.config import HttpConfig, ModelConfig, ServiceConfig
from batchmill.follow import Status
from batchmill.inputs import files
from batchmill.local_client import require_servers
from batchmill.outputs import check_writable, is_stream
from batchmill.protocol import (
    LISTED_CONTROLS,
    InputRow,
    InvalidInput,
    Refusal,
    Refusals,
    Row,
    ServiceError,
    overlay,
)

LAST_USED = "last-used"


@options.takes_input
def run(
    input: options.Input,
    output: options.Output,
    model: options.LocalModel = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    state_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="For the queue and the log. Default: FILE.batchmill."),
    ] = None,
    strict: options.Strict = False,
    no_dedupe: options.NoDedupe = False,
    retry: Annotated[
        list[str] | None,
        Option(
            metavar="FLAG",
            callback=options.flags_or_failed,
            help="Rerun the last run's choices with this flag, or its `failed` rows, with --set.",
        ),
    ] = None,
    fail_on: options.FailOn = None,
    raw: options.Raw = False,
    as_json: options.AsJson = False,
    port: Annotated[
        int | None, Option(min=1, max=65535, help="Serve the console on this port while it runs.")
    ] = None,
) -> None:
    """Run a batch on this machine. Run it again to resume."""
    sources, schema = input.sources, input.schema
    overrides = (
        options.overrides_from(input.settings, None, input.show_schema)
        if retry
        else input.overrides()
    )
    name, entry = options.model_from(model, config, engine_args, overrides)
    if retry and input.limit:
        raise typer.BadParameter("--retry reruns the last run as it was", param_hint="--limit")
    check_writable(output)
    _check_apart(output, [*sources, *(str(path) for path in (schema, config) if path)])
    items = input.rows()
    if not retry:
        items = options.with_first_read(items)
    require_servers()
    from batchmill.private_service import identity_of, local_service, quick_checks

    if schema and not retry:
        _check_schema(schema, overrides["response_format"]["json_schema"]["schema"])
    root = state_dir or Path(f"{_stem(sources[0]) if is_stream(output) else output}.batchmill")
    job = f"run-{_digest([_identity(sources, root), model or name, identity_of(entry)])}"
    folder = last_used(root, job) if retry else root / f"{job}-{_digest(overrides)}"
    service = own_service(folder, {name: entry})
    if http := HttpConfig(port=port) if port else None:
        check_free(http)
        service = replace(service, http=http)
    with (
        local_service(service, folder, storage_id="state folder") as (url, ray),
        ResumingClient(url) as client,
    ):
        used = UsedControls(folder)
        used.see(msgspec.json.encode(overlay(entry.defaults, overrides)))
        if retry:
            batch, reused = _retry(client, retry, overrides), 0
        else:
            overrides["model"] = model or name
            batch, reused = _submit(
                client,
                items,
                entry,
                used,
                bool(input.limit),
                overrides=overrides,
                strict=strict,
                dedupe=not no_dedupe,
            )
        # Ray has not started, so it still takes this.
        service.models[name] = replace(entry, controls=[*entry.controls, *used.listed])
        (folder / LAST_USED).touch()
        write = partial(
            progress.write, batch, output, raw=raw, writer=_digest(str(folder.resolve()))
        )
        paused, written = False, False
        if not batch.status().done:
            with ray:
                quick_checks(service.models, folder)
                if http:
                    page = f"{http.console_url}#/batches/{batch.id}"
                    progress.tell(f"console  {page} (once Ray has started)", "console", url=page)
                # A stream cannot take back what it was given, and its reader may be slow.
                written = not is_stream(output)
                paused = _follow(batch, ray.doing, write if written else None)
        if not written:
            write(wait=True)
        status = batch.status()
    progress.tell_summary(status, resumed=reused, output=str(output))
    if as_json:
        print_json(status)
    if paused:
        raise ServiceError(
            f"too many rows killed or hung the engine (log: {ray.log}); {output} has the results "
            "so far, and the same command resumes"
        )
    raise options.exit_for(status, fail_on)


def _follow(batch: Batch, starting: Callable[[], str], write: Callable[..., None] | None) -> bool:
    """Show progress and write results until the batch ends. Returns whether it had paused."""
    paused = False

    def waiting() -> Generator[Status, None, None]:
        nonlocal paused
        try:
            yield from progress.watching(batch, starting)
        except progress.Paused:
            paused = True
            yield batch.cancel()

    try:
        with closing(waiting()) as moments:
            if write:
                write(wait=lambda: next(moments, None))
            for _ in moments:
                pass
    except KeyboardInterrupt:
        progress.tell("stopping; the same command resumes", "run_interrupted")
        raise
    return paused


def _check_apart(output: Path, inputs: list[str]) -> None:
    if is_stream(output):
        return
    for address in inputs:
        address = re.sub(r"^(file|local)://", "", address)
        if files.is_url(address):
            continue
        if files.is_glob(address):
            from fsspec.utils import glob_translate

            pattern = glob_translate(str(Path(address).expanduser().resolve()))
            if re.fullmatch(pattern, str(output.resolve())):
                raise InvalidInput(f"cannot write {output}: {address} would take it for an input")
        path = Path("/dev/stdin" if address == files.STANDARD_INPUT else address)
        if path.exists() and output.exists() and output.samefile(path):
            raise InvalidInput(f"cannot write {output}: it is the input")
        if path.is_dir() and output.resolve().is_relative_to(path.resolve()):
            raise InvalidInput(f"cannot write {output}: {address} would take it for an input")


def _check_schema(path: Path, schema: dict[str, Any]) -> None:
    """Or else the model would load only to refuse every row."""
    from batchmill_workers.finish import check_schema

    try:
        check_schema(schema, str(path))
    except Refusal as refusal:
        raise InvalidInput(str(refusal)) from None


def _stem(address: str) -> str:
    if address == files.STANDARD_INPUT:
        return "stdin"
    return re.sub(r"[*?[\]]", "_", Path(files.shown(address)).name)


def _identity(sources: list[str], root: Path) -> str:
    """What tells this input from others. Shards go by their folder, so that more can join."""
    names = [
        files.shown(address)
        if files.is_url(address) or address == files.STANDARD_INPUT
        else os.path.relpath(address, root)
        for address in sources
    ]
    if len(sources) == 1:
        return names[0]
    return os.path.commonpath([name.lstrip("/") for name in names]) + "/"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def own_service(folder: Path, models: dict[str, ModelConfig]) -> ServiceConfig:
    return ServiceConfig(models, storage=str(folder.resolve() / "storage"))


def last_used(root: Path, job: str = "run") -> Path:
    marks = list(root.glob(f"{job}-*/{LAST_USED}"))
    if not marks:
        which = "" if job == "run" else " of this input and model to retry"
        raise InvalidInput(f"{root} has no run{which}")
    return max(marks, key=lambda mark: mark.stat().st_mtime_ns).parent


def _retry(client: ResumingClient, flags: list[str], overrides: dict[str, Any]) -> Batch:
    """Reopen the last batch. If it was interrupted, its unfinished rows run as well."""
    batch = client.last_run()
    batch.cancel()
    batch.retry(flags=flags, overrides=overrides)
    return batch


def _submit(
    client: ResumingClient,
    items: Iterator[InputRow],
    model: ModelConfig,
    used: UsedControls,
    is_sample: bool,
    **asked: Any,
) -> tuple[Batch, int]:
    """Queue the rows that have no result yet. Also return how many had one."""
    from batchmill_workers.offline import Preflight, quick_check

    listing = replace(model, controls=[*LISTED_CONTROLS])
    judge = Preflight(listing).plan if asked["strict"] else quick_check(model)
    refusals = Refusals()

    def check(row: Row) -> None:
        used.see(row.body)
        judge(row)

    rows = progress.counted(items, "reading")
    batch, reused = client.resume(
        rows, model.engine, check, is_sample, on_refusal=refusals.add, **asked
    )
    progress.tell_refusals(refusals, batch)
    return batch, reused
