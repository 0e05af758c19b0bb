"""The `batchmill` command."""

import gc
import io
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from batchmill.cli import (
    ask,
    caches,
    check,
    doctor,
    estimate,
    models,
    operate,
    queue,
    reparse,
    run,
    score,
    serve,
    view,
)
from batchmill.config import configure_logging
from batchmill.protocol import BatchmillError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(run.run)
app.command()(check.check)
app.command()(estimate.estimate)
app.command()(score.score)
app.command()(doctor.doctor)
app.command()(serve.serve)
app.command()(view.view)
app.command()(ask.ask)
app.command()(queue.submit)
app.command()(queue.status)
app.command("list")(queue.list_batches)
app.command()(queue.results)
app.command()(operate.pause)
app.command()(operate.resume)
# Or a negative priority would be taken for an option.
app.command(context_settings={"ignore_unknown_options": True})(operate.priority)
app.command()(queue.cancel)
app.command()(queue.delete)
app.command()(queue.retry)
app.command()(queue.escalate)
app.command()(queue.verify)
app.command()(queue.usage)
app.command("caches")(caches.list_caches)
app.command()(caches.delete_cache)
app.command()(operate.fleet)
app.command("models")(models.list_models)
app.command()(models.inspect)
app.command()(models.parse)
app.command()(reparse.reparse)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("batchmill"))
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Batch LLM generation on your own GPUs: every row back exactly once."""


def main() -> None:
    gc.freeze()  # or each full collection of a large submit goes through all that was imported
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # data is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")
    # Being told to stop unwinds the way Ctrl-C does, so that whatever was started is stopped.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        app(prog_name="batchmill")
    except BatchmillError as error:
        sys.exit(f"error: {error}")
