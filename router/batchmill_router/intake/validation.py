"""Turning uploaded files into batches, in the background of every API replica.

A ticket is leased, so another replica takes it over if this one dies. Its batch has the ticket's
id and is written under the lease's fence, so it is published once.
"""

import asyncio
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial

import structlog

from batchmill.config import seconds_in
from batchmill.protocol import (
    BatchSpec,
    InvalidInput,
    ParsedRow,
    QueueOptions,
    QueueUnavailable,
    QuotaExceeded,
)
from batchmill.store import (
    Connection,
    DamagedFile,
    InputFileError,
    QueueRefused,
    StagedBatch,
    batches,
    files,
    renewing,
    storage_in_use,
    tickets,
)
from batchmill.submit import Submission, overrides_of
from batchmill_router.intake.background import Turns
from batchmill_router.intake.reading import rows_of

# So that one huge file holds up no small one, and no owner's files hold up another's.
AT_ONCE, FOR_ONE_OWNER = 16, 2
LEASE_SECONDS = 15.0
POLL_SECONDS = 1.0
MAX_PROBLEMS = 100
MAX_TRIES = 5  # while Redis is full or the storage fails
# These say that the file is not what was meant. Any other bad row costs only that row.
FATAL_CODES = ("invalid_json_line", "duplicate_custom_id")

log = structlog.get_logger()


class Validator:
    def __init__(self, connection: Connection, turns: Turns, max_bytes: int | None = None) -> None:
        """`max_bytes` limits the rows that are made of one file."""
        self._max_bytes = max_bytes
        self._connection = connection
        self._turns = turns
        self._wanted = asyncio.Event()
        self._holding: dict[asyncio.Task[None], str] = {}  # with each one's owner

    async def wake(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        """Validate until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while lease := await self._next_lease():
                holding = tasks.create_task(self._hold(lease))
                self._holding[holding] = lease.owner
                holding.add_done_callback(self._make_room)

    def _make_room(self, ended: asyncio.Task[None]) -> None:
        del self._holding[ended]
        self._wanted.set()

    async def _next_lease(self) -> tickets.TicketLease:
        while True:
            self._wanted.clear()
            if len(self._holding) < AT_ONCE and (lease := await self._claim()):
                return lease
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._wanted.wait()

    async def _claim(self) -> tickets.TicketLease | None:
        busy = [owner for owner, n in Counter(self._holding.values()).items() if n >= FOR_ONE_OWNER]
        try:
            return await tickets.claim(self._connection, LEASE_SECONDS, busy)
        except QueueRefused:
            raise
        except QueueUnavailable:  # readiness reports it
            return None

    async def _hold(self, lease: tickets.TicketLease) -> None:
        renew = partial(tickets.renew, self._connection, lease, LEASE_SECONDS)
        try:
            # If the queue is away, the lease runs out, and the ticket is tried again.
            with renewing(renew, LEASE_SECONDS), suppress(QueueUnavailable):
                await tickets.settle(self._connection, lease, *await self._attempt(lease))
        except asyncio.CancelledError:
            with suppress(QueueUnavailable, TimeoutError):
                async with asyncio.timeout(2):
                    await tickets.renew(self._connection, lease, 0)
            raise

    async def _attempt(self, lease: tickets.TicketLease) -> tuple[list[InputFileError], int]:
        """Any problems, and how many tries they deserve."""
        fenced = self._connection.fenced(lease.batch, lease.token)
        try:
            return await submit(fenced, lease, self._turns, self._max_bytes), 1
        except (InvalidInput, QuotaExceeded, DamagedFile) as error:
            return [InputFileError(error.code or "invalid_file", str(error), error.param)], 1
        except QueueUnavailable as error:
            log.warning("validation_interrupted", batch=lease.batch, cause=str(error))
            return [InputFileError("queue_unavailable", str(error))], MAX_TRIES
        except Exception:
            log.exception("validation_failed", batch=lease.batch)
            return [InputFileError("server_error", "the service failed; its log has the cause")], 1


async def submit(
    connection: Connection, lease: tickets.TicketLease, turns: Turns, max_bytes: int | None = None
) -> list[InputFileError]:
    """Publish the ticket's batch, or return why its file cannot be one."""
    request, problems = lease.request, list[InputFileError]()

    limit = max_bytes or files.usual_limit(await storage_in_use(connection))
    size, grows = 0, bool(overrides_of(request).keys() - {"model"})  # they go into each row

    def watch(line: int, parsed: ParsedRow) -> None:
        nonlocal size
        if grows and (size := size + len(parsed.body)) > limit:
            raise InvalidInput(f"the file's rows come to over {limit:,} bytes; split it")
        if problem := problem_with(line, parsed, request.endpoint):
            problems.append(problem)

    # An earlier holder may have staged some rows, or have got as far as publishing.
    await batches.delete(connection, lease.batch, only="staged")
    if any(found.has_rows for found in await batches.describe(connection, [lease.batch])):
        return []
    deadline = seconds_in(request.completion_window)
    options = QueueOptions(owner=lease.owner, priority=request.priority, deadline=deadline)
    stage = partial(StagedBatch, connection, id=lease.batch)
    file = (lease.owner, request.input_file_id, request.name)
    async with (
        Submission(stage, BatchSpec(request, options), watch=watch) as submission,
        aclosing(rows_of(connection, turns, *file, request, limit)) as chunks,
    ):
        async for chunk in chunks:
            async with turns.of(lease.owner):
                await submission.add(chunk)
            if len(problems) >= MAX_PROBLEMS:
                break
        if not submission.rows:
            return [InputFileError("empty_file", "the file has no rows")]
        if not problems:
            await submission.publish()
    return problems[:MAX_PROBLEMS]


def problem_with(line: int, parsed: ParsedRow, endpoint: str) -> InputFileError | None:
    refusal = parsed.refusal
    if refusal and refusal.code in FATAL_CODES:
        return InputFileError(refusal.code, str(refusal), refusal.param, line)
    # A bad body fits no endpoint, so it says nothing of which one the line was meant for.
    if parsed.url == endpoint or (refusal and refusal.param != "url"):
        return None
    message = f"the line is for {parsed.url}, but the batch's `endpoint` is {endpoint}"
    return InputFileError("url_mismatch", message if parsed.url else str(refusal), "url", line)
