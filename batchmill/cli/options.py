"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from batchmill.durations import seconds_in
from batchmill.errors import Refusal
from batchmill.request import FLAGS, check_fields
from batchmill.settings import REDIS_VARIABLE
from batchmill.status import Status
from batchmill.store.retries import FAILED

ROWS_FAILED = 3


def _among(*known: str) -> Callable[[list[str] | None], list[str]]:
    def check(values: list[str] | None) -> list[str]:
        named = [name.strip() for value in values or [] for name in value.split(",")]
        for name in named:
            if name not in known:
                raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}")
        return named

    return check


flags_or_failed = _among(*FLAGS, FAILED)


BatchId = Annotated[str, typer.Argument(metavar="ID", help="The batch's id.")]
Input = Annotated[Path, typer.Argument(metavar="INPUT", help="A JSONL file of chat requests.")]
Redis = Annotated[
    str | None, typer.Option(metavar="URL", help=f"The queue. Default: ${REDIS_VARIABLE}.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Report in JSON on standard output.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A service config in YAML.")]
EngineArgs = Annotated[
    str | None, typer.Option(metavar="JSON", help="vLLM's engine arguments, as a JSON object.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a request field on every row."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Queue nothing if any row is bad.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it ends.")]
Raw = Annotated[bool, typer.Option("--raw", help="Add each choice's raw text.")]
FailOn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FLAG", callback=_among(*FLAGS), help="Exit with 3 if a row has this flag."
    ),
]


def overrides_from(settings: list[str] | None) -> dict[str, Any]:
    overrides = {}
    for setting in settings or []:
        name, equals, text = setting.partition("=")
        if not equals:
            raise typer.BadParameter(f"{setting!r} is not KEY=VALUE", param_hint="--set")
        try:
            overrides[name] = msgspec.json.decode(text)
        except msgspec.DecodeError:
            overrides[name] = text
    try:
        check_fields(overrides)
    except Refusal as refusal:
        raise typer.BadParameter(str(refusal), param_hint="--set") from None
    return overrides


def deadline_from(text: str | None) -> float | None:
    try:
        return None if text is None else seconds_in(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--deadline") from None


def engine_args_from(text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError as error:
        message = f"""{error}; give an object such as '{{"max_model_len": 8192}}'"""
        raise typer.BadParameter(message, param_hint="--engine-args") from None


def exit_for(status: Status, fail_on: list[str] | None) -> typer.Exit:
    flagged = any(flag in status.flags for flag in fail_on or [])
    return typer.Exit(ROWS_FAILED if status.failed or status.cancelled or flagged else 0)
