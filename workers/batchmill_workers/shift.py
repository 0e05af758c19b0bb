"""A replica's working life: it takes parcels, runs their rows, and keeps their leases."""

import asyncio
from contextlib import suppress

import msgspec
import structlog

from batchmill.errors import QueueUnavailable, Refusal
from batchmill.packing import PARCEL_ROWS
from batchmill.records import Completion, Row, record_for
from batchmill.store import fleet, leases
from batchmill.store.connection import Connection
from batchmill.store.leases import Lease, Parcel
from batchmill_workers.committer import Committer
from batchmill_workers.engine import EngineDead
from batchmill_workers.responder import Responder

BEAT_SECONDS = 2.0  # also how long a cancelled row can go on running
MOST_CRASHES = 3
STOP_SECONDS = 10

log = structlog.get_logger()


def capacity_for(seats: int) -> int:
    """Rows to hold so that the next whole parcel fits while every seat is still taken."""
    return seats + seats // 8 + PARCEL_ROWS


class Shift:
    def __init__(self, connection: Connection, responder: Responder, me: fleet.Replica) -> None:
        self._connection = connection
        self._responder = responder
        self._me = msgspec.structs.replace(
            me, state="ready", capacity=capacity_for(responder.seats)
        )
        self._committer = Committer(connection, me.model)
        self._held: dict[Lease, asyncio.Task[None]] = {}
        self._beating = asyncio.create_task(self._beat())
        self._stopping: asyncio.Task[None] | None = None

    @property
    def working(self) -> bool:
        return self._stopping is None

    def accept(self, parcels: list[Parcel]) -> bool:
        """Start on the parcels, or refuse them all. This never waits."""
        if self.working:
            for parcel in parcels:
                if parcel.lease not in self._held:
                    self._held[parcel.lease] = asyncio.create_task(self._work(parcel))
        return self.working

    def stop(self, crashed: bool = False) -> asyncio.Task[None]:
        """Commit what has finished and hand back the rest."""
        if self._stopping is None:
            for task in (self._beating, *self._held.values()):
                task.cancel()
            self._stopping = asyncio.create_task(self._hand_back(list(self._held), crashed))
        return self._stopping

    async def _hand_back(self, held: list[Lease], crashed: bool) -> None:
        log.info("replica_stopping", model=self._me.model, parcels=len(held), crashed=crashed)
        with suppress(QueueUnavailable, TimeoutError):  # then the leases run out by themselves
            async with asyncio.timeout(STOP_SECONDS):
                await fleet.announce(self._connection, self._me, seconds=0)
                await self._committer.flush()
                await leases.release(self._connection, held, crashed)

    async def _work(self, parcel: Parcel) -> None:
        try:
            async with asyncio.TaskGroup() as rows:
                for slot, row in parcel.undone().items():
                    rows.create_task(self._run(parcel, slot, row))
            # Sealing fails if Redis lost commits in a restart; their rows then run again.
            if not await leases.seal(self._connection, parcel.lease):
                await leases.release(self._connection, [parcel.lease])
        except QueueUnavailable as error:
            log.warning("parcel_left_unsealed", batch=parcel.lease.batch, cause=str(error))
        finally:
            self._held.pop(parcel.lease, None)

    async def _run(self, parcel: Parcel, slot: int, row: Row) -> None:
        try:
            outcome = await self._outcome(parcel, row)
        except EngineDead:
            self.stop(crashed=True)
        else:
            record = record_for(row, outcome, parcel.attempts)
            await self._committer.commit(parcel.lease, slot, record)

    async def _outcome(self, parcel: Parcel, row: Row) -> Completion | Refusal:
        if parcel.crashes >= MOST_CRASHES:
            message = f"the engine died {parcel.crashes} times while this row was in it"
            return Refusal(message, code="engine_died", status=500)
        try:
            return await self._responder.respond(msgspec.json.decode(row.body))
        except Refusal as refusal:
            return refusal
        except EngineDead:
            raise
        except Exception as error:
            log.exception("row_raised", batch=parcel.lease.batch, line=row.line)
            return Refusal(f"{type(error).__name__}: {error}", code="internal_error", status=500)

    async def _beat(self) -> None:
        while True:
            try:
                self._responder.check()
                await fleet.announce(self._connection, self._me)
                for lost in await leases.renew(self._connection, list(self._held)):
                    if task := self._held.pop(lost, None):
                        task.cancel()
            except EngineDead:
                self.stop(crashed=True)
            except QueueUnavailable as error:
                log.warning("renewal_delayed", cause=str(error))
            await asyncio.sleep(BEAT_SECONDS)
