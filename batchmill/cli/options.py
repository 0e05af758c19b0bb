"""Options that several commands take."""

import csv
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from inspect import Signature, signature
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer import Option

from batchmill.cli import progress
from batchmill.config import REDIS_VARIABLE, URL_VARIABLE, ModelConfig, seconds_in, service_config
from batchmill.follow import Status
from batchmill.inputs import Interface, Reader, with_schema
from batchmill.outputs import file_or_folder, output_path
from batchmill.programs import MAX_TURNS_FLAG, TOOL_ERROR_FLAG
from batchmill.protocol import (
    FAILED,
    FLAGS,
    InputRow,
    ReadOptions,
    Refusal,
    RowFilter,
    check_fields,
)

ROWS_FAILED = 3


def _among(*known: str) -> Callable[[list[str] | None], list[str]]:
    def check(values: list[str] | None) -> list[str]:
        named = [name.strip() for value in values or [] for name in value.split(",")]
        for name in named:
            if name not in known:
                raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}")
        return named

    return check


@contextmanager
def as_usage(option: str | None = None) -> Iterator[None]:
    """A mistake in an option gets the command's usage, and its exit code."""
    try:
        yield
    except (ValueError, Refusal) as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def _of_filter(option: typer.CallbackParam, value: Any) -> Any:
    with as_usage():
        RowFilter.of(**{str(option.name): value})
    return None if value == [] else value


def _listed(text: str) -> list[str]:
    """As a line of CSV, so that double quotes can enclose an item that has a comma."""
    lines = csv.reader(text.splitlines(), skipinitialspace=True)
    return [item.strip() for line in lines for item in line]


def _column_names(values: list[str] | None) -> list[str]:
    names = [name for value in values or [] for name in _listed(value) or [""]]
    if not all(names):
        raise typer.BadParameter("a name is empty; give names such as id,content")
    return names


flags_or_failed = _among(*FLAGS, FAILED)


BatchId = Annotated[str, typer.Argument(metavar="ID", help="The batch's id.")]
LocalModel = Annotated[
    str | None, Option(help="A hub name or a folder; with --config, one of its models.")
]
Redis = Annotated[str | None, Option(metavar="URL", help=f"The queue. Default: ${REDIS_VARIABLE}.")]
Url = Annotated[
    str | None,
    Option(
        "--url",
        "--redis",
        metavar="URL",
        help=f"A service or its Redis. Default: ${URL_VARIABLE}, or ${REDIS_VARIABLE}.",
    ),
]
Service = Annotated[
    str | None,
    Option("--url", metavar="URL", help="Use this service or its Redis, and not this machine."),
]
Cache = Annotated[
    str | None,
    Option(metavar="NAME", help="Run only the rows that this cache lacks, and keep their answers."),
]
ServiceCache = Annotated[
    str | None,
    Option(metavar="NAME", help="With --url, the cache of answers. Default: the output's own."),
]
StateDir = Annotated[
    Path | None,
    Option(metavar="DIR", help="For the queue, its cache and the log. Default: OUTPUT.batchmill."),
]
Owner = Annotated[str, Option(help="Whose share and usage it is. With a key, its owner's.")]
SchemaFile = Annotated[Path | None, Option(metavar="FILE", help="Ask for JSON of this schema.")]
AsJson = Annotated[bool, Option("--json", help="Report in JSON on standard output.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A service config in YAML.")]
EngineArgs = Annotated[
    str | None, Option(metavar="JSON", help="vLLM's engine arguments, as a JSON object.")
]
EndpointUrls = Annotated[
    list[str] | None,
    Option(metavar="URL", help="A server of vLLM or SGLang that has the model. Repeat for more."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set a request field on every row."),
]
Output = Annotated[
    Path,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        parser=as_usage()(output_path),
        help="A .jsonl, .csv, .tsv or .parquet file; - prints.",
    ),
]
FileOrFolder = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="OUTPUT",
        parser=as_usage()(file_or_folder),
        help="A .jsonl, .csv, .tsv or .parquet file, or a FOLDER/ of Parquet parts; - prints.",
    ),
]
Columns = Annotated[
    list[str] | None,
    Option(metavar="A,B,C", callback=_column_names, help="Write only these columns of a table."),
]
ShowSchema = Annotated[
    bool | None,
    Option(
        "--show-schema/--no-show-schema", help="Whether the model is told the schema or choices."
    ),
]
Strict = Annotated[bool, Option("--strict", help="Queue nothing if any row is bad.")]
NoDedupe = Annotated[
    bool, Option("--no-dedupe", help="Compute identical rows one by one, even at temperature 0.")
]
Agree = Annotated[
    float | None,
    Option(metavar="SHARE", help="Of the labels that must be the larger model's. Default: 0.95."),
]
SecondOutput = Annotated[
    str | None, typer.Argument(metavar="[SECOND]", help="Another output of the same rows.")
]
Gold = Annotated[str | None, Option(metavar="COLUMN", help="The column with the right labels.")]
Field = Annotated[str | None, Option(metavar="NAME", help="Of the answer, if it has several.")]
Relabel = Annotated[
    str | None,
    Option(metavar="GOLD=LABEL,…", help="What gold values stand for: 1=positive,0=negative."),
]
Wait = Annotated[bool, Option("--wait", help="Show progress until it ends.")]
Raw = Annotated[bool, Option("--raw", help="Add each choice's raw text.")]
ConfidenceBelow = Annotated[
    float | None,
    Option(metavar="P", callback=_of_filter, help="Take the rows with a confidence below this."),
]
Where = Annotated[
    list[str] | None,
    Option(
        metavar="FACET",
        callback=_of_filter,
        help="Take the rows that have this, such as flag:truncated or label:answer=spam.",
    ),
]
Text = Annotated[
    str | None, Option(help="Take the rows that have this text in their request or result.")
]
FailOn = Annotated[
    list[str] | None,
    Option(
        metavar="FLAG",
        callback=_among(*FLAGS, MAX_TURNS_FLAG, TOOL_ERROR_FLAG),
        help="Exit with 3 if a row has this flag.",
    ),
]


