"""A whole job's tokens, GPU time and flags, from a uniform sample of its rows."""

import math
import re
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

from msgspec import Struct

from batchmill.follow import Status
from batchmill.protocol import FAILED, FLAGS, EngineSpeed, InvalidInput, Result, ServiceError, Usage
from batchmill.quality.census import Census, Drawn
from batchmill.quality.ranges import Range, exactly, slope_of, total_of, wilson

SHARE, FEWEST_ROWS, MOST_ROWS = 0.02, 200, 5000  # of the usual sample
MAX_SAMPLE_ROWS = 100_000  # it is held in memory
# The allowance for how a full run's speed differs, if the sample filled the engine or did not.
FULL_ERROR, LIGHT_ERROR = 0.15, 0.5
STEADY_SECONDS = 1.0  # in a shorter sample, one pause of the machine weighs as much as the rows
SHARING_ERROR = 0.05  # the allowance for shared prefixes, which the engine's cache decides


class Estimate(Struct, frozen=True):
    """For the whole job, the sample included. Loading the model comes on top."""

    rows: int
    sampled: int
    reused: Range  # rows that the cache knew
    prompt_tokens: Range  # these two as in a batch's `usage`
    completion_tokens: Range
    computed_tokens: Range  # of both, those that no prefix, identical row or cache saves
    gpu_hours: Range
    seconds: Range
    replicas: int  # on which it takes that long
    cost: Range | None  # None without a price
    flags: dict[str, Range]  # the share of the rows that have each, or have `failed`
    first_error: str | None


class _Answered(Struct, frozen=True):
    row: Drawn
    usage: Usage
    choices: int
    flags: tuple[str, ...]
    shared: bool
    reused: bool

    @property
    def length(self) -> float:
        return self.usage.completion_tokens / max(self.choices, 1)


