"""Work in flight: leasing parcels, committing their results, and sealing or handing them back."""

import secrets
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Struct

from batchmill.records import Record, Row, pack, unpack_rows
from batchmill.store import batches, counters
from batchmill.store.connection import Connection

# Longer delays the rows of a dead replica; shorter takes rows from one that merely stalled.
LEASE_SECONDS = 30.0


class Lease(Struct, frozen=True):
    """The right to commit one parcel's results, for as long as `token` is the current one."""

    batch: str
    parcel: int
    token: str


class Parcel(Struct, frozen=True):
    """A leased parcel, as it travels from the router to a replica."""

    lease: Lease
    done: str  # a 0 or 1 for each row
    attempts: int
    crashes: int  # how often an engine has died while holding it
    packed: bytes

    def undone(self) -> dict[int, Row]:
        """The rows without a result, by their slot in the parcel."""
        rows = unpack_rows(self.packed)
        return {slot: row for slot, row in enumerate(rows) if self.done[slot] == "0"}


async def claim(
    connection: Connection,
    names: Sequence[str],
    replica: str,
    capacity: int,
    seconds: float = LEASE_SECONDS,
) -> list[Parcel]:
    """Lease parcels for any of `names` until the replica holds up to `capacity` rows."""
    token = secrets.token_hex(12)
    reply = await connection.run(
        "claim",
        names=names,
        replica=replica,
        capacity=capacity,
        token=token,
        lease_ms=round(seconds * 1000),
    )
    return [
        Parcel(Lease(batch.decode(), parcel, token), done.decode(), attempts, crashes, packed)
        for batch, parcel, done, attempts, crashes, packed in reply
    ]


async def renew(connection: Connection, leases: Sequence[Lease]) -> list[Lease]:
    """Extend the leases, and return those that are lost."""
    kept = await connection.run("renew", leases=leases, lease_ms=round(LEASE_SECONDS * 1000))
    return [lease for lease, holds in zip(leases, kept, strict=True) if not holds]


async def commit(
    connection: Connection, model: str, results: Mapping[Lease, Mapping[int, Record]]
) -> None:
    """Store records, given by lease and slot. Those under a lost lease are dropped."""
    payloads: list[bytes] = []
    groups = []
    for lease, records in results.items():
        entries = []
        for slot, record in records.items():
            counts = counters.count([record])
            entries.append({"slot": slot, "counts": counts, "payload": len(payloads)})
            payloads.append(msgspec.msgpack.encode(record))
        groups.append({**msgspec.structs.asdict(lease), "results": entries})
    await connection.run("commit", *payloads, model=model, groups=groups)


async def seal(connection: Connection, lease: Lease) -> bool:
    """Compress a full parcel's records and end its lease. False if that was not possible."""
    staged = await connection.run("staged", batch=lease.batch, parcel=lease.parcel)
    packed = pack([msgspec.msgpack.decode(record, type=Record) for record in staged])
    named = msgspec.structs.asdict(lease)
    return bool(await connection.run("seal", packed, records=len(staged), **named))


async def release(connection: Connection, leases: Iterable[Lease], crashed: bool = False) -> None:
    if held := list(leases):
        await connection.run("release", leases=held, crashed=crashed)


async def sweep(connection: Connection) -> int:
    """Requeue expired leases and delete expired batches. Return how many leases had expired."""
    expired, due = await connection.run("sweep")
    for batch in due:
        await batches.delete(connection, batch.decode(), only="expired")
    return int(expired)
