"""`batchmill view`: the console on an output file."""

import socket
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer
from typer import Option

from batchmill.cli import options, progress
from batchmill.inputs import files
from batchmill.outputs import records_in
from batchmill.protocol import InvalidInput
from batchmill.quality import with_second


def view(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="An output of run or results, in any format.")
    ],
    second: options.SecondOutput = None,
    gold: options.Gold = None,
    field: options.Field = None,
    relabel: options.Relabel = None,
    port: Annotated[
        int | None, Option(min=1, max=65535, help="By default, any that is free.")
    ] = None,
) -> None:
    """Read an output's answers in a browser, until stopped. It needs no GPU and no Redis."""
    import uvicorn

    from batchmill_router.console import VIEWED, OutputIndex, viewer_app

    try:
        listener = socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise InvalidInput(f"cannot listen on port {port}: {error.strerror}") from None
    records, against = records_in(file), second and files.shown(second).replace("=", "_")
    if against:
        records = with_second(records, second, against, gold, field)
    scored = {"gold": gold, "against": against, "field": field, "relabel": relabel}
    query = urlencode({name: value for name, value in scored.items() if value})
    with listener, closing(OutputIndex(progress.counted(records, "reading"))) as index:
        app = viewer_app(index, Path(files.shown(file)).name)
        page = f"#/batches/{VIEWED}/score?{query}" if query else ""
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/console{page}", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none")).run([listener])
