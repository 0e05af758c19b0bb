"""Fetches sealed parcels before they are asked for."""

import asyncio
from collections import deque
from collections.abc import Coroutine, Iterator
from contextlib import aclosing
from itertools import islice
from typing import Any, TypeVar

from batchmill.store import PARCELS_PER_READ, FetchedParcel, ParcelSource

AHEAD_BYTES = 16 << 20  # of the parcels, and of the pages, that are read before they are asked for

T = TypeVar("T")


def started(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Its failure is not logged if the stream is closed before it is awaited."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


class Prefetcher:
    """The parcels wait as they are stored, which is far smaller than unpacked."""

    def __init__(self, source: ParcelSource) -> None:
        self._source = source
        self._fetches: deque[tuple[list[int], asyncio.Task[list[FetchedParcel]]]] = deque()
        self._fetched: deque[FetchedParcel] = deque()
        self._last_bytes = 0

    async def take(self, listed: Iterator[int], ahead: int) -> list[FetchedParcel]:
        """The next few, or none once all that are listed are given or in the `ahead` fetches."""
        while not self._fetched:
            if len(self._fetches) > min(ahead, AHEAD_BYTES // (self._last_bytes + 1)):
                numbers, fetch = self._fetches.popleft()
                self._fetched += await fetch
                self._last_bytes = sum([each.size for each in self._fetched])
                if left := numbers[len(self._fetched) :]:
                    self._fetches.appendleft((left, started(self._first_of(left))))
            elif numbers := list(islice(listed, self._source.parcels_per_fetch)):
                self._fetches.append((numbers, started(self._first_of(numbers))))
            else:
                break
        return [self._fetched.popleft() for _ in range(min(len(self._fetched), PARCELS_PER_READ))]

    def close(self) -> None:
        for _, fetch in self._fetches:
            fetch.cancel()

    async def _first_of(self, numbers: list[int]) -> list[FetchedParcel]:
        """As many of these parcels as one reply holds."""
        async with aclosing(self._source.fetch(numbers, False, {})) as replies:
            return await anext(replies)
