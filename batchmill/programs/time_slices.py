"""Keeping the event loop alive under a program that blocks it."""

import asyncio
import time

# The loop runs every row that is ready before it looks at anything else. If a thousand block for
# a second each, an interrupt and the queue would wait for them all.
SLICE_SECONDS = 0.25


class TimeSlices:
    def __init__(self) -> None:
        self._began_at: float | None = None

    async def wait(self) -> None:
        """Until a pass of the loop in which rows have not yet had their time."""
        while self._is_used_up():  # noqa: ASYNC110 (it looks once in each pass)
            await asyncio.sleep(0)
        if self._began_at is None:
            self._began_at = time.monotonic()
            asyncio.get_running_loop().call_soon(self._end)

    def _is_used_up(self) -> bool:
        return self._began_at is not None and time.monotonic() - self._began_at >= SLICE_SECONDS

    def _end(self) -> None:
        self._began_at = None
