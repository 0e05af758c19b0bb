"""Running a data set a window of rows at a time, each window a batch, into a folder of parts."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from msgspec import Struct

from batchmill.client.sync_batch import Batch
from batchmill.follow import Rendering, Status
from batchmill.outputs import PartCutter, part_lines
from batchmill.processes import ProcessPool
from batchmill.protocol import BatchmillError, InputRow
from batchmill.submit import chunks_of

# A window's size is in chunks, each of 1,024 rows or 1 MiB. A small one reaches the model sooner.
# A large one brings more rows with a prefix together, and each costs a look through the cache.
# Beyond the lookup's `FEW_ROWS`, that look would copy the whole data set's keys to scratch disk.
FIRST_CHUNKS, GROWTH, MAX_CHUNKS = 2, 4, 96
IN_FLIGHT = 2  # one keeps the model busy while the other is written, and its successor is read

Submit = Callable[[Iterator[InputRow], Iterable[list[bytes]], Callable[[int, bytes], None]], Batch]


class _SentWindow(Struct, frozen=True):
    batch: Batch
    keys: dict[int, bytes]  # in the cache, by a row's index


def run_windows(
    cutter: PartCutter, submit: Submit, wait: Callable[[Batch], Status], max_rows: int | None
) -> Generator[Status, None, None]:
    """Gives each window's last status once its parts are written. A cancelled one ends the job.

    `submit` takes a window's rows, the keys that other rows have, and a function to tell each of
    its own. `wait` returns once the batch has ended. `max_rows` can be pending at once.
    """
    in_flight = min(IN_FLIGHT, max_rows or IN_FLIGHT)
    windows = _windows_of(cutter.rows(), max_rows and max_rows // in_flight)
    flying: deque[_SentWindow] = deque()

    def taken() -> Iterator[list[bytes]]:
        yield from cutter.keys()
        yield from ([*window.keys.values()] for window in flying)

    def fill() -> None:
        for rows in islice(windows, in_flight - len(flying)):
            keys: dict[int, bytes] = {}
            flying.append(_SentWindow(submit(rows, taken(), keys.__setitem__), keys))
        # Batches that took turns would end together, and leave the model with nothing.
        for place, window in enumerate(flying):
            window.batch.set_priority(-place)

    with closing(cutter), ProcessPool() as pool:
        rendering = Rendering(partial(part_lines, cutter.folder.form))
        try:
            fill()
            while flying:
                batch, keys = flying[0].batch, flying[0].keys
                status = wait(batch)
                results = chain.from_iterable(batch._rendered(rendering, pool))
                cutter.take(((each.data, keys.get(each.index)) for each in results), pool)
                flying.popleft().batch.delete()
                yield status
                if status.cancelled:
                    return
                fill()
            cutter.take([], pool)  # for stale parts, and any that only the input's end made whole
        finally:
            for window in flying:  # the cache has what they have answered
                with suppress(BatchmillError):
                    window.batch.delete()


def _windows_of(rows: Iterator[InputRow], max_rows: int | None) -> Iterator[Iterator[Any]]:
    """Each must be read to its end before the next is asked for."""
    size = FIRST_CHUNKS
    for first in rows:
        yield chain.from_iterable(islice(chunks_of(islice(chain([first], rows), max_rows)), size))
        size = min(size * GROWTH, MAX_CHUNKS)
