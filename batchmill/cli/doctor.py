"""`batchmill doctor`: whether this machine can run batches, and what to mend if it cannot."""

import asyncio
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.reports import print_json
from batchmill.config import (
    REDIS_VARIABLE,
    SOCKET_NAME,
    URL_VARIABLE,
    ServiceConfig,
    default_state_dir,
    service_config,
    socket_url,
)
from batchmill.doctor import Finding, check_disks, check_queue, temp_use
from batchmill.local_client import has_servers

_EXTRA = "install Batchmill with its `gpu` or `cpu` extra, as its README shows"
_INDENT = " " * 19


def doctor(
    model: Annotated[
        str | None,
        Option(help="Also load and try this model: a hub name, a folder, or one of --config."),
    ] = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    endpoint: options.EndpointUrls = None,
    url: options.Url = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="The state folder to check. Default: serve's.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check this machine, the queue and a model, and say how to mend what is wrong."""
    settings = None
    if model is not None or config:
        settings = service_config(model, config, options.engine_args_from(engine_args), endpoint)
    elif engine_args or endpoint:
        given = "--endpoint" if endpoint else "--engine-args"
        raise typer.BadParameter("give --model or --config too", param_hint=given)
    named = url or os.environ.get(URL_VARIABLE) or os.environ.get(REDIS_VARIABLE)
    named = named or (settings.redis if settings else None)
    folder = state_dir or default_state_dir()
    queue = _check_queue(named, settings.storage if settings else None, folder)
    if has_servers(settings.models.values() if settings else ()):
        findings = _with_servers(settings, queue, folder, loads=bool(model), has_queue=bool(named))
    else:
        findings = _as_client(queue, loads=bool(model))

    failed = 0
    for finding in findings:
        failed += finding.status == "failed"
        (print_json if as_json else _print)(finding)
    if failed:
        text = f"{failed} check{'s' * (failed > 1)} failed"
        progress.tell(text, "checks_failed", count=failed)
        raise typer.Exit(options.ROWS_FAILED)


def _check_queue(named: str | None, storage: str | None, state_dir: Path) -> list[Finding]:
    """With none named, it is that of a running `serve`. One that was killed leaves its socket."""
    if not named and (socket := state_dir / SOCKET_NAME).exists():
        found = asyncio.run(check_queue(socket_url(socket.resolve()), storage))
        if found[0].status == "ok":
            return found
    return asyncio.run(check_queue(named, storage))


def _as_client(queue: list[Finding], loads: bool) -> Iterator[Finding]:
    yield Finding("install", "ok", "the light client, which works with a service elsewhere")
    yield Finding("gpu", "skipped", "this install runs no models, so it needs no GPU or compiler")
    yield from check_disks([temp_use()])
    if not any(finding.check in ("redis", "service") for finding in queue):
        remedy = f"give --url, or set {URL_VARIABLE} or {REDIS_VARIABLE}"
        yield Finding("redis", "warning", "no queue is named", remedy)
    yield from queue
    if loads:
        yield Finding("load", "failed", "the light client cannot load a model", _EXTRA)


def _with_servers(
    settings: ServiceConfig | None,
    queue: list[Finding],
    state_dir: Path,
    *,
    loads: bool,
    has_queue: bool,
) -> Iterator[Finding]:
    from batchmill.private_service import check_machine, check_models, check_redis_server, run_trial

    models = settings.models if settings else {}
    can_load = True
    private_queue = [check_redis_server(is_needed=loads or not has_queue)]
    for findings in (check_machine(models), check_models(models, state_dir), private_queue):
        for finding in findings:
            can_load &= finding.status != "failed"
            yield finding
    yield from queue  # the trial has a queue of its own, so these do not stop it
    if not loads:
        yield Finding("load", "skipped", "give --model to load a model and try it")
    elif not can_load:
        yield Finding("load", "skipped", "mend what failed first")
    else:
        ((name, entry),) = models.items()
        yield from run_trial(name, entry, progress.watch)


def _print(finding: Finding) -> None:
    lines = [f"{finding.status:<8} {finding.check:<9} {finding.message}"]
    if finding.remedy:
        lines.append(f"{_INDENT}-> {finding.remedy}")
    for line in lines:
        if sys.stdout.isatty():
            width = max(shutil.get_terminal_size().columns, 2 * len(_INDENT))
            line = textwrap.fill(
                line,
                width,
                subsequent_indent=_INDENT,
                break_long_words=False,
                break_on_hyphens=False,
            )
        print(line, flush=True)
