"""Batches that were asked for over HTTP. A ticket has its batch's id before the batch exists."""

import secrets
from collections.abc import Collection, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from batchmill.protocol import KeyConflict
from batchmill.store import batches
from batchmill.store.batches import StoredBatch
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.files import NoSuchFile


class TableOptions(Struct, frozen=True):
    """How a file's records become rows. This is stored, so a new field needs a default."""

    filename: str
    prompt: str | None = None
    system: str | None = None
    id_column: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    embed: str | None = None
    shorten: str | None = None


class BatchRequest(Struct, frozen=True):
    """What was asked for. This is stored, so a new field needs a default."""

    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None = None
    keep_seconds: int | None = None  # how long the results are wanted after the end
    model: str | None = None
    overrides: dict[str, Any] | None = None
    table: TableOptions | None = None
    limit: int | None = None  # of the rows to take from the file's start
    name: str | None = None  # the file's


class InputFileError(Struct, frozen=True):
    """Why a file did not become a batch."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Ticket(Struct, frozen=True):
    """Times are milliseconds on Redis's clock; `request`, `errors` and `final` are JSON."""

    state: Literal["validating", "accepted", "failed", "cancelled", "retired"]
    request: str = field(name="order")
    created: int
    expires: int
    ended: int | None = None
    errors: str = "[]"
    final: str | None = None
    owner: str = ""


class ApiBatch(Struct, frozen=True):
    """All that is known under one id. A batch that did not come by HTTP has no ticket."""

    id: str
    ticket: Ticket | None
    batch: StoredBatch | None
    deadline: int | None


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
) -> str:
    """Return the new ticket's id, or that of the same request under the same key."""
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
    batch = str(reply[0].decode())
    # The file may have gone since, and with it what its name says of how to read it.
    earlier = msgspec.json.decode(reply[1], type=BatchRequest)
    table = earlier.table and request.table and earlier.table
    if replace(earlier, table=table, name=request.name) != request:
        raise KeyConflict(
            f"the idempotency key {key!r} belongs to {batch}, which was created with other "
            "parameters; use another key"
        )
    return batch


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


async def renew(connection: Connection, lease: TicketLease, lease_seconds: float) -> None:
    await connection.run(
        "ticket_renew", batch=lease.batch, token=lease.token, lease_ms=milliseconds(lease_seconds)
    )


async def settle(
    connection: Connection, lease: TicketLease, problems: Sequence[InputFileError], tries: int
) -> None:
    errors = msgspec.json.encode(problems)
    await connection.run("ticket_settle", errors, batch=lease.batch, token=lease.token, tries=tries)


async def describe(connection: Connection, owner: str | None, ids: Sequence[str]) -> list[ApiBatch]:
    """Those of the ids that exist and are the owner's, if one is named, in the order given."""
    reply = msgspec.json.decode(await connection.run("ticket_describe", owner=owner, batches=ids))
    return [
        ApiBatch(
            id,
            msgspec.convert(found.get("ticket"), Ticket | None, strict=False),
            StoredBatch(id, int(reply["now"]), found["batch"]) if "batch" in found else None,
            int(found["deadline"]) if "deadline" in found else None,
        )
        for id in ids
        if (found := reply["found"].get(id))
    ]
