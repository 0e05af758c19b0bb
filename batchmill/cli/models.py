"""The commands about models that load no weights: `models`, `inspect` and `parse`."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from batchmill.cli.options import AsJson, Config, Url
from batchmill.cli.reports import print_json
from batchmill.client import Client
from batchmill.config import ModelConfig, load_config
from batchmill.protocol import BatchmillError, InvalidInput, ServiceError

if TYPE_CHECKING:
    from batchmill_workers.model import Model


def list_models(url: Url = None, as_json: AsJson = False) -> None:
    """List the names that a service takes as a model, those of aliases and adapters included."""
    with Client(url) as client:
        names = sorted(client.models())
    if not names:
        raise ServiceError("no service is running on this queue")
    for name in names:
        print_json({"model": name}) if as_json else print(name)


def inspect(
    models: Annotated[list[str], typer.Argument(help="Hub names or folders.")],
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Show what ends a model's turns and marks its tool calls and reasoning, and who says so."""
    load = _loader(config)
    failed = False
    for name in models:
        try:
            facts = {"model": name, **load(name).describe()}
        except BatchmillError as error:
            print(f"error: {error}", file=sys.stderr)
            failed = True
        else:
            print(json.dumps(facts) if as_json else "\n".join(_table(facts)))
    if failed:
        raise typer.Exit(1)


def parse(
    file: Annotated[str, typer.Argument(help="JSON lines of raw generations; - reads stdin.")],
    config: Config = None,
    _: Annotated[bool, Option("--json", help="The output is always JSON.")] = False,
) -> None:
    """Stop, parse and sanitize raw generations from anywhere. Prints a line for each."""
    load = _loader(config)
    from batchmill_workers.offline import finish_line

    status = 0
    for number, line in _lines(file):
        try:
            result = finish_line(line, load)
        except BatchmillError as error:
            print(f"error: line {number}: {error}", file=sys.stderr)
            result = {"error": {"line": number, "message": str(error)}}
            status = 1 if isinstance(error, ServiceError) else status or 3
        print(json.dumps(result))
    raise typer.Exit(status)


def _lines(file: str) -> Iterator[tuple[int, bytes]]:
    try:
        opened = contextlib.nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb")  # noqa: SIM115
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    with opened as lines:
        yield from ((number, line) for number, line in enumerate(lines, start=1) if line.strip())


def _loader(config: Path | None) -> Callable[[str], "Model"]:
    logging.getLogger("vllm").setLevel(logging.ERROR)  # some formats need vLLM's parsers
    try:
        from batchmill_workers.model import load_model
    except ImportError as error:
        advice = "install batchmill[cpu] or batchmill[gpu]"
        raise ServiceError(f"this command needs `{error.name}`: {advice}") from None
    entries = load_config(config).models.items() if config else ()
    configured = {alias: model for name, model in entries for alias in model.names(name)}

    @functools.cache
    def attempt(name: str) -> "Model | ServiceError":
        try:
            return load_model(configured.get(name) or ModelConfig(name))
        except ServiceError as error:
            return error  # remembered, so that a million lines do not each ask the hub

    def load(name: str) -> "Model":
        if isinstance(found := attempt(name), ServiceError):
            raise ServiceError(str(found))
        return found

    return load


def _table(facts: dict[str, Any]) -> Iterator[str]:
    rows = _of_pooling(facts["pooling"]) if facts["pooling"] else _of_generating(facts)
    rows += [("warning", warning) for warning in facts["warnings"]]
    yield facts["model"]
    yield from (f"  {label:<10} {value}" for label, value in rows)


def _of_pooling(pooling: dict[str, Any]) -> list[tuple[str, str]]:
    mode = " ".join(pooling["modes"]) or "the architecture's own"
    prefixes = [
        ("prefix", f"{name}: {text!r}" + "  (the default)" * (name == pooling["default_prompt"]))
        for name, text in pooling["prompts"].items()
    ]
    return [
        ("pooling", mode + ", normalized" * pooling["normalizes"]),
        *(prefixes or [("prefix", "none")]),
    ]


def _of_generating(facts: dict[str, Any]) -> list[tuple[str, str]]:
    sources = facts["sources"]
    rows = [("template", sources["chat_template"] or "none")]
    for eos in sources["eos"]:
        rows.append(("EOS", f"{eos['id']} {eos['token'] or '?'}  ({', '.join(eos['from'])})"))
    rows.append(("turn end", facts["turn_end_token"] or "none"))
    rows += [("stop", repr(stop)) for stop in facts["stop"]]
    for label, key in (("tool call", "tool_call"), ("reasoning", "reasoning")):
        if pair := facts[key]:
            ends = (
                pair[end] + ("" if pair[f"{end}_id"] is None else f" {pair[f'{end}_id']}")
                for end in ("open", "close")
                if pair[end]
            )
            opened = ", which opens it" if pair.get("opened_by_template") else ""
            rows.append((label, f"{' ... '.join(ends)}  ({sources[key]}{opened})"))
        else:
            rows.append((label, "none"))
    refused = facts["tools_refused"]
    rows.append(("tools", f"refused: {refused}" if refused else f"read by {facts['tool_parser']}"))
    return rows
