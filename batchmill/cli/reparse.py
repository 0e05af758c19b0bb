"""`batchmill reparse`: a batch's results, finished again from their stored tokens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.run import last_run, last_used, own_service
from batchmill.client import Batch, Client, require_servers
from batchmill.config import ModelConfig, service_config
from batchmill.follow import Rendered, in_input_order, with_rows
from batchmill.outputs import STANDARD_OUTPUT, ResultWriter, check_writable
from batchmill.process_pool import ProcessPool
from batchmill.protocol import InvalidInput, Record, Row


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
    raw: options.Raw = False,
    url: options.Url = None,
) -> None:
    """Write a batch's results as today's profile reads them. It needs no GPU."""
    check_writable(output)
    require_servers()
    from batchmill_router.local import local_service
    from batchmill_workers.offline import Reparser

    def config_for(name: str) -> ModelConfig:
        arguments = options.engine_args_from(engine_args)
        (entry,) = service_config(model or name, config, arguments).models.values()
        return entry

    with ExitStack() as stack:
        if is_run := (root := Path(batch)).is_dir():
            folder = last_used(root)
            service = own_service(folder, {})
            url, _ = stack.enter_context(local_service(service, folder, storage_id="state folder"))
        client = stack.enter_context(Client(url))
        found = last_run(client) if is_run else client.batch(batch)
        if not found.status().done and not is_run:
            raise InvalidInput(f"{found.id} has not ended; wait for its end, or cancel it first")
        reparser, writer = Reparser(config_for), ResultWriter(output, found._columns(), raw)
        pages = _pages(found, reparser.reparsed, writer.render)
        writer.write(progress.counted(pages, "reparsing", len), ProcessPool(0))
    counts = {name: reparser.counts[name] for name in ("changed", "same", "refused")}
    text = "{changed:,} rows changed, and {same:,} did not".format_map(counts)
    if counts["refused"]:
        text += f"; {counts['refused']:,} would be refused today, and are as they were"
    progress.tell(text, "batch_reparsed", **counts)


def _pages(
    batch: Batch, again: Callable[[str, Row, Record], Record], render: Callable[[Record], bytes]
) -> Iterator[list[bytes]]:
    def rendered(name: str, row: Row, record: Record) -> Rendered:
        return Rendered(record.index, render(again(name, row, record)), False)

    pages = with_rows(batch._batch._transport.parcels(batch.id), rendered)
    for page in batch._thread.iterate(in_input_order(pages, Rendered)):
        yield [result.data for result in page]
