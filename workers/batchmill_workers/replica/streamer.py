"""Tells Redis how a replica's direct answers are getting on: their text, and their tokens."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import structlog

from batchmill.store import Connection, Lease, Write, Written, deltas, is_outage
from batchmill_workers.limits import NotQuick, quickly
from batchmill_workers.respond import LiveAnswer

INLINE_TOKENS = 2000  # below this, the trip to a thread costs more than the work
# Reading an answer takes longer as it grows. Each then rests, so that all of them together take at
# most this share of the time, and more or longer streams get larger deltas.
CPU_SHARE = 0.25
COUNT_SECONDS = 1.0  # between the counts of an answer that is not streamed

log = structlog.get_logger()


class Streamer:
    def __init__(self, connection: Connection, model: str, left: Callable[[Lease], None]) -> None:
        """`left` is told of each lease whose caller has gone."""
        self._connection = connection
        self._model = model
        self._left = left
        self._open: set[Lease] = set()
        self._unsent: list[Write] = []
        self._sending: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "streaming")

    @contextmanager
    def following(self, lease: Lease, streamed: bool) -> Iterator[LiveAnswer]:
        grown = asyncio.Event()
        live = LiveAnswer(grown.set)
        reading = asyncio.create_task(self._follow(lease, live, grown, streamed))
        self._open.add(lease)
        try:
            yield live
        finally:
            self._open.remove(lease)
            reading.cancel()

    async def _follow(
        self, lease: Lease, live: LiveAnswer, grown: asyncio.Event, streamed: bool
    ) -> None:
        number = 0
        while await grown.wait():
            grown.clear()
            written, seconds = await self._read(live) if streamed else (None, 0)
            streamed = written is not None  # if it cannot be read, the rest comes with its result
            self._unsent.append(Write(lease, number, written or Written([]), live.used))
            number += bool(written and written.deltas)
            if self._sending is None or self._sending.done():
                self._sending = asyncio.create_task(self._send())
            rest = seconds * len(self._open) / CPU_SHARE
            await asyncio.sleep(rest if streamed else COUNT_SECONDS)

    async def _read(self, live: LiveAnswer) -> tuple[Written | None, float]:
        choices = live.unread()
        if sum(map(len, choices.values())) < INLINE_TOKENS:
            return _timed_read(live, choices)
        return await asyncio.wrap_future(self._thread.submit(_timed_read, live, choices))

    async def _send(self) -> None:
        """After a write that is lost, Redis takes no later one, so no text has a gap."""
        while self._unsent:
            writes, self._unsent = self._unsent, []
            try:
                for lease in self._open.intersection(
                    await deltas.write(self._connection, self._model, writes)
                ):
                    self._left(lease)
            except Exception as error:
                log.warning("deltas_lost", cause=str(error), exc_info=not is_outage(error))


def _timed_read(live: LiveAnswer, choices: dict[int, list[int]]) -> tuple[Written | None, float]:
    started = time.thread_time()
    try:
        return quickly(partial(live.read, choices)), time.thread_time() - started
    except NotQuick:
        pass
    except Exception:
        log.exception("deltas_failed")
    return None, 0
