"""`batchmill reparse`: a batch's results, finished again from their stored tokens."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.runners import tell_of_wait
from batchmill.client import Client, RunClient
from batchmill.config import ModelConfig, service_config
from batchmill.local_client import require_servers
from batchmill.outputs import STANDARD_OUTPUT, check_writable
from batchmill.protocol import InvalidInput


def reparse(
    batch: Annotated[
        str, typer.Argument(metavar="BATCH", help="A batch's id, or the state folder of a run.")
    ],
    output: options.Output = STANDARD_OUTPUT,
    model: Annotated[
        str | None, Option(help="The hub name or folder, if the rows know it by another name.")
    ] = None,
    config: options.Config = None,
    engine_args: options.EngineArgs = None,
    endpoint: options.EndpointUrls = None,
    raw: options.Raw = False,
    url: options.Url = None,
) -> None:
    """Write a batch's results as today's profile reads them. It needs no GPU."""
    check_writable(output)
    require_servers()
    from batchmill.private_service import RunState
    from batchmill_workers.offline import Reparser

    def config_for(name: str) -> ModelConfig:
        arguments = options.engine_args_from(engine_args)
        (entry,) = service_config(model or name, config, arguments, endpoint).models.values()
        return entry

    with ExitStack() as stack:
        if is_run := (root := Path(batch)).is_dir():
            last = RunState(root).last_run()
            queue = stack.enter_context(RunState(root).reopened(last, {}, on_wait=tell_of_wait))
            found = stack.enter_context(RunClient(queue.url, {})).last_run(last.name)
        else:
            found = stack.enter_context(Client(url)).batch(batch)
        if not found.status().done and not is_run:
            raise InvalidInput(f"{found.id} has not ended; wait for its end, or cancel it first")
        reparser = Reparser(config_for)
        progress.write(found, output, "reparsing", wait=False, raw=raw, reparse=reparser.reparsed)
    counts = {name: reparser.counts[name] for name in ("changed", "same", "refused")}
    text = "{changed:,} rows changed, and {same:,} did not".format_map(counts)
    if counts["refused"]:
        text += f"; {counts['refused']:,} would be refused today, and are as they were"
    progress.tell(text, "batch_reparsed", **counts)
