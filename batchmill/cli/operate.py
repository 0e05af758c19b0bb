"""The commands that operate a queue: its fleet, and a batch's place in it."""

from datetime import timedelta
from typing import Annotated

import typer

from batchmill.cli.options import AsJson, BatchId, Url
from batchmill.cli.reports import print_json, print_status, print_table
from batchmill.client import Client
from batchmill.follow import ModelReport


def fleet(url: Url = None, as_json: AsJson = False) -> None:
    """Show each model's replicas, backlog and speed, and why it is not scaling."""
    with Client(url) as client:
        reports = client.fleet()
    if as_json:
        for report in reports:
            print_json(report)
    elif reports:
        header = ["model", "ready", "loading", "backlog", "oldest", "tokens/s", "KV use", "scaling"]
        print_table(header, map(_shown, reports))
    else:
        print("no service is running on this queue")


def _shown(r: ModelReport) -> list[object]:
    oldest = timedelta(seconds=round(r.oldest_seconds)) if r.backlog else ""
    use = "" if r.kv_cache_use is None else f"{r.kv_cache_use:.0%}"
    return [
        r.model,
        r.ready,
        r.loading,
        r.backlog,
        oldest,
        round(r.tokens_per_second),
        use,
        r.scaling,
    ]


def pause(id: BatchId, url: Url = None, as_json: AsJson = False) -> None:
    """Start no more of a batch's rows until it is resumed."""
    with Client(url) as client:
        print_status(client.batch(id).pause(), as_json)


def resume(id: BatchId, url: Url = None, as_json: AsJson = False) -> None:
    """Let a paused batch go on."""
    with Client(url) as client:
        print_status(client.batch(id).resume(), as_json)


def priority(
    id: BatchId,
    value: Annotated[int, typer.Argument(metavar="N", help="Higher goes first.")],
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Change a batch's priority."""
    with Client(url) as client:
        print_status(client.batch(id).set_priority(value), as_json)
