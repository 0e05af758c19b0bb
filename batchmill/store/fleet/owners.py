"""Owners' weights and quotas. They are kept in Redis, where the scripts apply them."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from batchmill.protocol import QueueUnavailable
from batchmill.store.connection import Connection

KEEP_SECONDS = 2


async def adopt_limits(
    connection: Connection, owners: Mapping[str, object], *, alone: bool
) -> None:
    """Apply a starting service's `owners`. If it has none, any that are running decide."""
    if owners or alone:
        await connection.run("limits", limits=_encoded(owners))


async def keep_limits(connection: Connection, owners: Mapping[str, object]) -> None:
    """Until cancelled, put them back whenever Redis has lost its data."""
    while owners:
        await asyncio.sleep(KEEP_SECONDS)
        with suppress(QueueUnavailable):
            await connection.run("limits", limits=_encoded(owners), if_missing=True)


def _encoded(owners: Mapping[str, object]) -> dict[str, str]:
    return {name: msgspec.json.encode(its).decode() for name, its in owners.items()}
