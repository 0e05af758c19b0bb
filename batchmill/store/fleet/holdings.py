"""What counts now against an owner's `max_stored_bytes` and `max_pending_rows`."""

from collections.abc import Sequence

from msgspec import Struct

from batchmill.store.connection import Connection


class Holdings(Struct, frozen=True):
    stored_bytes: int
    pending_rows: int


async def read(connection: Connection, owners: Sequence[str]) -> dict[str, Holdings]:
    found = await connection.run("holdings", owners=owners)
    return {owner: Holdings(*its) for owner, its in zip(owners, found, strict=True)}
