"""Writes a replica's results to Redis in groups, since a call costs as much as ten rows in it."""

import asyncio
from contextlib import suppress
from itertools import islice

import structlog

from batchmill.store import Connection, PendingResult, is_outage, leases

# A longer wait makes fewer calls, and a crash then repeats more rows.
GATHER_SECONDS = 3.0
HURRIED_SECONDS = 0.01  # so that a flood of single jobs still travels in groups
GROUP_ROWS = 256
GROUP_BYTES = 8 << 20
WAITING_GROUPS = 4  # beyond so many, results that can wait are not made yet
KEPT_BYTES = 16 << 10  # a larger record does not stay in memory until its parcel is sealed

Write = asyncio.Future[bytes | None]  # it gives what `leases.seal` takes
Group = dict[Write, PendingResult]

log = structlog.get_logger()


class Committer:
    def __init__(self, connection: Connection, model: str, full_load: int, enough: int) -> None:
        """A group goes without waiting once it has `enough` seats."""
        self._connection = connection
        self._model = model
        self._full_load = full_load
        self.enough = enough
        self._unwritten: Group = {}
        self._seats = self._bytes = 0  # gathered since the last write
        self._unwritten_bytes = 0
        self._hurried = asyncio.Event()
        self._wrote = asyncio.Event()
        self._next_for_room = asyncio.Lock()
        self._writing: asyncio.Task[None] | None = None

    def commit(self, pending: PendingResult, seats: int) -> Write:
        """Return a future for the write. The write goes ahead even if that is cancelled.

        An outage only delays it. Any other failure goes to the results of the lease at fault.
        """
        written = asyncio.get_running_loop().create_future()
        self._unwritten[written] = pending
        self._seats += seats
        self._bytes += len(pending.packed)
        self._unwritten_bytes += len(pending.packed)
        if self._seats >= self.enough or self._bytes >= GROUP_BYTES:
            self.hurry()
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write())
        return written

    async def room(self) -> None:
        """Wait until few results are unwritten. It is for those whose number no seats limit."""
        async with self._next_for_room:
            while (
                len(self._unwritten) >= WAITING_GROUPS * GROUP_ROWS
                or self._unwritten_bytes >= WAITING_GROUPS * GROUP_BYTES
            ):
                self._wrote.clear()
                await self._wrote.wait()

    def hurry(self) -> None:
        if self._unwritten:
            self._hurried.set()

    async def flush(self) -> None:
        self.hurry()
        if self._writing:
            await self._writing

    async def _write(self) -> None:
        while self._unwritten:
            if len(self._unwritten) < GROUP_ROWS:
                with suppress(TimeoutError):
                    async with asyncio.timeout(GATHER_SECONDS):
                        await self._hurried.wait()
                await asyncio.sleep(HURRIED_SECONDS)
            group = self._next_group()
            if len(group) == len(self._unwritten):
                self._hurried.clear()
                self._seats = self._bytes = 0
            await self._send(group)
        self._hurried.clear()

    def _next_group(self) -> Group:
        group: Group = {}
        size = 0
        for written, pending in islice(self._unwritten.items(), GROUP_ROWS):
            size += len(pending.packed)
            if group and size > GROUP_BYTES:
                break
            group[written] = pending
        return group

    async def _send(self, group: Group) -> None:
        failure, is_stored = None, False
        try:
            results = list(group.values())
            is_stored = await leases.commit(self._connection, self._model, results, self._full_load)
        except Exception as error:
            if is_outage(error):
                log.warning("commit_delayed", rows=len(self._unwritten), cause=str(error))
                await asyncio.sleep(1)
                return
            failure = error
        if failure and len(held := {pending.lease for pending in group.values()}) > 1:
            for lease in held:
                await self._send({w: each for w, each in group.items() if each.lease == lease})
            return
        self._wrote.set()
        for written in group:
            packed = self._unwritten.pop(written).packed
            self._unwritten_bytes -= len(packed)
            if written.done():
                continue
            if failure:
                written.set_exception(failure)
            else:
                written.set_result(packed if is_stored and len(packed) <= KEPT_BYTES else None)
