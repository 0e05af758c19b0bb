"""Progress on standard error: a bar on a terminal, and log lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import structlog
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from batchmill.cli.reports import rate_text, reuse_text, summary, visible
from batchmill.client import Batch
from batchmill.follow import USER_PAUSE, Status
from batchmill.outputs import is_stream
from batchmill.protocol import BatchmillError, Refusals, Usage

REFRESH_SECONDS = 0.5
LOG_SECONDS = 30

log = structlog.get_logger()

T = TypeVar("T")


class Paused(BatchmillError):
    pass


def _bar(is_shown: bool = True) -> Progress:
    return Progress(
        SpinnerColumn(),
        BarColumn(bar_width=24),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (is_shown and sys.stderr.isatty()),
    )


@contextmanager
def counting(label: str, is_shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function that adds to a count on show."""
    with _bar(is_shown) as bar:
        task = bar.add_task(label, total=None)
        count, shown = 0, time.monotonic()

        def add(more: int) -> None:
            nonlocal count, shown
            count += more
            if time.monotonic() - shown > REFRESH_SECONDS:
                shown = time.monotonic()
                bar.update(task, description=f"{label}: {count:,}")

        yield add


def counted(items: Iterable[T], label: str) -> Iterator[T]:
    """Pass items through while showing how many have gone by."""
    with counting(label) as add:
        for item in items:
            yield item
            add(1)


def write(batch: Batch, path: Path, label: str = "writing", **options: Any) -> None:
    """`options` are those of `Batch.write`. A function as `wait` shows the progress itself."""
    with counting(label, not (is_stream(path) or callable(options.get("wait")))) as add:
        lost = batch.write(path, on_rows=add, **options).damaged
    if lost:  # a batch's counts cannot show a result that was damaged after it was counted
        text = f"{lost:,} rows have an error because stored data is damaged; see `batchmill verify`"
        tell(text, "rows_damaged", rows=lost)


def wait_for(finished: Callable[[], bool], doing: Callable[[], str]) -> None:
    """Say what is being waited for, until `finished`, which does the waiting, is true."""
    with _bar() as bar:
        task, said = bar.add_task("", total=None), ""
        while not finished():
            if (now := doing()) and now != said:
                said = now
                bar.update(task, description=now)
                if bar.disable:
                    log.info("progress", waiting=now)


@contextmanager
def showing() -> Iterator[Callable[..., None]]:
    """Gives a function that shows how far a batch has come."""
    with _bar() as bar:
        task = bar.add_task("")
        logged_at, logged_waiting = -float("inf"), None

        def show(done: int, total: int, waiting: str | None, pace: str, **counts: int) -> None:
            nonlocal logged_at, logged_waiting
            more = "".join(f", {count:,} {name}" for name, count in counts.items())
            text = f"{done:,}/{total:,} rows{more}  {waiting or pace}"
            bar.update(task, completed=done, total=total, description=text)
            overdue = time.monotonic() - logged_at > LOG_SECONDS
            if bar.disable and (overdue or waiting != logged_waiting):
                logged_at, logged_waiting = time.monotonic(), waiting
                doing = {"waiting": waiting} if waiting else {"pace": pace}
                log.info("progress", done=done, total=total, **counts, **doing)

        yield show


def watch(batch: Batch, starting: Callable[[], str] = lambda: "") -> Status:
    return deque(watching(batch, starting), maxlen=1).pop()


def watching(batch: Batch, starting: Callable[[], str]) -> Generator[Status, None, None]:
    """Show progress, and wait a moment at each step. The last status is that of the batch's end.

    `starting` says what a local service is busy with. A pause that nobody asked for is an error,
    because only a person can end it.
    """
    with showing() as show:
        while not (status := batch.status()).done:
            if status.state == "paused" and status.waiting != USER_PAUSE:
                raise Paused(f"{batch.id} is {status.waiting}")
            waiting = starting() or status.waiting
            pace, done = rate_text(status), status.total - status.pending
            if rows := status.program:
                ended = rows.succeeded + rows.failed
                show(ended, rows.rows, waiting, pace, calls=done - status.steps)
            else:
                show(done, status.total, waiting, pace)
            with suppress(TimeoutError):
                batch.wait(REFRESH_SECONDS)
            yield status
    yield status


def follow(
    batch: Batch, starting: Callable[[], str], write: Callable[..., None] | None = None
) -> bool:
    """Show progress and write results until the batch ends. Returns whether it had paused."""
    paused = False

    def waiting() -> Generator[Status, None, None]:
        nonlocal paused
        try:
            yield from watching(batch, starting)
        except Paused:
            paused = True
            yield batch.cancel()

    try:
        with closing(waiting()) as moments:
            if write:
                write(wait=lambda: next(moments, None))
            for _ in moments:
                pass
    except KeyboardInterrupt:
        tell_of_interrupt()
        raise
    return paused


def tell(text: str, event: str, **fields: object) -> None:
    """Say something to a person at a terminal, or log it for a program."""
    if sys.stderr.isatty():
        print(text, file=sys.stderr)
    else:
        log.info(event, **msgspec.to_builtins(fields))


def tell_of_interrupt() -> None:
    tell("stopping; the same command resumes", "run_interrupted")


def tell_refusals(refusals: Refusals, batch: Batch) -> None:
    if refusals.count:
        text = refusals.among(batch.status().total)
        tell(text, "rows_refused", rows=refusals.count, first=refusals.first)


def tell_reuse(status: Status) -> None:
    """Before anything is paid for, so that a person can stop a run that was to be a small one."""
    if status.cache_note:
        fields = {"reused": status.reused, "total": status.total, "cause": status.cache_note}
        tell(f"cache    {visible(reuse_text(status))}", "few_rows_known", **fields)


def tell_summary(status: Status, **more: object) -> None:
    names = ("id", "state", "total", "succeeded", "failed", "cancelled", "usage", "flags")
    more = {name: value for name, value in more.items() if value}
    text = "\n".join([summary(status), *(f"{name:<8} {value}" for name, value in more.items())])
    if len(status.fingerprints) > 1:
        more["fingerprints"] = status.fingerprints
    if status.shared or status.reused:
        more |= {"shared": status.shared, "shared_usage": status.shared_usage}
    if status.cache:
        more |= {"reused": status.reused} | ({"cache_note": n} if (n := status.cache_note) else {})
    spent = ("program", "gpu_seconds", "cost", "escalation")
    more |= {name: value for name in spent if (value := getattr(status, name))}
    if status.replaced_usage != Usage():
        more["replaced_usage"] = status.replaced_usage
    tell(text, "batch_ended", **{name: getattr(status, name) for name in names}, **more)
