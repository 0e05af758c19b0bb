"""Making a batch from an uploaded file. Until it has rows, it is a ticket that validators lease."""

import secrets
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.protocol import KeyConflict
from batchmill.store import fleet
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.queue import batches
from batchmill.store.queue.staging import check_setups
from batchmill.store.queue.state import BatchRequest, BatchState, InputFileError
from batchmill.store.uploads.files import NoSuchFile


class TicketLease(Struct, frozen=True):
    """A validator's lease on a ticket."""

    batch: str
    token: str
    owner: str
    request: BatchRequest


async def create(
    connection: Connection,
    owner: str,
    request: BatchRequest,
    *,
    key: str | None,
    window_seconds: float,
    keep_seconds: float | None,
) -> BatchState:
    """Return the new batch, or that of the same request under the same key."""
    reply = await connection.run(
        "ticket_open",
        msgspec.json.encode(request),
        batch=batches.new_id(),
        owner=owner,
        file=request.input_file_id,
        key=key,
        window_ms=milliseconds(window_seconds),
        keep_ms=milliseconds(keep_seconds),
    )
    if reply is None:
        raise NoSuchFile(request.input_file_id)
    found = await batches.describe_one(connection, reply.decode())
    # The file may have gone since, and with it its name.
    if not found.from_file or replace(found.from_file.request, name=request.name) != request:
        raise KeyConflict(
            f"the idempotency key {key!r} belongs to {found.id}, which was created with other "
            "parameters; use another key"
        )
    check_setups(found, await fleet.read(connection))
    return found


async def claim(
    connection: Connection, lease_seconds: float, busy: Collection[str] = ()
) -> TicketLease | None:
    """Lease the oldest ticket whose owner is not `busy`."""
    token = secrets.token_hex(12)
    terms = {
        "token": token,
        "lease_ms": milliseconds(lease_seconds),
        "busy": dict.fromkeys(busy, 1),
    }
    reply: Any = 0
    while isinstance(reply, int):
        reply = await connection.run("ticket_claim", start=reply, **terms)
    if reply is None:
        return None
    batch, owner, request = reply
    request = msgspec.json.decode(request, type=BatchRequest)
    return TicketLease(batch.decode(), token, owner.decode(), request)


async def renew(connection: Connection, lease: TicketLease, lease_seconds: float) -> bool:
    """False if the lease is gone."""
    terms = {"token": lease.token, "lease_ms": milliseconds(lease_seconds)}
    return bool(await connection.run("ticket_renew", batch=lease.batch, **terms))


async def settle(
    connection: Connection, lease: TicketLease, problems: Sequence[InputFileError], tries: int
) -> None:
    errors = msgspec.json.encode(problems)
    await connection.run("ticket_settle", errors, batch=lease.batch, token=lease.token, tries=tries)
