"""`batchmill caches` and `batchmill delete-cache`."""

from typing import Annotated

import typer
from typer import Option

from batchmill.cli.options import AsJson, Url
from batchmill.cli.reports import local_time, print_json, print_table, visible
from batchmill.client import Client
from batchmill.protocol import DEFAULT_OWNER


def list_caches(
    owner: Annotated[str | None, Option(help="Only this owner's caches.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the caches of answers, newest first."""
    with Client(url) as client:
        found = client.caches(owner=owner)
    if as_json:
        for cache in found:
            print_json(cache)
        return
    rows = [
        [c.name, c.owner, c.answers, c.bytes, local_time(c.created_at), local_time(c.used_at)]
        for c in found
    ]
    print_table(["cache", "owner", "answers", "bytes", "created", "used"], rows)


def delete_cache(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The cache's name.")],
    owner: Annotated[str, Option(help="Whose it is. With a key, its owner's.")] = DEFAULT_OWNER,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Remove a cache of answers. Batches keep their results."""
    with Client(url) as client:
        client.delete_cache(name, owner=owner)
    if as_json:
        print_json({"name": name, "deleted": True})
    else:
        print(f"deleted the cache {visible(name)}")
