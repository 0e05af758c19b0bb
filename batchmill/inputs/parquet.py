"""Parquet, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from batchmill.inputs.cells import distinct

PAGE_ROWS = 256


def open_parquet(stream: IO[bytes]) -> Any:
    # Without a buffer it reads whole row groups, and some files are a single one.
    return pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16)


def records_of(file: Any, needed: Sequence[str]) -> Iterator[dict[str, Any]]:
    names = distinct(file.schema_arrow.names, needed)
    for page in file.iter_batches(PAGE_ROWS, use_threads=False):
        for cells in zip(*map(_cells, page.columns), strict=True):
            yield dict(zip(names, cells, strict=True))


def _cells(column: Any) -> Any:
    if pyarrow.types.is_float32(column.type):  # or else 0.1 would read as 0.10000000149011612
        column = column.cast("string").cast("float64")
    try:
        return column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError):  # times that are too fine or too far off for Python
        return column.cast("string").to_pylist()
