"""Has a hybrid model keep its state where neighbouring prompts part.

Such a model has one running state in place of a cache for each token. vLLM saves it only at the
end of a prompt, or of a block of some hundreds of tokens, so rows that share an instruction share
nothing. A warm-up, which is a sequence that ends just past the shared tokens, saves it there.

The rows do not wait for it here. vLLM holds a sequence back while the state that it needs is being
written, so it is enough that they are next in its queue.
"""

import asyncio
import bisect
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Struct

from batchmill_workers.engines.engine import Sampling

LEAST_SAVED = 128  # tokens; fewer are not worth a further sequence
# A full cache loses a saved state at any step. To ask again for one that is there costs a token.
REPEATED_AFTER = 16  # rows
_LULL_SECONDS = 0.02  # rows that are planned in threads come one at a time
_MOST_LULLS = 10
_MOST_GATHERED = 256


class Checkpoint(NamedTuple):
    first: int  # of the prompts that share it
    length: int
    end: int


def checkpoints_of(prompts: list[list[int]], unit: int) -> list[Checkpoint]:
    """Where neighbours part, in whole units. One comes before any that builds on it."""
    shared = [_shared(one, other, unit) for one, other in pairwise(prompts)]
    found, groups = [], [(0, len(prompts), 0)]
    while groups:
        start, end, saved = groups.pop()
        if end - start < 2:
            continue
        length = min(shared[start : end - 1])
        cuts = [start, *(at + 1 for at in range(start, end - 1) if shared[at] == length), end]
        if (len(cuts) - 2) * (length - saved) >= LEAST_SAVED:
            found.append(Checkpoint(start, saved := length, end))
        groups += [(first, last, saved) for first, last in pairwise(cuts)]
    return sorted(found)


def _shared(one: list[int], other: list[int], unit: int) -> int:
    """A prompt's last token is always computed."""
    ends = range(unit, min(len(one), len(other)), unit)
    return unit * bisect.bisect_left(ends, True, key=lambda end: one[:end] != other[:end])


def waves_of(count: int, checkpoints: list[Checkpoint], most: int) -> Iterator[range]:
    """Runs of prompts whose warm-ups go together. Each has `most` at most, or else one group."""
    start = last = 0
    for first in sorted({checkpoint.first for checkpoint in checkpoints} | {count}):
        if first - start > most and last > start:
            yield range(start, last)
            start = last
        last = first
    yield range(start, count)


class _Waiting(Struct):
    prompt: list[int]
    sampling: Sampling
    turn: "asyncio.Future[list[asyncio.Task[int]]]"


class WarmUps:
    def __init__(
        self,
        unit: int,
        warm_up: Callable[[list[int], Sampling], Coroutine[Any, Any, int]],
        concurrency: Callable[[], int],
    ) -> None:
        """`warm_up` runs a sequence, and returns how many of its prompt's tokens it computed."""
        self._unit = unit
        self._warm_up = warm_up
        self._concurrency = concurrency
        self._waiting: list[_Waiting] = []
        self._gathering: asyncio.Task[None] | None = None
        self._usual_steps: float | None = None  # for which a sequence keeps its seat

    async def turn(self, prompt: list[int], sampling: Sampling) -> list[asyncio.Task[int]]:
        """Returns when the sequence may go to the engine, with the warm-ups that it is first in."""
        is_apart = sampling.media or sampling.num_virtual_tokens or sampling.written
        if is_apart or sampling.urgent or sampling.prompt_logprobs is not None:
            return []
        waiting = _Waiting(prompt, sampling, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if len(self._waiting) >= _MOST_GATHERED:
            self._release()
        elif self._gathering is None:
            self._gathering = asyncio.create_task(self._gather())
        return await waiting.turn

    def ended(self, tokens: int) -> None:
        usual = self._usual_steps or tokens
        self._usual_steps = usual + (tokens - usual) / 64

    async def _gather(self) -> None:
        for _ in range(_MOST_LULLS):
            before = len(self._waiting)
            await asyncio.sleep(_LULL_SECONDS)
            if len(self._waiting) == before:
                break
        self._gathering = None
        self._release()

    def _release(self) -> None:
        """Tasks start, and waiters wake, in the order in which this makes and tells them."""
        by_cache: dict[tuple[str | None, str | None], list[_Waiting]] = defaultdict(list)
        for row in self._waiting:
            if not row.turn.cancelled():
                by_cache[row.sampling.cache_salt, row.sampling.adapter].append(row)
        self._waiting = []
        for rows in by_cache.values():
            self._send(rows)

    def _send(self, rows: list[_Waiting]) -> None:
        checkpoints = checkpoints_of([row.prompt for row in rows], self._unit)
        longest = {at: each for each in checkpoints for at in range(each.first, each.end)}
        for wave in waves_of(len(rows), checkpoints, self._wave_size(rows[0].sampling)):
            own: dict[int, list[asyncio.Task[int]]] = {at: [] for at in wave}
            for first, length, _ in checkpoints:
                if first in wave:
                    own[first].append(self._start(rows[first], length))
            for at in wave:
                its = longest.get(at)
                if its and at > its.first and (at - its.first) % REPEATED_AFTER == 0:
                    own[at].append(self._start(rows[at], its.length))
                rows[at].turn.set_result(own[at])

    def _wave_size(self, sampling: Sampling) -> int:
        """Each wave costs a step or two that is nearly empty, so a larger one is faster. But a
        saved state lasts only in the free part of the cache, which rows must not fill."""
        steps = min(self._usual_steps or sampling.max_tokens, sampling.max_tokens)
        return int(self._concurrency() / (steps + 1))

    def _start(self, row: _Waiting, length: int) -> asyncio.Task[int]:
        own = row.sampling
        sampling = Sampling(1, [], temperature=0, adapter=own.adapter, cache_salt=own.cache_salt)
        return asyncio.create_task(self._warm_up(row.prompt[: length + 1], sampling))
