"""`batchmill ask`: one prompt, answered as it is written."""

import sys
from typing import Annotated, Any

import typer
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.reports import print_json
from batchmill.client import Client
from batchmill.protocol import DEFAULT_OWNER, Delta, InvalidInput, RowFailed


def ask(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The question, or - for stdin.")],
    model: Annotated[str | None, Option(help="Needed if the service has several.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    schema: options.SchemaFile = None,
    show_schema: options.ShowSchema = None,
    settings: options.Settings = None,
    owner: options.Owner = DEFAULT_OWNER,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """Ask one question, ahead of the batches, and print the answer as it is written."""
    turns = {"system": system, "user": _piped() if text == "-" else text}
    messages = [{"role": role, "content": said} for role, said in turns.items() if said is not None]
    request = options.overrides_from(settings, schema, show_schema) | {"messages": messages}
    if model:
        request["model"] = model
    if request.get("n", 1) != 1 and not as_json:
        raise typer.BadParameter("several choices need --json", param_hint="--set")
    printer = _AnswerPrinter()
    with Client(url) as client:
        try:
            for delta in client.stream(request, owner=owner, whole=as_json, on_wait=_tell_wait):
                printer.show(delta)
        except RowFailed as failed:
            error = failed.result.error
            if error and (error.code, error.param) == ("invalid_request", "model"):
                raise InvalidInput(f"{failed}; give one with --model") from None
            raise
        finally:
            printer.end_line()
    result = delta.result
    assert result
    if as_json:
        print_json(result.body)
    elif result.flags:
        progress.tell(f"flags: {', '.join(result.flags)}", "answer_flagged", flags=result.flags)


def _tell_wait(why: str) -> None:
    progress.tell(why, "progress", waiting=why)


def _piped() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput("standard input is not UTF-8 text") from None


class _AnswerPrinter:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""

    def __init__(self) -> None:
        self._unended: Any = None  # the stream whose last line has no end yet

    def show(self, delta: Delta) -> None:
        stream, text = (
            (sys.stderr, delta.reasoning) if delta.reasoning else (sys.stdout, delta.content)
        )
        if self._unended is not stream or delta.tool_calls:
            self.end_line()
        if text:
            print(text, end="", file=stream, flush=True)
            self._unended = None if text.endswith("\n") else stream
        for call in delta.tool_calls:
            print_json(call)

    def end_line(self) -> None:
        if self._unended:
            print(file=self._unended, flush=True)
        self._unended = None
