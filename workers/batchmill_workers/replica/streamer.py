"""Writes a replica's streamed answers to Redis, all that have grown in one call."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import structlog

from batchmill.store import Connection, Lease, Write, Written, deltas, is_outage
from batchmill_workers.engines import NotQuick, quickly
from batchmill_workers.respond import LiveAnswer

INLINE_TOKENS = 2000  # below this, the trip to a thread costs more than the work

log = structlog.get_logger()

Unread = dict[Lease, tuple[LiveAnswer, dict[int, list[int]]]]


class Streamer:
    def __init__(self, connection: Connection, model: str, left: Callable[[Lease], None]) -> None:
        """`left` is told of each lease whose caller has gone."""
        self._connection = connection
        self._model = model
        self._left = left
        self._live: dict[Lease, LiveAnswer] = {}
        self._numbers: dict[Lease, int] = {}  # of the next writes
        self._grown: set[Lease] = set()
        self._writing: asyncio.Task[None] | None = None

    @contextmanager
    def streaming(self, lease: Lease) -> Iterator[LiveAnswer]:
        self._live[lease], self._numbers[lease] = LiveAnswer(partial(self._grew, lease)), 0
        try:
            yield self._live[lease]
        finally:
            self._live.pop(lease, None)
            del self._numbers[lease]

    def _grew(self, lease: Lease) -> None:
        self._grown.add(lease)
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        """It rests for as long as it has worked, so that more streams get larger deltas."""
        while self._grown:
            grown, self._grown, started = self._grown, set(), time.monotonic()
            unread = {x: (live, live.unread()) for x in grown if (live := self._live.get(x))}
            tokens = sum(len(ids) for _, choices in unread.values() for ids in choices.values())
            read = (
                _read(unread) if tokens < INLINE_TOKENS else await asyncio.to_thread(_read, unread)
            )
            worked = time.monotonic() - started
            writes = []
            for lease, (live, _) in unread.items():
                if lease not in read:
                    self._live.pop(lease, None)  # the rest comes with its result
                elif lease in self._numbers:
                    writes.append(Write(lease, self._numbers[lease], read[lease], live.used))
                    self._numbers[lease] += bool(read[lease].deltas)
            await self._send(writes)
            await asyncio.sleep(worked)

    async def _send(self, writes: list[Write]) -> None:
        """After a write that is lost, Redis takes no later one, so no text has a gap."""
        try:
            for lease in (
                await deltas.write(self._connection, self._model, writes) if writes else ()
            ):
                if lease in self._numbers:
                    self._left(lease)
        except Exception as error:
            log.warning("deltas_lost", cause=str(error), exc_info=not is_outage(error))


def _read(unread: Unread) -> dict[Lease, Written]:
    """An answer that is slow to read, or cannot be read, is left out."""
    read = {}
    for lease, (live, choices) in unread.items():
        try:
            read[lease] = quickly(partial(live.read, choices))
        except NotQuick:
            pass
        except Exception:
            log.exception("deltas_failed", batch=lease.batch)
    return read
