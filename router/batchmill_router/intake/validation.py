"""Turning uploaded files into batches, in the background of every API replica.

A ticket is leased, so another replica takes it over if this one dies. Its batch has the ticket's
id and is written under the lease's fence, so it is published once.
"""

import asyncio
from collections import Counter
from contextlib import aclosing, suppress
from typing import Any

import structlog

from batchmill.config import seconds_in
from batchmill.protocol import (
    InvalidInput,
    QueueOptions,
    QueueUnavailable,
    QuotaExceeded,
    ServiceError,
)
from batchmill.store import (
    Connection,
    DamagedFile,
    InputFileError,
    PackedStep,
    QueueRefused,
    StagedBatch,
    batches,
    files,
    storage_in_use,
    tickets,
)
from batchmill_router.intake.children import FOR_ALL, FOR_ONE_OWNER, Children
from batchmill_router.intake.reading import LastStep, Reading, read

LEASE_SECONDS = 15.0
POLL_SECONDS = 1.0  # also how long the work on a cancelled batch can go on
MAX_TRIES = 5  # while Redis is full or the storage fails

log = structlog.get_logger()


class Validator:
    def __init__(
        self, connection: Connection, children: Children, max_bytes: int | None = None
    ) -> None:
        """`max_bytes` limits the rows that are made of one file."""
        self._max_bytes = max_bytes
        self._connection = connection
        self._children = children
        self._wanted = asyncio.Event()
        self._holding: list[str] = []  # the owner of each ticket

    async def wake(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        """Validate until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wanted.clear()
                if len(self._holding) < FOR_ALL and (lease := await self._claim()):
                    self._holding.append(lease.owner)
                    tasks.create_task(self._hold(lease))
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._wanted.wait()

    async def _claim(self) -> tickets.TicketLease | None:
        most = FOR_ONE_OWNER["validate"]
        busy = [owner for owner, n in Counter(self._holding).items() if n >= most]
        try:
            return await tickets.claim(self._connection, LEASE_SECONDS, busy)
        except QueueRefused:
            raise
        except QueueUnavailable:  # readiness reports it
            return None

    async def _hold(self, lease: tickets.TicketLease) -> None:
        attempt = asyncio.create_task(self._attempt(lease))
        try:
            if await self._keep(lease, attempt):
                # If the queue is away, the lease runs out, and the ticket is tried again.
                with suppress(QueueUnavailable):
                    await tickets.settle(self._connection, lease, *attempt.result())
        except asyncio.CancelledError:
            with suppress(QueueUnavailable, TimeoutError):
                async with asyncio.timeout(2):
                    await tickets.renew(self._connection, lease, 0)
            raise
        finally:
            attempt.cancel()
            await asyncio.wait([attempt])
        self._holding.remove(lease.owner)
        self._wanted.set()

    async def _keep(self, lease: tickets.TicketLease, attempt: asyncio.Task[Any]) -> bool:
        """Renew the lease until the attempt ends. False if it is lost first, as by a cancel."""
        while not (await asyncio.wait([attempt], timeout=POLL_SECONDS))[0]:
            with suppress(QueueUnavailable):
                if not await tickets.renew(self._connection, lease, LEASE_SECONDS):
                    return False
        return True

    async def _attempt(self, lease: tickets.TicketLease) -> tuple[list[InputFileError], int]:
        """Any problems, and how many tries they deserve."""
        fenced = self._connection.fenced(lease.batch, lease.token)
        try:
            return await submit(fenced, lease, self._children, self._max_bytes), 1
        except (InvalidInput, QuotaExceeded, DamagedFile) as error:
            return [InputFileError(error.code or "invalid_file", str(error), error.param)], 1
        except ServiceError as error:  # of its cache's model
            return [InputFileError("server_error", str(error), "cache")], MAX_TRIES
        except QueueUnavailable as error:
            log.warning("validation_interrupted", batch=lease.batch, cause=str(error))
            return [InputFileError("queue_unavailable", str(error))], MAX_TRIES
        except Exception:
            log.exception("validation_failed", batch=lease.batch)
            return [InputFileError("server_error", "the service failed; its log has the cause")], 1


async def submit(
    connection: Connection,
    lease: tickets.TicketLease,
    children: Children,
    max_bytes: int | None = None,
) -> list[InputFileError]:
    """Publish the ticket's batch, or return why its file cannot be one."""
    # An earlier holder may have staged some rows, or have got as far as publishing.
    await batches.delete(connection, lease.batch, only="staged")
    if any(found.has_rows for found in await batches.describe(connection, [lease.batch])):
        return []
    request, deadline = lease.request, seconds_in(lease.request.completion_window)
    options = QueueOptions(
        owner=lease.owner, priority=request.priority, deadline=deadline, cache=request.cache
    )
    staged = StagedBatch(connection, options, id=lease.batch)
    limit = max_bytes or files.usual_limit(await storage_in_use(connection))
    reading = Reading(request.name, request, limit, options, await staged.open())
    steps = read(connection, children, lease.owner, request.input_file_id, reading)
    try:
        async with aclosing(steps):
            async for step in steps:
                if isinstance(step, PackedStep):
                    await staged.put(step)
                elif isinstance(step, LastStep):
                    await staged.publish_parcels(step.count, step.digest, step.labels)
                else:
                    return list(step)
    finally:
        with suppress(QueueUnavailable):  # then it expires by itself
            await staged.discard()  # unless it was published
    return []
