"""A replica's queue worker: it takes parcels, runs their rows, and keeps their leases."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

import structlog
from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.protocol import Completion, QueueUnavailable, Refusal, Row, excerpt, record_for
from batchmill.store import (
    MAX_SEATS,
    Connection,
    Lease,
    Parcel,
    PendingResult,
    QueueRefused,
    ReplicaInfo,
    Request,
    StorageUnavailable,
    claim_for,
    first_seated,
    fleet,
    is_outage,
    leases,
    seats_of,
)
from batchmill_workers.engines import EngineDead
from batchmill_workers.limits import Stall
from batchmill_workers.replica import quarantine, sharing
from batchmill_workers.replica.committer import Committer, Write
from batchmill_workers.replica.conversations import Conversations
from batchmill_workers.replica.meter import Meter
from batchmill_workers.replica.stock import capacity_for, commit_size_for, full_load_for
from batchmill_workers.replica.streamer import Streamer
from batchmill_workers.respond import Responder

HEARTBEAT_SECONDS = 2.0  # also how long a cancelled row can go on running
STOP_SECONDS = 10
DRAIN_SECONDS = 12  # for direct answers to end when it is told to stop; less than a lease has left

log = structlog.get_logger()


def _internal_error(parcel: Parcel, row: Row, error: Exception) -> Refusal:
    log.exception("row_raised", batch=parcel.lease.batch, line=row.line)
    return Refusal(f"{type(error).__name__}: {error}", code="internal_error", status=500)


def _storable(
    parcel: Parcel, slot: int, row: Row, outcome: Completion | Refusal, replica: str, meter: Meter
) -> PendingResult:
    spending = meter.take(parcel.lease.batch, with_speed=not row.conversation)

    def pending(of: Completion | Refusal) -> PendingResult:
        record = record_for(row, of, parcel.attempts)
        record = replace(record, replica=replica) if row.conversation else record
        return PendingResult(parcel.lease, slot, record, row.earlier, spending)

    try:
        return pending(outcome)
    except Refusal as refusal:
        return pending(refusal)
    except Exception as error:
        return pending(_internal_error(parcel, row, error))


class Worker:
    def __init__(
        self, connection: Connection, responder: Responder, info: ReplicaInfo, config: ModelConfig
    ) -> None:
        self._connection = connection
        self._responder = responder
        self._engine = responder.engine
        self._stall_seconds = config.stall_seconds
        self._meter = Meter(self._engine.info.costs, config.billed_gpus, config.gpu_hour)
        seats = self._engine.info.max_num_seqs
        loaded = {"identity": responder.identities.model, "adapters": responder.identities.adapters}
        sizes = {"capacity": capacity_for(seats), "cache_tokens": self._engine.info.cache_tokens}
        self._info = replace(info, state="ready", **sizes, **loaded)
        self._committer = Committer(
            connection, info.model, full_load_for(seats), commit_size_for(seats)
        )
        self._streamer = Streamer(connection, info.model, self._abandon)
        self._recent = sharing.RecentAnswers()
        self._conversations = Conversations(connection, info.id, self._engine.info)
        self._gate = quarantine.QuarantineGate()
        self._leased: dict[Lease, asyncio.Task[None]] = {}
        self._direct: set[Lease] = set()
        self._in_engine: dict[tuple[Lease, int], Parcel] = {}
        self._begun: set[Lease] = (
            set()
        )  # those that have had a row finish, or go on from a context here
        background = (self._heartbeat(), self._watch_engine(), self._conversations.keep_reporting())
        self._background = [*map(asyncio.create_task, background)]
        self._stopping: asyncio.Task[None] | None = None
        self.failure = ""  # why it stopped, unless it was told to
        for task in self._background:
            task.add_done_callback(self._fail_with)

    @property
    def working(self) -> bool:
        return self._stopping is None

    def accept(self, parcels: list[Parcel]) -> bool:
        """Start on the parcels, or refuse them all. This never waits."""
        if self.working:
            for parcel in parcels:
                if parcel.lease not in self._leased:
                    if parcel.direct:
                        self._direct.add(parcel.lease)
                    self._leased[parcel.lease] = asyncio.create_task(self._run_parcel(parcel))
        return self.working

    async def claim_first(self) -> None:
        """Serve takes most of a second to let the router reach a replica that has just loaded."""
        me = self._info_when(self._engine.max_concurrency)
        with suppress(QueueUnavailable):
            serving = await fleet.read(self._connection)
            share = fleet.shares_of([me, *(r for r in serving.replicas if r.id != me.id)])[me.id]
            for service in serving.services:
                if service.id == me.service and not service.obstacle:
                    self.accept((await claim_for(self._connection, service, me, share)).parcels)

    def stop(self, death: str | None = None) -> asyncio.Task[None]:
        """Commit what has finished and hand back the rest. `death` says why the engine is gone."""
        if self._stopping is None:
            self.failure = death or self.failure
            suspects = self._suspects() if death and not self._engine.info.is_shared else {}
            rows = len(self._in_engine)
            log.info("replica_stopping", model=self._info.model, rows_in_engine=rows, death=death)
            # Another replica can run any other row again, but a stream would be broken.
            draining = {
                x: task for x, task in self._leased.items() if x in self._direct and not death
            }
            held = [lease for lease in self._leased if lease not in draining]
            for task in (*self._background, *(self._leased[lease] for lease in held)):
                task.cancel()
            self._stopping = asyncio.create_task(self._wind_down(held, suspects, draining))
        return self._stopping

    def _fail_with(self, ended: asyncio.Task[None]) -> None:
        """Without its background tasks a replica would idle as healthy. No row is to blame."""
        if self.working:
            error = None if ended.cancelled() else ended.exception()
            self.failure = f"a background task has stopped: {error!r}"
            log.error("replica_failed", model=self._info.model, cause=self.failure, exc_info=error)
            self.stop()

    def _suspects(self) -> leases.Suspects:
        suspects: leases.Suspects = {}
        for (lease, slot), parcel in self._in_engine.items():
            known = suspects.setdefault(lease, dict(parcel.suspects))
            known[slot] = quarantine.after_crash(known.get(slot), len(self._in_engine))
        return suspects

    async def _wind_down(
        self,
        held: list[Lease],
        suspects: leases.Suspects,
        draining: dict[Lease, asyncio.Task[None]],
    ) -> None:
        await self._release(held, suspects)
        if draining:
            _, unfinished = await asyncio.wait(draining.values(), timeout=DRAIN_SECONDS)
            for task in unfinished:
                task.cancel()
            await self._release(list(draining), {})

    async def _release(self, held: list[Lease], suspects: leases.Suspects) -> None:
        with suppress(QueueUnavailable, TimeoutError):  # then the leases run out by themselves
            async with asyncio.timeout(STOP_SECONDS):
                await fleet.heartbeat(self._connection, self._info, seconds=0)
                await self._committer.flush()
                await leases.release(self._connection, held, suspects)

    async def _run_parcel(self, parcel: Parcel) -> None:
        try:
            undone = await leases.rows_to_run(self._connection, self._info.model, parcel)
            seated = first_seated(undone)
            groups = await sharing.twins_in(seated, self._responder.defaults_for)
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(self._run_twins(parcel, *group)) for group in groups]
            # A batch ends with small parcels, or with the engine running out of rows.
            if len(seated) <= MAX_SEATS // 2 or len(self._in_engine) < self._engine.max_concurrency:
                self._committer.hurry()
            stored = await asyncio.gather(*(write for task in running for write in task.result()))
            # Sealing fails if Redis lost commits in a restart; their rows then run again.
            if len(seated) < len(undone) or not await leases.seal(self._connection, parcel, stored):
                await leases.release(self._connection, [parcel.lease])
        except ExceptionGroup as errors:
            await self._drop(parcel.lease, errors.exceptions[0])
        except Exception as error:
            await self._drop(parcel.lease, error)
        finally:
            self._leased.pop(parcel.lease, None)
            self._begun.discard(parcel.lease)
            self._direct.discard(parcel.lease)

    async def _drop(self, lease: Lease, error: Exception) -> None:
        """After an outage the lease runs out. Other trouble sets the batch aside, and says why."""
        known = isinstance(error, QueueUnavailable)
        log.warning("parcel_dropped", batch=lease.batch, cause=str(error), exc_info=not known)
        if isinstance(error, StorageUnavailable):
            cause = str(error)
        elif not is_outage(error):
            cause = f"cannot work on it: {excerpt(str(error) if known else repr(error), 500)}"
        else:
            return
        with suppress(QueueUnavailable):
            await leases.postpone(self._connection, lease, cause)

    async def _run_twins(
        self, parcel: Parcel, request: Request | None, twins: sharing.Twins
    ) -> list[Write]:
        """Run one row for itself and any that are identical. Returns the writes of the results."""
        slot, row = next(iter(twins.items()))
        suspicion = quarantine.suspicion_of(parcel, slot)
        if suspicion is None:
            run = partial(self._run_unsuspected, parcel, slot, row)
            answer = self._recent.answer(parcel.lease, slot, request, run) if request else run()
            return await self._commit(parcel, twins, await answer)
        if suspicion.kills >= quarantine.KILLS_TO_QUARANTINE:
            log.warning("row_quarantined", batch=parcel.lease.batch, line=row.line)
            message = "this row killed or hung the engine twice with no other row in it"
            refusal = Refusal(message, code="engine_killer", status=422)
            return await self._commit(parcel, twins, refusal)
        # It leaves only with its result stored, or the next suspect's kill would be its own.
        async with self._gate.admitted(suspicion):
            await asyncio.sleep(0)  # for the rest of its parcel to reach the gate
            if_dead = quarantine.if_replica_dies(suspicion, self._gate.rows_of_this_size)
            await leases.suspect(self._connection, parcel.lease, slot, if_dead)
            writes = await self._commit(parcel, twins, await self._outcome(parcel, slot, row))
            self._committer.hurry()
            await asyncio.gather(*writes)
        return []

    async def _run_unsuspected(self, parcel: Parcel, slot: int, row: Row) -> sharing.Outcome:
        async with self._gate.admitted(None):
            return await self._outcome(parcel, slot, row)

    async def _commit(
        self, parcel: Parcel, twins: sharing.Twins, outcome: sharing.Outcome
    ) -> list[Write]:
        self._begun.add(parcel.lease)
        writes: list[Write] = []
        if outcome is None:
            return writes
        for slot, row in twins.items():
            if writes:
                await self._committer.room()
            its = sharing.copy_of(outcome) if writes else outcome
            result = _storable(parcel, slot, row, its, self._info.id, self._meter)
            writes.append(self._committer.commit(result, 0 if writes else seats_of(row)))
        # A row's next call waits for this, and the engine has a seat for it.
        if row.conversation and len(self._in_engine) < self._engine.max_concurrency:
            self._committer.hurry()
        return writes

    async def _outcome(self, parcel: Parcel, slot: int, row: Row) -> sharing.Outcome:
        """None if the engine has died."""
        metered = self._meter.begin(parcel.lease.batch)
        try:
            self._engine.check()  # a row that comes after the death is no suspect
            self._in_engine[parcel.lease, slot] = parcel
            if row.conversation and self._info.cache_tokens and not parcel.suspects:
                return await self._respond_in_room(parcel, slot, row)
            if not parcel.direct:
                return await self._responder.respond(row, owner=parcel.owner)
            with self._streamer.following(parcel.lease, row.streamed) as live:
                return await self._responder.respond(row, True, live, parcel.owner)
        except Refusal as refusal:
            return refusal
        except EngineDead as death:
            self.stop(str(death))
            return None
        except Exception as error:
            return _internal_error(parcel, row, error)
        finally:
            self._in_engine.pop((parcel.lease, slot), None)
            self._meter.end(*metered)

    async def _respond_in_room(self, parcel: Parcel, slot: int, row: Row) -> Completion:
        def on_wait(waits: bool) -> None:
            if waits:  # so it is no suspect, and no sign of a stall
                del self._in_engine[parcel.lease, slot]
            else:
                self._engine.check()
                self._in_engine[parcel.lease, slot] = parcel

        call, written = self._conversations.call(parcel, row, on_wait), 0
        if row.begun:
            self._begun.add(parcel.lease)
        try:
            answer = await self._responder.respond(row, owner=parcel.owner, room_for=call.enter)
            written = answer.usage.completion_tokens // max(len(answer.raw), 1)
            return answer
        finally:
            call.leave(written)

    def _abandon(self, lease: Lease) -> None:
        if task := self._leased.pop(lease, None):
            task.cancel()

    async def _heartbeat(self) -> None:
        tokens, counted_at = self._engine.load.tokens, time.monotonic() - HEARTBEAT_SECONDS
        while True:
            load, now = self._engine.load, time.monotonic()
            rate, tokens, counted_at = (load.tokens - tokens) / (now - counted_at), load.tokens, now
            try:
                # With long rows, the KV cache fills before `max_num_seqs` is reached.
                running = self._engine.max_concurrency
                self._committer.enough = commit_size_for(running)
                info = replace(
                    self._info_when(running),
                    tokens_per_second=rate,
                    kv_cache_use=load.kv_cache_use,
                )
                spare = self._not_begun(running)
                for lost in await leases.renew(self._connection, list(self._leased), spare, info):
                    self._abandon(lost)
            except QueueRefused:
                raise
            except QueueUnavailable as error:
                log.warning("renewal_delayed", cause=str(error))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _info_when(self, running: int) -> ReplicaInfo:
        """What the queue must know of a replica whose engine runs so many sequences at once."""
        capacity = capacity_for(running) if self._engine.info.is_shared else self._info.capacity
        load = {"full_load": full_load_for(running), "concurrency": running}
        return replace(self._info, capacity=capacity, **load)

    def _not_begun(self, running: int) -> Counter[Lease]:
        """The leases whose rows all wait, with those rows. An engine starts rows in their order."""
        begun = (
            self._begun | self._direct | {lease for lease, _ in islice(self._in_engine, running)}
        )
        spare = Counter(lease for lease, _ in self._in_engine if lease not in begun)
        in_engine = {lease for lease, _ in self._in_engine}
        waiting = self._conversations.waiting.items()
        return spare + Counter({lease: rows for lease, rows in waiting if lease not in in_engine})

    async def _watch_engine(self) -> None:
        """Notice an engine that has died while idle, or that has rows and takes no steps."""
        steps, stall = -1, Stall()
        thread = ThreadPoolExecutor(1, "stalls")  # the shared ones can all be held by the storage
        while stall.seconds < self._stall_seconds:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            try:
                self._engine.check()
            except EngineDead as death:
                self.stop(str(death))
                return
            if self._in_engine and self._responder.steps == steps:
                await asyncio.wrap_future(thread.submit(stall.extend, HEARTBEAT_SECONDS))
            if not self._in_engine or self._responder.steps != steps:
                steps, stall = self._responder.steps, Stall()
        self.stop(f"the engine made {stall}")