class Estimator:
    """Submit each of `samples()`, and `add` its results before the next."""

    def __init__(
        self,
        items: Iterable[object],
        overrides: dict[str, Any],
        sample: float | None = None,
        gpu_hour: float | None = None,
    ) -> None:
        """`sample` is a number of rows, or below 1 their share."""
        for name, given in (("sample", sample), ("gpu_hour", gpu_hour)):
            if given is not None and not (type(given) in (int, float) and 0 < given < math.inf):
                raise InvalidInput(f"`{name}` must be a number above 0, and not {given!r}")
        self._census = census = Census(items, overrides)
        if not census.rows:
            cause = f" that can run: {census.first_refusal}" if census.refused else ""
            raise InvalidInput(f"the input has no rows{cause}")
        wanted = sample or min(max(SHARE * census.rows, FEWEST_ROWS), MOST_ROWS)
        self._size = min(math.ceil(wanted * census.rows if wanted < 1 else wanted), census.rows)
        if self._size > MAX_SAMPLE_ROWS:
            raise InvalidInput(f"a sample has at most {MAX_SAMPLE_ROWS:,} rows")
        self._gpu_hour = gpu_hour
        self._drawn: list[Drawn] = []
        self._answers: list[_Answered] = []
        self._paid: set[int] = set()  # requests, which the cache knows only through this estimate
        self._statuses: list[Status] = []
        self._first_error = census.first_refusal

    @property
    def model(self) -> str:
        """That its sample ran on."""
        return next(iter(self._statuses[0].models), "")

    def samples(self) -> Iterator[Iterator[str]]:
        """The first pair goes alone, and pays for what an engine compiles at its first use.

        A last one makes up for rows that the cache knew, which say nothing of the others.
        """
        chance, size = Random(), max(self._size, 6)
        drawn = self._census.draw(size, chance)
        for self._drawn in filter(None, (drawn[:2], drawn[2:])):
            yield self._census.lines(self._drawn)
        if (new := sum(not each.reused for each in self._answers)) < size / 2:
            more = min(size * size // (new + 1) - size, 50 * size, MAX_SAMPLE_ROWS)
            if drawn := self._census.draw(more, chance):
                self._drawn = drawn
                yield self._census.lines(drawn)

    def begin(self, status: Status) -> None:
        """Takes that of the sample's batch, once it has ended."""
        if status.state != "completed":
            raise ServiceError(f"the sample's batch, {status.id}, is {status.state}")
        self._statuses.append(status)

    def add(self, result: Result) -> None:
        flags = (FAILED,) if result.error else result.flags
        row = self._drawn[result.line - 1]
        if not result.reused:
            self._paid.add(row.start)
        about = (len(result.choices), flags, result.shared, row.start not in self._paid)
        self._answers.append(_Answered(row, result.usage, *about))
        if result.error and not self._first_error:  # its line is the sample's
            self._first_error = re.sub(r"^line \d+: ", "", result.error.message)

    def estimate(self, replicas: int) -> Estimate:
        answers, rows = self._answers, self._census.rows
        if all(FAILED in each.flags for each in answers):
            raise InvalidInput(f"every row of the sample failed: {self._first_error}")
        once = any(each.shared for each in answers)
        computed, context = self._work(once)
        speed, steadiness = self._speed()
        run = self._total([not each.reused for each in answers], once)
        in_engine = computed * speed.token + context * speed.context
        busy = max(in_engine, run * speed.row, key=lambda its: its.value)
        busy = busy.widened(LIGHT_ERROR - (LIGHT_ERROR - FULL_ERROR) * speed.full * steadiness)
        # At the end, the longest answer runs on in an engine that is nearly empty.
        tail = speed.step * max((each.length for each in answers if not each.reused), default=0)
        seconds = busy * (1 / replicas) + Range(tail, 0, 2 * tail)
        gpu_hours = seconds * (replicas * speed.gpus / 3600)
        paid = (3600 * s.cost / s.gpu_seconds for s in self._statuses if s.cost and s.gpu_seconds)
        price = self._gpu_hour or next(paid, None)
        return Estimate(
            rows=rows + self._census.refused,
            sampled=len(answers),
            reused=self._share(sum(each.reused for each in answers)) * rows,
            prompt_tokens=self._total([each.usage.prompt_tokens for each in answers]),
            completion_tokens=self._total([each.usage.completion_tokens for each in answers]),
            computed_tokens=computed.widened(SHARING_ERROR),
            gpu_hours=gpu_hours,
            seconds=seconds,
            replicas=replicas,
            cost=gpu_hours * price if price else None,
            flags={flag: self._flagged(flag) for flag in (*FLAGS, FAILED)},
            first_error=self._first_error or None,
        )

    def _work(self, once: bool) -> tuple[Range, Range]:
        """The tokens that a full run computes, and the sum of the contexts of those written."""
        answers = self._answers
        # A row computes less of its prompt among all its neighbours than it did in the sample.
        ran = [x for x in answers if x.usage.prompt_tokens and not (x.reused or x.shared)]
        places, rows = [each.row.place for each in ran], [each.row for each in ran]
        unshared = dict(zip(places, self._census.unshared_among(rows), strict=True))
        read = [each.usage.prompt_tokens - each.usage.cached_tokens for each in ran]
        per_byte = slope_of(list(unshared.values()), read, 0)
        firsts = {each.row.start: each for each in ran}
        computed, context = [], []
        for each in answers:
            its = firsts.get(each.row.start, each) if each.shared else each
            if each.reused or its.row.place not in unshared:
                computed.append(0.0)
                context.append(0.0)
                continue
            usage, more = its.usage, _unshared_in_full(each.row, once) - unshared[its.row.place]
            computed.append(usage.computed_tokens + per_byte * more)
            context.append(usage.completion_tokens * (usage.prompt_tokens + its.length / 2))
        return self._total(computed, once), self._total(context, once)

    def _total(self, values: list[Any], once: bool = False) -> Range:
        """With `once`, identical rows divide one value among them."""
        rows = [each.row for each in self._answers]
        weights = [1 / row.copies if once else 1 for row in rows]
        cap = math.ceil(4 * max(each.length for each in self._answers))  # beyond what was seen
        known = [
            (1, row.size, most := min(row.most, cap), most * most, _unshared_in_full(row, once))
            for row in rows
        ]

        def weighted(some: Iterable[float]) -> list[float]:
            return [value * weight for value, weight in zip(some, weights, strict=True)]

        columns = map(weighted, zip(*known, strict=True))
        predictors = list(zip(columns, self._census.sums(once, cap), strict=True))
        pairs = [row.place // 2 for row in rows]
        return total_of(weighted(values), pairs, self._census.rows, predictors)

    def _speed(self) -> tuple[EngineSpeed, float]:
        """Also gives, from 0 to 1, how near it came to being timed for long enough.

        An engine that does not tell of its steps is taken to have been full, in some doubt.
        """
        status = max(self._statuses, key=_computed_in)
        plain = EngineSpeed(status.gpu_seconds / max(_computed_in(status), 1), full=0)
        speed = status.speed or plain
        return speed, min(status.gpu_seconds / speed.gpus / STEADY_SECONDS, 1)

    def _share(self, count: int) -> Range:
        """Neighbours may be alike, so a pair counts as one row."""
        size = len(self._answers)
        left = 1 - size / self._census.rows
        return wilson(count / size, size / 2 / left) if left else exactly(count / size)

    def _flagged(self, flag: str) -> Range:
        rows, refused = self._census.rows, self._census.refused
        found = self._share(sum(flag in each.flags for each in self._answers)) * rows
        return (found + exactly(refused if flag == FAILED else 0)) * (1 / (rows + refused))


def _computed_in(status: Status) -> int:
    return (status.usage - status.shared_usage).computed_tokens


def _unshared_in_full(row: Drawn, once: bool) -> int:
    return row.unshared if once or row.place == row.start else row.tail