@dataclass(frozen=True)
class Input:
    """The options that say which rows a batch has."""

    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="JSONL, JSON, CSV, TSV, Parquet or .xlsx: paths, globs, URLs, or - for stdin.",
        ),
    ]
    prompt: Annotated[
        str | None,
        Option(metavar="TEMPLATE", help="Ask this of each record: 'Summarise: {{ text }}'."),
    ] = None
    system: Annotated[
        str | None, Option(metavar="TEMPLATE", help="A system message to go before --prompt.")
    ] = None
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="The column that holds each row's id.")
    ] = None
    schema: Annotated[
        Path | None,
        Option(metavar="FILE", help="Ask for JSON of this schema. Its fields become columns."),
    ] = None
    choices: Annotated[
        str | None,
        Option(metavar="A,B,C", help="Have each answer be one of these, with its confidence."),
    ] = None
    confidence: Annotated[
        bool, Option("--confidence", help="Add the confidence of each field that has set values.")
    ] = False
    show_schema: ShowSchema = None
    shorten: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Cut this column's end where a row would not fit."),
    ] = None
    embed: Annotated[
        str | None, Option(metavar="TEMPLATE", help="Embed this for each record: '{{ text }}'.")
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The input's encoding, if it is not UTF-8.")
    ] = None
    quoted: Annotated[
        bool | None,
        Option("--quoted/--unquoted", help="Whether double quotes enclose cells or are text."),
    ] = None
    documents: Annotated[
        bool, Option("--documents", help="Make each file one record, with `path` and `text`.")
    ] = False
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Take only the first N rows.")] = (
        None
    )
    settings: Settings = None

    def overrides(self) -> dict[str, Any]:
        choices = None if self.choices is None else _listed(self.choices)
        overrides = overrides_from(self.settings)
        return with_schema(overrides, self.schema, choices, self.confidence, self.show_schema)

    def read_options(self) -> ReadOptions:
        return ReadOptions.among(vars(self))

    def reader(self, for_program: bool = False) -> Reader:
        def tell(note: str) -> None:
            progress.tell(note, "input_note", note=note)

        return Reader(
            self.read_options(),
            tell=tell,
            defer=True,
            interface=Interface.COMMAND,
            for_program=for_program,
        )

    def rows(self, for_program: bool = False) -> Iterator[InputRow]:
        """The files are found at once, and read only as rows are drawn."""
        reader = self.reader(for_program)
        return reader.read(reader.files(self.sources))


