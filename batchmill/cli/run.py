"""`batchmill run`: a whole job from its input to its output, in which no row is paid for twice."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import asdict, replace
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.program_file import source_of
from batchmill.cli.reports import print_json
from batchmill.cli.run_folder import FolderRun, FolderShards, check_options, task_from
from batchmill.cli.run_job import Job
from batchmill.cli.run_program import program_work
from batchmill.cli.runners import Runner, on_service, on_this_machine
from batchmill.cli.serve import check_free
from batchmill.config import HttpConfig
from batchmill.follow import Status
from batchmill.inputs import Interface, check_program_options, files, is_left_out
from batchmill.local_client import require_servers
from batchmill.outputs import check_writable, checking_columns, is_folder, is_stream
from batchmill.protocol import InputRow, InvalidInput, Refusal, RowOptions, ServiceError
from batchmill.quality import (
    DEFAULT_AGREE,
    check_escalation,
    check_labelled,
    check_served,
    is_escalated,
)


@options.takes_input
def run(
    input: options.Input,
    output: options.FileOrFolder,
    model: options.LocalModel = None,
    program: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Run this `async def NAME(row, llm)` on each record."),
    ] = None,
    escalate: Annotated[
        str | None, Option(metavar="MODEL", help="Give the doubtful rows to this larger model.")
    ] = None,
    agree: options.Agree = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    endpoint: options.EndpointUrls = None,
    state_dir: options.StateDir = None,
    url: options.Service = None,
    cache: options.ServiceCache = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Be task I of N, from 0, and take every Nth input file."),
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
    columns: options.Columns = None,
    raw: options.Raw = False,
    as_json: options.AsJson = False,
    port: Annotated[
        int | None, Option(min=1, max=65535, help="Serve the console on this port while it runs.")
    ] = None,
) -> None:
    """Run a batch on this machine or on a service. Run it again for only the rows that are new."""
    sources, schema = input.sources, input.schema
    cascade = None
    if escalate is not None or agree is not None:
        input = dataclasses.replace(input, confidence=True)
        unfit = {"--program": program, "--retry": retry, "a folder as output": is_folder(output)}
        cascade = _cascade(escalate, agree, input, unfit)
    if program is not None:
        flags = {"strict": strict, "retry": retry, "raw": raw, "confidence": input.confidence}
        given = vars(input) | {name: value or None for name, value in flags.items()}
        with options.as_usage():
            check_program_options(given, Interface.COMMAND)
    overrides = (
        options.overrides_from(input.settings, None, input.show_schema)
        if retry
        else input.overrides()
    )
    local = {"config": config, "engine-args": engine_args, "state-dir": state_dir, "port": port}
    options.check_place(url, cache, local | {"endpoint": endpoint, "shard": shard})
    served, wanted = {}, (model, config, engine_args, overrides, endpoint)
    if not url:
        served = options.program_models(*wanted) if program else dict([options.model_from(*wanted)])
    larger = {}
    if served and escalate:
        larger = dict([options.model_from(escalate, config, engine_args, overrides)])
        if larger.keys() & served.keys():
            raise typer.BadParameter("name another model than --model", param_hint="--escalate")
    if retry and input.limit:
        raise typer.BadParameter("--retry reruns the last run as it was", param_hint="--limit")
    is_one_file = not is_folder(output)
    target = None if is_one_file and is_stream(Path(output)) else output
    task = None if shard is None else task_from(shard, is_one_file, input.limit)
    job = Job(sources, target, model, overrides, strict, not no_dedupe, task)
    asked = RowOptions(**asdict(input.read_options()), overrides=overrides, dedupe=job.dedupe)
    if state_dir and asked.documents and not is_left_out(state_dir.resolve().name):
        _check_apart(state_dir / "service.log", sources)
    work: Callable[[Runner], tuple[Status, bool]]
    path, chosen, folder = Path(output), columns or [], None
    if is_one_file:
        check_writable(path, () if program else chosen)
        others = (schema, config, program and source_of(program)[0])
        _check_apart(path, [*sources, *(str(each) for each in others if each)])
    else:
        check_options(retry, strict)
        folder = FolderShards(input.reader(for_program=program is not None), job, asked)
        if task and task.index >= folder.count:
            text = f"task {task.index} has nothing to do: the input has only {folder.count} shards"
            progress.tell(text, "task_idle", task=task.index, shards=folder.count)
            return
    if program is not None:
        into = path if folder is None else folder
        work = program_work(program, input, job, asked, into, chosen, as_json)
    elif folder is None:
        items = input.rows()
        if not retry:
            items = options.with_first_read(
                checking_columns(items, asked, raw, chosen, bool(cascade))
            )
        how = {"raw": raw, "columns": chosen, "writer": job.label(None)}
        work = partial(_into_file, items=items, retry=retry, output=path, how=how, cascade=cascade)
    else:
        work = FolderRun(folder, asked, raw, chosen, cache).run
    running: AbstractContextManager[Runner]
    if served:
        require_servers((served | larger).values())
        if schema and not retry:
            _check_schema(schema, overrides["response_format"]["json_schema"]["schema"])
        if http := HttpConfig(port=port) if port else None:
            check_free(http)
        only = next(iter(served)) if len(served) == 1 else None
        job, root = replace(job, model=model or only), state_dir or job.state_folder()
        inherited = [] if folder is None else folder.inherited(job.task_folders(root))
        running = on_this_machine(
            job, served, root, http, bool(retry), [*inherited, job.estimate_folder()], larger
        )
    else:
        running = on_service(job, str(url), cache)
    with running as runner:
        if url and escalate:
            check_served(escalate, model, runner.models())
        status, paused = work(runner)
    progress.tell_summary(status, output=(shown := files.shown(output)))
    if as_json:
        print_json(status)
    if paused:
        raise ServiceError(
            f"too many rows killed or hung the engine ({runner.advice}); {shown} has the results "
            "so far, and the same command resumes"
        )
    if not task or (status.program.rows if status.program else status.total):  # others have rows
        raise options.exit_for(status, fail_on)


def _cascade(
    model: str | None, agree: float | None, input: options.Input, unfit: Mapping[str, object]
) -> tuple[str, float]:
    """`unfit` has what cannot go with it."""
    with options.as_usage("--escalate"):
        for name in filter(unfit.get, unfit):
            raise ValueError(f"it certifies one batch of labels, so it cannot go with {name}")
        check_escalation(model, agree := DEFAULT_AGREE if agree is None else agree)
        check_labelled(input.overrides())
    return str(model), agree


def _into_file(
    runner: Runner,
    items: Iterator[InputRow],
    retry: list[str] | None,
    output: Path,
    how: dict[str, Any],
    cascade: tuple[str, float] | None,
) -> tuple[Status, bool]:
    """`how` has options of `Batch.write`. Also returns whether the batch had paused."""
    batch = runner.retry(retry) if retry else runner.submit(items)
    write = partial(progress.write, batch, output, **how)
    paused, written = False, False
    if not (retry or batch.status().done):
        progress.tell_reuse(batch.status())
    while True:
        if not batch.status().done:
            runner.start(batch)
            # A stream cannot take back what it was given, and its reader may be slow.
            written = not (is_stream(output) or cascade)
            paused = progress.follow(batch, runner.doing, write if written else None)
        if (
            not cascade
            or (now := batch.status()).state != "completed"
            or is_escalated(now, *cascade)
        ):
            break
        runner.escalate(batch, *cascade)
    runner.stop()
    if not written:
        write(wait=True)
    return batch.status(), paused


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
