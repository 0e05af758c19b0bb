"""A batch that takes calls as a program makes them. `programs/` is built on this alone."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from batchmill.client.conversation import Conversation, Requests
from batchmill.protocol import BatchmillError, BatchSpec, InvalidInput, Progress, Row, RowError
from batchmill.store import fleet
from batchmill.submit import checked_overrides
from batchmill.transport import CallExchange, Transport

# More rows begin while fewer than this have their first call still ahead of a replica. That keeps
# replicas supplied between two messages; the replicas decide how many run.
STOCK_ROWS = 1024
# These bound a program's memory where a tool or a second model is the slow part.
MAX_OPEN_ROWS = 16_384
MAX_OPEN_BYTES = 128 << 20
FIRST_ROWS, FIRST_SECONDS = 64, 0.05  # so many begin before the size of a call is known
CHECK_SECONDS = 1.0
CANCEL_SECONDS = 5


class OpenBatch:
    """Use `AsyncClient.open_batch`."""

    def __init__(
        self, id: str, cache: str | None, exchange: CallExchange, requests: Requests
    ) -> None:
        self.id = id
        self.cache = cache
        self._exchange = exchange
        self._requests = requests
        self._rows = 0
        self._changed = asyncio.Event()

    def __repr__(self) -> str:
        return f"OpenBatch({self.id!r})"

    @property
    def progress(self) -> Progress:
        counts = self._requests.counts
        return Progress(
            max(self._rows, counts.begun), counts.begun, counts.succeeded, counts.failed
        )

    @property
    def calls(self) -> int:
        """How many have been answered."""
        return self._requests.counts.answered

    @property
    def stopped(self) -> RowError | None:
        """The error of every further call, once the batch has been cancelled or has expired."""
        return self._exchange.stopped

    def expect(self, rows: int) -> None:
        """Say how many rows there are in all, for progress and for the autoscaler."""
        self._rows = rows

    async def room(self) -> int:
        """Wait until more conversations should begin, and return how many."""
        while (rows := self._room()) <= 0:
            self._changed.clear()
            await self._changed.wait()
        return rows

    def conversation(self, key: bytes, *, line: int = 0, file: str = "") -> Conversation:
        """Begin one row's calls. Its `key` tells it from every other row, the same in each run."""
        return Conversation(self._requests, key, line, file)

    def _room(self) -> int:
        counts, exchange = self._requests.counts, self._exchange
        if self.stopped:
            return STOCK_ROWS
        if counts.without_call + exchange.first_waiting >= STOCK_ROWS:
            return 0
        open_rows = counts.begun - counts.succeeded - counts.failed
        if not counts.made:  # twice as many each time, if they start with something else
            is_due = time.monotonic() > counts.began_at + FIRST_SECONDS
            return min(max(counts.begun, FIRST_ROWS), STOCK_ROWS) * is_due
        fitting = (MAX_OPEN_BYTES - exchange.bytes) * counts.made // counts.bytes
        return max(
            min(STOCK_ROWS, MAX_OPEN_ROWS - open_rows, fitting - counts.without_call), not open_rows
        )

    async def _keep_exchanging(self, check: Callable[[], None], leaving: asyncio.Event) -> None:
        exchange, checked_at = self._exchange, time.monotonic()
        while not (leaving.is_set() and exchange.is_idle):
            await exchange.pause()
            await exchange.step(self.progress)
            self._changed.set()
            if time.monotonic() > checked_at + CHECK_SECONDS:
                check()
                checked_at = time.monotonic()
        await exchange.step(self.progress, close=True)


@asynccontextmanager
async def opened(
    transport: Transport,
    spec: BatchSpec,
    check_row: Callable[[Row], object],
    check_service: Callable[[], None],
) -> AsyncIterator[OpenBatch]:
    """A failure of the queue cancels the block, so that no program takes it for a row's error."""
    options, dedupe = spec.queue, spec.rows.dedupe
    if options.key is not None:
        raise InvalidInput("an open batch has no `key`; with a `cache`, no call is made twice")
    defaults: Mapping[str, Any] = checked_overrides(spec.rows.overrides, spec.rows.model)
    staging = transport.stage(options)
    opening = await staging.open()
    fleet.check_model(defaults.get("model"), opening.names)
    id, send = await transport.open_batch(options)
    try:
        exchange = CallExchange(send, transport.parcels(id), opening.max_rows, dedupe, check_row)
        async with asyncio.TaskGroup() as tasks:
            requests = Requests(exchange, opening.names, defaults, dedupe, check_row)
            batch, leaving = OpenBatch(id, options.cache, exchange, requests), asyncio.Event()
            tasks.create_task(batch._keep_exchanging(check_service, leaving))
            if staging.cache:
                await requests.use_cache(staging.cache, tasks)
            yield batch
            leaving.set()
    except BaseException as error:
        await _cancel(transport.cancel(id))
        if isinstance(error, BaseExceptionGroup):
            raise error.exceptions[0] from error.exceptions[0].__cause__
        raise


async def _cancel(cancelling: Awaitable[None]) -> None:
    with suppress(BatchmillError, TimeoutError):  # then it is set aside for its silence
        async with asyncio.timeout(CANCEL_SECONDS):
            await cancelling
