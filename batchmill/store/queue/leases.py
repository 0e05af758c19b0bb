"""Work in flight: leasing parcels, committing their results, and sealing or handing them back."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

import msgspec
import structlog
from msgspec import Struct, field
from msgspec.structs import asdict, force_setattr

from batchmill.protocol import BatchNotFound, Refusal, Row, StoredResult
from batchmill.store import counters, fleet
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.packed import Damaged, pack, pack_committed, pack_record, unpack_rows
from batchmill.store.queue import damage, facets
from batchmill.store.queue.parcels import read_parcel
from batchmill.store.storage import ObjectStore

# Longer delays the rows of a dead replica; shorter takes rows from one that merely stalled.
LEASE_SECONDS = 20.0
# A batch pauses once it has caused more engine restarts than this, plus one for each so many
# rows that succeeded. Finding one engine-killing row takes about seven.
RESTARTS = 30
ROWS_PER_RESTART = 10_000
POSTPONED_SECONDS = 30
MAX_VALUE_BYTES = 256 << 20  # of one result or object in Redis, which hangs up on twice that

log = structlog.get_logger()


class Lease(Struct, frozen=True):
    """The right to commit one parcel's results, for as long as `token` is the current one."""

    batch: str
    parcel: int
    token: str


class Suspicion(Struct, frozen=True):
    """The record of a row that was in an engine or a replica when it died."""

    group_size: int = field(name="company")  # the most rows, itself included, that may run at once
    kills: int = 0  # deaths with nothing else in the engine


Suspects = dict[Lease, dict[int, Suspicion]]  # by slot


class Parcel(Struct, frozen=True):
    """A leased parcel, as it travels from the router to a replica."""

    lease: Lease
    done: str  # for each row, 0 if it is to run under this lease
    attempts: int
    suspects: dict[int, Suspicion]  # by slot
    rows: bytes
    storage: str
    losses: int = 0  # how often a replica has fallen silent while it held the parcel
    direct: bool = False  # whether a caller is waiting for its one row
    owner: str = ""
    weight: float = 1  # its owner's
    level: int = 0  # its batch's priority, as far as that counts between owners

    @property
    def objects(self) -> ObjectStore:
        return ObjectStore(self.storage, self.lease.batch)

    async def undone(self) -> dict[int, Row]:
        """The rows without a result, by their slot in the parcel. Raises `Damaged`."""
        rows = unpack_rows(await self.objects.get(self.rows))
        if len(rows) != len(self.done):
            raise Damaged("is not of this parcel")
        return {slot: row for slot, row in enumerate(rows) if self.done[slot] == "0"}


class PendingResult(Struct, frozen=True):
    """A result on its way to the store. Making one raises if it could not be stored."""

    lease: Lease
    slot: int
    record: StoredResult
    earlier: StoredResult | None = None  # the one that it replaces
    spending: counters.Spending | None = None
    packed: bytes = b""

    def __post_init__(self) -> None:
        force_setattr(self, "packed", pack_record(self.record))
        if len(self.packed) > MAX_VALUE_BYTES:
            raise Refusal(
                f"the result has {len(self.packed):,} bytes, and at most {MAX_VALUE_BYTES:,} can "
                "be stored; ask for fewer choices, tokens or log probabilities",
                code="result_too_large",
                status=413,
            )


class Claim(Struct, frozen=True):
    parcels: list[Parcel]
    seats: int  # that the replica now holds
    more: bool  # whether other parcels wait
    more_direct: bool = False


async def claim(
    connection: Connection,
    names: Sequence[str],
    replica: str,
    capacity: int,
    share: float | None = None,
    full_load: int = 0,
    concurrency: int = 0,
    setup: Sequence[str] = (),
    keeps_contexts: bool = False,
) -> Claim:
    """Lease parcels for any of `names` until the replica holds up to `capacity` seats.

    A replica that is one of several has a `share` of their capacity. It then gets no more than
    that share of a small backlog, and as a large one runs out, no more than its `full_load`. If
    that leaves it with fewer seats than its `concurrency`, the others hand back what they can.
    """
    token = secrets.token_hex(12)
    reply, seats, more, more_direct = await connection.run(
        "claim",
        names=names,
        replica=replica,
        capacity=capacity,
        share=share,
        full_load=full_load,
        concurrency=concurrency,
        setup=setup,
        keeps_contexts=keeps_contexts,
        token=token,
        lease_ms=milliseconds(LEASE_SECONDS),
    )
    parcels = [
        Parcel(
            Lease(batch.decode(), parcel, token),
            done.decode(),
            attempts,
            msgspec.json.decode(suspects or b"{}", type=dict[int, Suspicion]),
            rows,
            storage.decode(),
            losses,
            bool(direct),
            whose[0].decode(),
            float(whose[1]),
            whose[2],
        )
        for batch, parcel, done, attempts, losses, suspects, rows, storage, direct, *whose in reply
    ]
    return Claim(parcels, seats, bool(more), bool(more_direct))


async def rows_to_run(connection: Connection, model: str, parcel: Parcel) -> dict[int, Row]:
    """A parcel's rows without a result. If they are damaged, each gets its error here instead."""
    try:
        return await parcel.undone()
    except Damaged as error:
        lease = parcel.lease
        log.error(
            "rows_damaged", batch=lease.batch, parcel=lease.parcel, cause=f"the object {error}"
        )
    rows = dict(enumerate(await damage.stand_ins(connection, lease.batch, lease.parcel)))
    lost = (rows.get(n) or damage.unknown_row(lease.parcel, n) for n in range(len(parcel.done)))
    results = [PendingResult(lease, n, damage.lost_row(lease.batch, r)) for n, r in enumerate(lost)]
    await commit(connection, model, results)  # those that have a result keep it
    return {}


