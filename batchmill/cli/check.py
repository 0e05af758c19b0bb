"""`batchmill check`: what a batch would cost and which rows would fail, with no GPU."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from msgspec.structs import replace
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.reports import visible
from batchmill.cli.run_job import Job, on_its_service
from batchmill.cli.runners import known_on_this_machine
from batchmill.client import RunClient
from batchmill.local_client import require_servers
from batchmill.protocol import LISTED_CONTROLS, InputRow, InvalidInput, place

if TYPE_CHECKING:
    from batchmill_workers.offline import BadRow, CheckReport


@options.takes_input
def check(
    input: options.Input,
    model: options.LocalModel = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    endpoint: options.EndpointUrls = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="OUTPUT", help="Count the rows that its run knows."),
    ] = None,
    state_dir: options.StateDir = None,
    url: options.Url = None,
    cache: Annotated[
        str | None, Option(metavar="NAME", help="Count the rows that a service's cache knows.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the rows that would fail, and count tokens. It needs no GPU and no weights."""
    overrides = input.overrides()
    name, entry = options.model_from(model, config, engine_args, overrides, endpoint)
    if url and not (cache or output):
        raise typer.BadParameter("name a cache with --cache or -o", param_hint="--url")
    if state_dir and (url or cache):
        raise typer.BadParameter("a service's cache is not in it", param_hint="--state-dir")
    items = input.rows()
    require_servers([entry])
    from batchmill_workers.offline import InputCheck

    if config is None:  # then the rows are for `run`
        entry = replace(entry, controls=[*LISTED_CONTROLS])
    items = options.with_first_read(items)  # a wrong header need not wait for the tokenizer
    with closing(InputCheck(entry, overrides | {"model": model or name})) as input_check:

        def checked() -> Iterator[InputRow]:
            for item in progress.counted(items, "checking"):
                input_check.add(item)
                yield item

        job, rows = Job(input.sources, output, model or name, overrides), checked()
        known = None
        if cache or (url and output):
            with RunClient(url) as client:
                run, cache = on_its_service(job, cache)
                known = client.known(rows, job.options(cache), run if output else None)
        elif output or state_dir:
            known = known_on_this_machine(job, name, entry, state_dir or job.state_folder(), rows)
        deque(rows, maxlen=0)
        report = input_check.report()
        if not report.rows:
            raise InvalidInput("the input has no rows")
        if cache or output or state_dir:
            report.known_rows, report.cache_note = (known.known, known.note) if known else (0, None)
        show = _as_json if as_json else _as_text
        sys.stdout.writelines(show(report, input_check.problems()))
    raise typer.Exit(options.ROWS_FAILED if report.bad_rows else 0)


def _as_json(report: "CheckReport", problems: Iterator["BadRow"]) -> Iterator[str]:
    """One object, in pieces, since any number of rows may be bad."""
    yield msgspec.json.encode(report).decode().removesuffix("}") + ',"problems":['
    for number, problem in enumerate(problems):
        yield "," * (number > 0) + msgspec.json.encode(problem).decode()
    yield "]}\n"


def _as_text(report: "CheckReport", problems: Iterator["BadRow"]) -> Iterator[str]:
    if report.first_prompt is not None:
        yield "The first prompt, as the model sees it:\n"
        prompt = visible(report.first_prompt, keep="\t\n")
        yield from (f"  | {line}\n" for line in prompt.split("\n"))
        yield "\n"
    for problem in problems:
        message = visible(problem.message, keep="\t")
        yield f"{place(problem.file or '', problem.line)}: {message}\n"
    if report.bad_rows:
        yield "\n"
    good = report.rows - report.bad_rows
    yield f"rows     {good:,} of {report.rows:,} can run\n"
    if report.known_rows is not None:
        note = f"; {visible(report.cache_note)}" if report.cache_note else ""
        yield f"cache    {report.known_rows:,} of them are known{note}\n"
    yield (
        f"prompts  {report.prompt_tokens:,} tokens; the longest has "
        f"{report.longest_prompt:,}, and the context holds {report.context:,}\n"
    )
    yield (
        f"reuse    {report.reusable_share:.0%} of the prompt tokens "
        f"({report.reusable_tokens:,}) are in prefixes that the KV cache can share\n"
    )
    yield f"output   at most {report.most_output_tokens:,} tokens\n"
    if report.shortened_rows:
        yield f"cut      {report.shortened_rows:,} rows would be shortened to fit\n"
    if report.limited_by_context:
        yield (
            f"warning  only the context limits the answers of {report.limited_by_context:,} "
            "rows; set a lower limit with --set max_tokens=N\n"
        )
    yield from (f"warning  {warning}\n" for warning in report.warnings)
