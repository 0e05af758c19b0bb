"""The facets of ended batches that have no index: the oldest stored ones, and damaged ones."""

import asyncio
from collections import Counter
from functools import partial

from batchmill.follow import count_by_reading
from batchmill.store import BatchState
from batchmill_router.intake.background import Background

REMEMBERED = 64
PATIENCE_SECONDS = 1


class Recounts:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._counting: dict[tuple[str, int | None], asyncio.Task[Counter[str]]] = {}

    async def of(self, batch: BatchState) -> Counter[str] | None:
        """None while it is still being read, which goes on for the next to ask."""
        key, background = (batch.id, batch.finished), self._background
        if key not in self._counting:
            if len(self._counting) == REMEMBERED:
                self._counting.pop(next(iter(self._counting))).cancel()
            turn = partial(background.turns.of, batch.owner)
            work = count_by_reading(background.connection, batch.id, turn)
            self._counting[key] = asyncio.create_task(background.run(work))
        await asyncio.wait([counting := self._counting[key]], timeout=PATIENCE_SECONDS)
        if not counting.done() or counting.cancelled():
            return None
        if counting.exception():
            self._counting.pop(key, None)
        return counting.result()