async def suspect(connection: Connection, lease: Lease, slot: int, suspicion: Suspicion) -> None:
    """Before a suspect runs, leave the record that it is to have if this process dies."""
    await connection.run("suspect", slot=slot, suspicion=suspicion, **asdict(lease))


async def renew(
    connection: Connection,
    leases: Sequence[Lease],
    spare: Mapping[Lease, int] = {},
    holder: fleet.ReplicaInfo | None = None,
) -> list[Lease]:
    """Extend the leases, and return those that are lost. It is also the heartbeat of a `holder`.

    `spare` has the seats of those whose rows have not begun. An idle replica may take them.
    """
    lost = await connection.run(
        "renew",
        *([msgspec.json.encode(holder)] if holder else []),
        leases=[part for each in leases for part in (each.batch, str(each.parcel), each.token)],
        spare={f"{each.batch}:{each.parcel}": seats for each, seats in spare.items()},
        lease_ms=milliseconds(LEASE_SECONDS),
        replica=holder and holder.id,
        alive_ms=milliseconds(fleet.ALIVE_SECONDS),
    )
    return [leases[place] for place in sorted(lost)]


async def commit(
    connection: Connection,
    model: str,
    results: Sequence[PendingResult],
    full_load: int | None = None,
) -> bool:
    """Store results. Those under a lost lease are dropped. `full_load` is their replica's.

    Returns whether every one of them is known to be what its row now has.
    """
    offered = len(results)
    while results:
        grouped: dict[str, dict[Lease, list[PendingResult]]] = {}
        for pending in sorted(results, key=attrgetter("slot")):
            grouped.setdefault(pending.lease.batch, {}).setdefault(pending.lease, []).append(
                pending
            )
        results = [each for its in grouped.values() for group in its.values() for each in group]
        stale = await connection.run(
            "commit",
            *(pending.packed for pending in results),
            model=model,
            full_load=full_load,
            batches=[_to_commit(batch, its) for batch, its in grouped.items()],
        )
        if not stale:
            return len(results) == offered
        dropped = set(stale)
        results = [each for place, each in enumerate(results) if place not in dropped]
    return not offered


def _to_commit(batch: str, results: dict[Lease, list[PendingResult]]) -> dict[str, object]:
    parcels, in_all = [], dict[str, int]()
    for lease, group in results.items():
        slots = [each.slot for each in group]
        gained = facets.gained((each.record, each.earlier) for each in group)
        note = "," + msgspec.json.encode(gained).decode()
        # Lua is slow to write a number as text, which each key of a parcel needs.
        parcels.append((str(lease.parcel), lease.token, slots, note))
        for facet, rows in gained.items():
            in_all[facet] = in_all.get(facet, 0) + rows
    pairs = ((each.record, each.earlier) for group in results.values() for each in group)
    spendings = [each.spending for group in results.values() for each in group if each.spending]
    counted = counters.count_commit(pairs, spendings)
    return {"batch": batch, "parcels": parcels, "facets": in_all, **counted}


async def seal(
    connection: Connection, parcel: Parcel, committed: Sequence[bytes | None] = ()
) -> bool:
    """Compress a full parcel's records and end its lease. False if that was not possible.

    `committed` has the `packed` of each result that `commit` vouched for under this lease. Unless
    that is the whole parcel, its records are read back.
    """
    lease, objects = parcel.lease, parcel.objects
    if len(known := [each for each in committed if each]) == len(parcel.done):
        packed = pack_committed(known)
    else:
        try:
            stored = await read_parcel(connection, lease.batch, lease.parcel, with_rows=False)
        except BatchNotFound:
            return False
        if len(stored.records) != len(parcel.done):
            return False
        packed = pack(stored.records)
    held = await objects.put(f"results-{lease.parcel}", packed)
    payload = [held] if len(held) <= MAX_VALUE_BYTES else []
    outcome = await connection.run("seal", *payload, records=len(parcel.done), **asdict(lease))
    if outcome < 0:
        await objects.purge()  # the batch was deleted, perhaps before the object was written
    return bool(outcome > 0)


async def release(
    connection: Connection, leases: Iterable[Lease], suspects: Suspects | None = None
) -> None:
    """Hand leases back. `suspects` is for the parcels that had rows in an engine that died."""
    known = suspects or {}
    entries = [
        asdict(lease)
        | ({"suspects": msgspec.json.encode(known[lease]).decode()} if lease in known else {})
        for lease in leases
    ]
    if entries:
        await connection.run("release", leases=entries, **_restart_budget())


async def postpone(connection: Connection, lease: Lease, cause: str) -> None:
    """Hand back a lease that cannot be worked on, and set its batch aside for a while."""
    pause_ms = milliseconds(POSTPONED_SECONDS)
    await connection.run("postpone", cause=cause, pause_ms=pause_ms, **asdict(lease))


async def sweep(connection: Connection) -> int:
    """Enforce deadlines and requeue expired leases. Return how many leases had expired."""
    return int(await connection.run("sweep", **_restart_budget()))


def _restart_budget() -> dict[str, int]:
    return {"restarts": RESTARTS, "rows_per_restart": ROWS_PER_RESTART}