def takes_input(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so this spreads a first argument, an `Input`, into some."""
    shared = signature(Input).parameters
    _, *own = signature(command).parameters.values()

    @wraps(command)
    def spread(**given: Any) -> None:
        command(Input(**{name: given.pop(name) for name in shared}), **given)

    options = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    spread.__signature__ = Signature(options)  # type: ignore[attr-defined]
    return spread


def with_first_read(items: Iterator[InputRow]) -> Iterator[InputRow]:
    """Read the first row now, so that a wrong header stops a command before anything starts."""
    return chain(list(islice(items, 1)), items)


def model_from(
    model: str | None,
    config: Path | None,
    engine_args: str | None,
    overrides: dict[str, Any],
    endpoint: list[str] | None = None,
) -> tuple[str, ModelConfig]:
    """The one model that a local command works with, and its name."""
    models = _models_from(model, config, engine_args, overrides, endpoint)
    if len(models) > 1:
        raise typer.BadParameter(f"choose one of {', '.join(models)}", param_hint="--model")
    return next(iter(models.items()))


def program_models(
    model: str | None,
    config: Path | None,
    engine_args: str | None,
    overrides: dict[str, Any],
    endpoint: list[str] | None = None,
) -> dict[str, ModelConfig]:
    """A program's calls can name any model of the config. Their default comes first."""
    named = _models_from(model, config, engine_args, overrides, endpoint)
    # Twice, so that it stands first and keeps its endpoint.
    return named | _models_from(None, config, engine_args, overrides) | named if config else named


def _models_from(
    model: str | None,
    config: Path | None,
    engine_args: str | None,
    overrides: dict[str, Any],
    endpoint: list[str] | None = None,
) -> dict[str, ModelConfig]:
    if model is None and config is None:
        raise typer.BadParameter("give --model or --config")
    if "model" in overrides:
        raise typer.BadParameter("name the model with --model", param_hint="--set")
    return service_config(model, config, engine_args_from(engine_args), endpoint).models


def check_place(url: str | None, cache: str | None, local: Mapping[str, object]) -> None:
    """`local` has the options that are only for a run on this machine."""
    for name, value in local.items():
        if url and value is not None:
            raise typer.BadParameter(
                "it is for a run on this machine, without --url", param_hint=f"--{name}"
            )
    if cache is not None and not url:
        advice = "it names a cache of the service at --url; here, runs share one by --state-dir"
        raise typer.BadParameter(advice, param_hint="--cache")


def overrides_from(
    settings: list[str] | None, schema: Path | None = None, show_schema: bool | None = None
) -> dict[str, Any]:
    overrides = {}
    for setting in settings or []:
        name, equals, text = setting.partition("=")
        if not equals:
            raise typer.BadParameter(f"{setting!r} is not KEY=VALUE", param_hint="--set")
        try:
            overrides[name] = msgspec.json.decode(text)
        except msgspec.DecodeError:
            overrides[name] = text
    with as_usage("--set"):
        check_fields(overrides)
    return with_schema(overrides, schema, show_schema=show_schema)


def deadline_from(text: str | None) -> float | None:
    with as_usage("--deadline"):
        return None if text is None else seconds_in(text)


def engine_args_from(text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError as error:
        message = f"""{error}; give an object such as '{{"max_model_len": 8192}}'"""
        raise typer.BadParameter(message, param_hint="--engine-args") from None


def exit_for(status: Status, fail_on: list[str] | None) -> typer.Exit:
    flagged = any(flag in status.flags for flag in fail_on or [])
    if (cascade := status.escalation) and (cascade.failed or not (cascade.done or cascade.void)):
        is_whole = False
    elif rows := status.program:  # which may have made good a call that failed
        is_whole = 0 < rows.rows == rows.succeeded
    else:
        is_whole = bool(status.total) and not (status.failed or status.cancelled)
    return typer.Exit(0 if is_whole and not flagged else ROWS_FAILED)
