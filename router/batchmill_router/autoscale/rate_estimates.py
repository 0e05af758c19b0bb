"""Learns a model's throughput, load time and arrival rate from successive snapshots."""

import math

from msgspec import Struct
from msgspec.structs import replace

from batchmill.store import ModelSpeed

# Snapshots further apart than this have an outage between them, and say nothing about rates.
GAP_SECONDS = 15
MIN_SAMPLE_SECONDS = 10
SLOW_SAMPLE_SECONDS = 120
# A longer wait for a replica was for a free GPU, and would make every batch look too small.
MAX_LOAD_SECONDS = 1200
# Rows count as a stream at the lowest rate of this many windows, so one large batch is no stream.
ARRIVAL_WINDOWS = 3
ARRIVAL_WINDOW_SECONDS = 20


class ModelSnapshot(Struct, frozen=True):
    """One model at one moment."""

    backlog: int = 0  # rows without a result, those in replicas included
    done: int = 0  # rows finished so far, by any service
    target: int = 0  # replicas that Serve has been asked for
    ready: int = 0
    loading: int = 0  # replicas that have their GPUs, and are not ready yet
    ready_elsewhere: int = 0  # in other services on this queue
    capacity: int | None = None  # of a ready replica
    failing: bool = False  # none is ready, and as many loads have lately failed as are wanted
    failed: frozenset[str] = frozenset()  # the replicas whose loads have lately failed


class RowCount(Struct, frozen=True):
    rows: float = 0
    seconds: float = 0


class Estimates(Struct, frozen=True):
    at: float
    snapshot: ModelSnapshot
    speed: ModelSpeed
    asked_at: float | None = None  # when the replicas that are still to come were asked for
    timing: bool = False  # whether the next of them to be ready shows the load time
    sample: RowCount = RowCount()  # rows of one replica, while the backlog filled them all
    window: RowCount = RowCount()  # rows that have arrived
    arrival_rates: tuple[float, ...] = (0.0,) * ARRIVAL_WINDOWS  # of the latest windows

    @property
    def arrivals(self) -> float:
        """Rows a second that keep coming."""
        return min(self.arrival_rates)


def estimate(before: Estimates, snapshot: ModelSnapshot, now: float) -> Estimates:
    speed = replace(before.speed, capacity=snapshot.capacity or before.speed.capacity)
    after = replace(before, at=now, snapshot=snapshot, speed=speed)
    if now - before.at > GAP_SECONDS or snapshot.done < before.snapshot.done:
        return replace(after, timing=False, sample=RowCount(), window=RowCount())
    for learn in (_load_time, _throughput, _arrivals):
        after = learn(before, after)
    return after


def _load_time(before: Estimates, after: Estimates) -> Estimates:
    was, snapshot = before.snapshot, after.snapshot
    if before.timing and before.asked_at is not None and snapshot.ready > was.ready:
        took = min(after.at - before.asked_at, MAX_LOAD_SECONDS)
        speed = replace(after.speed, load_seconds=_blend(after.speed.load_seconds, took))
        after = replace(after, speed=speed, timing=False)
    if snapshot.ready >= snapshot.target:
        return replace(after, asked_at=None, timing=False)
    if before.asked_at is None:
        return replace(after, asked_at=before.at, timing=snapshot.target > was.target)
    return replace(after, timing=after.timing and not snapshot.failing)


def _throughput(before: Estimates, after: Estimates) -> Estimates:
    was, snapshot, capacity = before.snapshot, after.snapshot, after.speed.capacity
    replicas = was.ready + was.ready_elsewhere
    if not capacity or not was.ready or min(was.backlog, snapshot.backlog) < replicas * capacity:
        return after
    rows = before.sample.rows + (snapshot.done - was.done) / replicas
    seconds = before.sample.seconds + after.at - before.at
    # Rows that start together end together, so a count means little until all it held are done.
    rate, sample = after.speed.rows_per_second, RowCount(rows, seconds)
    if rows >= capacity and seconds >= MIN_SAMPLE_SECONDS:
        rate, sample = _blend(rate, rows / seconds), RowCount()
    elif seconds >= SLOW_SAMPLE_SECONDS:  # it can be no faster than if they all ended now
        rate = min(rate or math.inf, capacity / seconds)
    return replace(after, speed=replace(after.speed, rows_per_second=rate), sample=sample)


def _arrivals(before: Estimates, after: Estimates) -> Estimates:
    was, snapshot = before.snapshot, after.snapshot
    rows = before.window.rows + snapshot.backlog + snapshot.done - was.backlog - was.done
    seconds = before.window.seconds + after.at - before.at
    if seconds < ARRIVAL_WINDOW_SECONDS:
        return replace(after, window=RowCount(rows, seconds))
    rates = (*before.arrival_rates[1:], max(rows, 0) / seconds)
    return replace(after, window=RowCount(), arrival_rates=rates)


def _blend(old: float | None, new: float) -> float:
    return new if old is None else (old + new) / 2
