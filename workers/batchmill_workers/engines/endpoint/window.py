"""How many sequences a server is given at once: enough that it always has some to start.

A server says neither how many it can run nor who else uses it. But a sequence's first token shows
that it has left the queue. So as many may wait there as have started in the last two seconds.
While the server has room, that number doubles with each of its steps. Once it is full, it has about
two seconds of work in its queue, which is all that an urgent row or another client waits for.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

QUEUED_SECONDS = 2.0  # several of the longest steps, in which a GPU reads 16,384 tokens of prompts
MIN_QUEUED = 32
FIRST_GUESS = 1024  # of the sequences that it runs, which is vLLM's default on a large GPU


class RequestWindow:
    def __init__(self, most: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.open = 0  # sequences that the server has
        self._most, self._clock = most, clock
        self._queued = 0  # of those, the ones with no token yet
        self._starts = deque[float]()
        self._waiting = deque[asyncio.Future[None]]()
        self._size = min(FIRST_GUESS, most)

    @property
    def size(self) -> int:
        """How many it would take now. It shrinks only while some are kept waiting."""
        wanted = min(self.open - self._queued + self._allowance(), self._most)
        self._size = wanted if self._waiting else max(self._size, wanted)
        return self._size

    async def enter(self, urgent: bool = False) -> None:
        """In the order of arrival. Follow it with `leave`, and with `start` at the first token."""
        if urgent or (not self._waiting and self._has_room()):
            self._count_in()
            return
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave(has_started=False)
            raise

    def start(self) -> None:
        self._queued -= 1
        self._starts.append(self._clock())
        self._admit()

    def leave(self, has_started: bool) -> None:
        self.open -= 1
        self._queued -= not has_started
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._has_room():
            if not (turn := self._waiting.popleft()).done():
                self._count_in()
                turn.set_result(None)

    def _count_in(self) -> None:
        self.open += 1
        self._queued += 1

    def _has_room(self) -> bool:
        return self._queued < self._allowance() and self.open < self._most

    def _allowance(self) -> int:
        long_ago = self._clock() - QUEUED_SECONDS
        while self._starts and self._starts[0] < long_ago:
            self._starts.popleft()
        return MIN_QUEUED + len(self._starts)
