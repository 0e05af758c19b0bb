"""The router's job: keep each ready replica supplied with parcels, and keep the queue tidy."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import structlog
from msgspec.structs import replace

from batchmill.protocol import (
    BatchNotFound,
    ModelIdentity,
    QueueUnavailable,
    QuotaExceeded,
    record_for,
)
from batchmill.store import (
    MAX_SEATS,
    Connection,
    Parcel,
    QueueRefused,
    ReplicaInfo,
    ServiceInfo,
    claim_for,
    collect_due,
    delete_due,
    fleet,
    leases,
    retries,
)
from batchmill_router.dispatch.feeders import Feeder, Feeders

POLL_SECONDS = 0.5
# Spaces out the claims for one replica, so that a flood of single jobs travels in groups.
CLAIM_PAUSE_SECONDS = 0.01
SEND_SECONDS = 10
# Services that start together get this long to name their models before rows are refused.
GRACE_SECONDS = 20.0

log = structlog.get_logger()

Send = Callable[[ReplicaInfo, list[Parcel]], Awaitable[bool]]


class Dispatcher:
    def __init__(
        self,
        connection: Connection,
        service: ServiceInfo,
        send: Send,
        identify: Callable[[str], ModelIdentity],
        retention: Callable[[], float | None],
    ) -> None:
        """`identify` reads the files of the model that a name means. `retention` gives seconds."""
        self._connection = connection
        self._service = service
        self._send = send
        self._identify = identify
        self._identifying: set[str] = set()
        self._retention = retention
        self._feeders = Feeders(service.id)
        self._loaded = asyncio.Event()  # a replica that was loading has finished rows
        self._ended = asyncio.Event()  # a batch that fills a cache
        self.autoscaler_failure = ""

    async def run(self, has_standby: bool = False) -> None:
        """Dispatch until cancelled. If any part of that fails, so does this, with the cause."""
        farewell, seconds = self._service, fleet.ALIVE_SECONDS if has_standby else 0
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._connection.listen("wake", self._wake))
                tasks.create_task(_repeat(lambda: self._look(tasks), POLL_SECONDS, self._loaded))
                tasks.create_task(_repeat(self._sweep, 1))
                tasks.create_task(_repeat(self._delete_due, 1))
                tasks.create_task(_repeat(self._finish_retries, 1))
                tasks.create_task(_repeat(self._fill_caches, 1, self._ended))
                tasks.create_task(_repeat(lambda: self._take_questions(tasks), POLL_SECONDS))
                await asyncio.sleep(GRACE_SECONDS)
                await _repeat(self._refuse_unknown_names, 1)
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            log.error("dispatch_failed", cause=str(error), exc_info=error)
            farewell = replace(farewell, obstacle=f"the router has failed: {error}")
            seconds = fleet.ALIVE_SECONDS
            raise error from None
        finally:
            with suppress(QueueUnavailable, TimeoutError):
                async with asyncio.timeout(2):
                    await fleet.heartbeat(self._connection, farewell, seconds)

    def _wake(self, message: str) -> None:
        if message == "collect":
            self._ended.set()
        elif message in self._feeders.loading:
            self._loaded.set()
        elif not message.startswith("direct:"):
            self._feeders.wake(message)
        elif model := self._service.names.get(message.removeprefix("direct:")):
            self._feeders.wake_for_direct(model)

    async def _look(self, tasks: asyncio.TaskGroup) -> None:
        await fleet.heartbeat(self._connection, self._service)
        serving = await fleet.read(self._connection)
        self.autoscaler_failure = serving.autoscaler_failure(self._service.id)
        for new in self._feeders.update(serving.replicas):
            tasks.create_task(self._feed(new))
        if serving.backlog:
            self._feeders.poll()

    async def _feed(self, feeder: Feeder) -> None:
        while await feeder.wanted.wait() and not feeder.gone:
            feeder.wanted.clear()
            feeder.busy = True
            try:
                replica = feeder.replica
                claim = await claim_for(self._connection, self._service, replica, feeder.share)
                self._feeders.claimed(feeder, claim)
                if claim.parcels and not await self._delivered(replica, claim.parcels):
                    await leases.release(self._connection, [p.lease for p in claim.parcels])
                    await asyncio.sleep(POLL_SECONDS)
            except QueueRefused:
                raise
            except QueueUnavailable as error:
                log.warning("claim_failed", cause=str(error))
            feeder.busy = False
            await asyncio.sleep(CLAIM_PAUSE_SECONDS)

    async def _delivered(self, replica: ReplicaInfo, parcels: list[Parcel]) -> bool:
        try:
            async with asyncio.timeout(SEND_SECONDS):
                return await self._send(replica, parcels)
        except Exception as error:
            # If the parcels did arrive, releasing them voids their tokens, so nothing counts twice.
            log.warning("send_failed", replica=replica.id, cause=repr(error))
            return False

    async def _sweep(self) -> None:
        if expired := await leases.sweep(self._connection):
            log.warning("leases_expired", parcels=expired)

    async def _delete_due(self) -> None:
        await delete_due(self._connection, self._retention())

    async def _finish_retries(self) -> None:
        try:
            if batch := await retries.finish_abandoned(self._connection):
                log.warning("retry_taken_over", batch=batch)
        except QueueUnavailable:
            raise
        except (BatchNotFound, QuotaExceeded):
            pass
        except Exception:  # one batch's rows must not stop the others'
            log.exception("retry_failed")

    async def _fill_caches(self) -> None:
        try:
            await collect_due(self._connection)
        except QueueUnavailable:
            raise
        except Exception:  # as for retries
            log.exception("collecting_failed")

    async def _take_questions(self, tasks: asyncio.TaskGroup) -> None:
        for name, tokens in (await fleet.asked_identities(self._connection)).items():
            if name in self._service.names and name not in self._identifying:
                self._identifying.add(name)
                tasks.create_task(self._tell_identity(name, tokens))

    async def _tell_identity(self, name: str, tokens: list[str]) -> None:
        try:
            answer: ModelIdentity | str = await asyncio.to_thread(self._identify, name)
        except Exception as error:  # a model's files can be wrong in any way
            answer = f"no replica of it is up, and the router cannot read its files: {error}"
        with suppress(QueueUnavailable):  # then the question is still there
            await fleet.tell_identity(self._connection, tokens, answer)
        self._identifying.discard(name)

    async def _refuse_unknown_names(self) -> None:
        """Fail rows that were queued, before any service ran, for a name that none knows.

        A name that was served before keeps its rows, because its service may come back.
        """
        serving = await fleet.read(self._connection)
        for name in serving.never_served:
            refusal = fleet.refuse_model(name, serving.names)
            claim = partial(leases.claim, self._connection, [name], self._service.id, 4 * MAX_SEATS)
            while parcels := (await claim()).parcels:
                for parcel in parcels:
                    rows = await leases.rows_to_run(self._connection, name, parcel)
                    results = [
                        leases.PendingResult(
                            parcel.lease, slot, record_for(row, refusal, 0), row.earlier
                        )
                        for slot, row in rows.items()
                    ]
                    await leases.commit(self._connection, name, results)
                    if not await leases.seal(self._connection, parcel):
                        await leases.release(self._connection, [parcel.lease])


async def _repeat(
    step: Callable[[], Awaitable[None]], seconds: float, sooner: asyncio.Event | None = None
) -> None:
    sooner = sooner or asyncio.Event()
    while True:
        sooner.clear()
        try:
            await step()
        except QueueRefused:
            raise
        except QueueUnavailable as error:
            log.warning("queue_unavailable", cause=str(error))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await sooner.wait()
