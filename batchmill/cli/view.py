"""`batchmill view`: the console on an output file."""

import socket
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from batchmill.cli import progress
from batchmill.inputs import files
from batchmill.outputs import records_in
from batchmill.protocol import InvalidInput


def view(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="An output of run or results, in any format.")
    ],
    port: Annotated[
        int | None, Option(min=1, max=65535, help="By default, any that is free.")
    ] = None,
) -> None:
    """Read an output's answers in a browser, until stopped. It needs no GPU and no Redis."""
    import uvicorn

    from batchmill_router.console import OutputIndex, viewer_app

    try:
        listener = socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise InvalidInput(f"cannot listen on port {port}: {error.strerror}") from None
    with listener, closing(OutputIndex(progress.counted(records_in(file), "reading"))) as index:
        app = viewer_app(index, Path(files.shown(file)).name)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/console", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none")).run([listener])
