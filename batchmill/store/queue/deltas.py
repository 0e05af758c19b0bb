"""The pieces of a streamed answer, on their way from a replica to whoever asked for it."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from batchmill.protocol import Delta, Usage
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.queue.leases import Lease

CHANNEL = "written"  # has the id of each batch that is written to
WRITES_PER_READ = 256


class Opened(Struct, frozen=True):
    """What every chunk of an answer repeats from its result."""

    id: str
    created: int
    model: str | None
    system_fingerprint: str


class Written(Struct, frozen=True, omit_defaults=True):
    deltas: list[Delta]
    opened: Opened | None = None  # in the first


class Write(Struct, frozen=True):
    lease: Lease
    number: int  # from 0, of those that have deltas
    written: Written
    used: Usage  # so far, for the ledger if the caller leaves


class AnswerSoFar(Struct, frozen=True):
    state: str  # see `lua/deltas_read.lua`
    is_held: bool  # by a replica
    written: list[Written]


async def write(connection: Connection, model: str, writes: Sequence[Write]) -> list[Lease]:
    """Return the leases that nobody waits for any longer."""
    payloads = (msgspec.msgpack.encode(w.written) if w.written.deltas else b"" for w in writes)
    entries = [asdict(w.lease) | {"number": w.number, "used": w.used} for w in writes]
    kept = await connection.run("deltas_write", *payloads, model=model, writes=entries)
    return [each.lease for each, holds in zip(writes, kept, strict=True) if not holds]


async def read(
    connection: Connection,
    batch: str,
    start: int,
    alive_seconds: float,
    count: int = WRITES_PER_READ,
) -> AnswerSoFar:
    """The batch expires unless it is read again within `alive_seconds`."""
    reply = await connection.run(
        "deltas_read", batch=batch, start=start, count=count, alive_ms=milliseconds(alive_seconds)
    )
    if reply is None:
        return AnswerSoFar("deleted", False, [])
    written = [msgspec.msgpack.decode(each, type=Written) for each in reply[2]]
    return AnswerSoFar(reply[0].decode(), bool(reply[1]), written)
