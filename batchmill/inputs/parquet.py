"""Parquet and other columns of Arrow, a few rows at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow
import pyarrow.parquet
from pyarrow import types

from batchmill.inputs.cells import distinct, plain, text_of
from batchmill.inputs.padding import Padded, unpadder
from batchmill.protocol import MAX_UNREAD_ID_BYTES, InputRow, Refusal, check_counts, detached

# A row group's size sets the rows of a page. Repeated values take no room in it, so few is best.
PAGE_ROWS = 16
PAGE_BYTES = 4 << 20


def open_parquet(stream: IO[bytes]) -> Any:
    # Without a buffer it reads whole row groups, and some files are a single one.
    return pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16)


def records_of(file: Any, needed: Sequence[str]) -> Iterator[InputRow]:
    pages = (page.columns for page in _pages(file))
    return records_in(distinct(file.schema_arrow.names, needed), pages)


def records_in(names: list[str], pages: Iterable[list[Any]]) -> Iterator[InputRow]:
    """A page is an array, or a list of cells, for each name. Each value is a `Padded`."""
    line = 0
    for columns in pages:
        kinds = [pair for pair in zip(names, columns, strict=True) if not isinstance(pair[1], list)]
        unpadders = {name: found for name, each in kinds if (found := unpadder(each.type))}
        for cells, refusal in _rows(columns):
            whole = plain(dict(zip(names, cells, strict=True)))
            shown = whole | {name: unpad(whole[name]) for name, unpad in unpadders.items()}
            yield InputRow(Padded(whole, shown), line := line + 1, refusal=refusal)


def _pages(file: Any) -> Iterator[Any]:
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        fitting = PAGE_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from file.iter_batches(max(1, min(fitting, PAGE_ROWS)), [index], use_threads=False)


def _rows(columns: list[Any]) -> Iterator[tuple[Sequence[Any], Refusal | None]]:
    """Rows are measured first, since Python's objects take many times the room of Arrow's."""
    try:
        check_counts(**sum(map(_counts, columns), Counter[str]()))
    except Refusal as refusal:
        too_large = detached(refusal)
    else:
        yield from ((cells, None) for cells in zip(*map(_cells, columns), strict=True))
        return
    if len(columns[0]) == 1:
        yield [_cells(c)[0] if _may_be_id(c) else None for c in columns], too_large
        return
    for at in range(len(columns[0])):
        yield from _rows([column[at : at + 1] for column in columns])


def _may_be_id(column: Any) -> bool:
    if isinstance(column, list):
        return len(text_of(plain(column[0]))) <= MAX_UNREAD_ID_BYTES
    return not types.is_nested(column.type) and column.nbytes <= MAX_UNREAD_ID_BYTES


def _counts(column: Any) -> Counter[str]:
    """No more than the column has as JSON."""
    if isinstance(column, list):  # its objects exist already
        return Counter()
    if types.is_dictionary(column.type):  # its bytes are those of every row's values
        return Counter()
    if not types.is_nested(column.type):
        is_text = "string" in str(column.type)
        objects = (len(column) - column.null_count) * is_text
        return Counter(characters=column.nbytes // 4 * is_text, objects=objects)
    own = Counter(objects=len(column) - column.null_count)
    if types.is_struct(column.type):
        return sum(map(_counts, column.flatten()), own)
    if types.is_map(column.type):
        pairs = column.cast(pyarrow.list_(column.type.field(0))).flatten()
        return sum(map(_counts, pairs.flatten()), own)
    items = column.flatten()
    return own + Counter(values=len(items)) + _counts(items)


def _cells(column: Any) -> Any:
    if isinstance(column, list):
        return column
    if types.is_float32(column.type):  # or else 0.1 would read as 0.10000000149011612
        column = column.cast("string").cast("float64")
    try:
        return column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError):  # times that are too fine or too far off for Python
        return column.cast("string").to_pylist()
