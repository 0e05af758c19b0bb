"""Owners' weights and quotas. They are kept in Redis, where the scripts apply them."""

from collections.abc import Mapping

import msgspec

from batchmill.store.connection import Connection


async def adopt_limits(
    connection: Connection, owners: Mapping[str, object], *, alone: bool
) -> None:
    """Apply a starting service's `owners`. If it has none, any that are running decide."""
    if owners or alone:
        limits = {name: msgspec.json.encode(its).decode() for name, its in owners.items()}
        await connection.run("limits", limits=limits)
