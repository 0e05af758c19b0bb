"""Parquet and other columns of Arrow, a few rows at a time."""

import importlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import IO, Any

import msgspec
import pyarrow
import pyarrow.parquet
from pyarrow import types

from batchmill.inputs.arrow_cells import PANDAS_TYPES, Forms, forms_of
from batchmill.inputs.arrow_kinds import is_binary, is_text
from batchmill.inputs.cells import spellings_of, text_of
from batchmill.inputs.column_types import MAX_CATEGORY_BYTES, field_for, serialized
from batchmill.inputs.frames import ObjectPage
from batchmill.inputs.own_values import values_in_array
from batchmill.inputs.padding import Padded, unpadder, without_padding
from batchmill.inputs.request_columns import METADATA
from batchmill.protocol import MAX_UNREAD_ID_BYTES, InputRow, Refusal, check_counts, detached

# A row group's size sets the rows of a page. Repeated values take no room in it, so few is best.
PAGE_ROWS = 16
PAGE_BYTES = 4 << 20

# A row's plain and exact forms, and Python's own values if they are asked for.
_Cells = tuple[Sequence[Any], Sequence[Any], Sequence[Any], Refusal | None]


def open_parquet(stream: IO[bytes], needed: Sequence[str]) -> Any:
    # Without a buffer it reads whole row groups, and some files are a single one.
    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16)
    unknown = [
        field.name
        for field in file.schema_arrow
        if (field.metadata or {}).get(b"ARROW:extension:name", b"").decode() in PANDAS_TYPES
    ]
    if unknown:
        with suppress(ImportError):
            importlib.import_module("pandas.core.arrays.arrow.extension_types")
            return pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16)
    if used := [name for name in needed if spellings_of(name, unknown)]:
        raise ValueError(
            f"the column `{used[0]}` holds pandas' periods or intervals; install pandas"
        )
    return file


def pages_of(file: Any) -> Iterator[list[Any]]:
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        fitting = PAGE_BYTES * group.num_rows // max(group.total_byte_size, 1)
        for page in file.iter_batches(max(1, min(fitting, PAGE_ROWS)), [index], use_threads=False):
            yield page.columns


def part_of(schema: Any, places: list[int]) -> Any:
    return pyarrow.schema([schema[at] for at in places], schema.metadata)


def records_in(
    names: list[str],
    pages: Iterable[list[Any]],
    declared: Any,
    returned: Sequence[str],
    with_own: bool = False,
) -> Iterator[InputRow]:
    """A page is an array or an `ObjectPage` for each name. Each value is a `Padded`.

    `declared` is the columns' Arrow schema, if they have one. Those that are `returned` in the
    output keep their types and their exact values.
    """
    line, kept, seen, schema = 0, [names.index(name) for name in returned], None, b""
    are_requests = len(returned) < len(names)
    for columns in pages:
        named = dict(zip(names, columns, strict=True))
        arrays = [each.typed if isinstance(each, ObjectPage) else each for each in columns]
        inner = _fields_within(named, returned) if are_requests else None
        if kept and seen != (seen := [inner, *(_identity(arrays[at]) for at in kept)]):
            fields = [field_for(names[at], arrays[at], declared and declared[at]) for at in kept]
            fields = [*(inner or ()), *(f for f in fields if inner is None or f.name != METADATA)]
            schema = serialized(fields, declared and declared.metadata)
        objects = {name: each for name, each in named.items() if isinstance(each, ObjectPage)}
        unpadders = {
            n: found for n in names if n not in objects and (found := unpadder(named[n].type))
        }
        for number, (cells, exact, own, refusal) in enumerate(_rows(columns, with_own)):
            whole = dict(zip(names, cells, strict=True))
            shown = whole | {name: unpad(whole[name]) for name, unpad in unpadders.items()}
            for name, each in objects.items() if are_requests else ():
                shown[name] = without_padding(whole[name], each.padded[number])
            lossy = {names[at]: exact[at] for at in kept if exact[at] != cells[at]}
            if inner and isinstance(lossy.get(METADATA), dict):
                lossy = lossy.pop(METADATA) | lossy
            encoded = msgspec.json.encode(lossy) if lossy else b""
            record = Padded(whole, shown, dict(zip(names, own, strict=False)))
            yield InputRow(record, line := line + 1, "", refusal, schema, encoded)


def _identity(array: Any) -> object:
    """What a column's stored type depends on."""
    if array is None or not types.is_dictionary(array.type):
        return None if array is None else array.type
    return array.type, array.dictionary if array.dictionary.nbytes <= MAX_CATEGORY_BYTES else None


def _fields_within(columns: dict[str, Any], returned: Sequence[str]) -> list[Any] | None:
    """The keys of a request's `metadata` are columns of the output. None if it is one itself."""
    array = column = columns.get(METADATA)
    if isinstance(column, ObjectPage) and (array := column.typed) is None:
        keys = {key: None for cell in column.cells if isinstance(cell, dict) for key in cell}
        return [field_for(key, None) for key in (*keys, METADATA)]
    if array is None:
        return None
    if types.is_struct(kind := array.type):
        return list(kind) if set(returned).isdisjoint({*kind.names} - {METADATA}) else None
    return [] if types.is_map(kind) or is_text(getattr(kind, "storage_type", kind)) else None


def _rows(columns: list[Any], with_own: bool) -> Iterator[_Cells]:
    """Rows are measured first, since Python's objects take many times the room of Arrow's."""
    counts, too_large = sum(map(_counts, columns), Counter[str]()), None
    # A data frame's page has a set number of rows, and each may hold a photograph.
    is_bulky = counts.pop("binary", 0) > PAGE_BYTES and len(columns[0]) > 1
    try:
        check_counts(**counts)
    except Refusal as refusal:
        too_large = detached(refusal)
    if not (too_large or is_bulky):
        forms = [_forms(column) for column in columns]
        plains, exacts = (zip(*(each[which] for each in forms), strict=True) for which in (0, 1))
        owns = zip(*map(values_in_array, columns), strict=True) if with_own else repeat(())
        yield from zip(plains, exacts, owns, repeat(None))
        return
    if len(columns[0]) == 1:
        ids = [_forms(column) if _may_be_id(column) else ([None], [None]) for column in columns]
        yield [each[0][0] for each in ids], [each[1][0] for each in ids], (), too_large
        return
    for at in range(len(columns[0])):
        yield from _rows([column.slice(at, 1) for column in columns], with_own)


def _forms(column: Any) -> Forms:
    if not isinstance(column, ObjectPage):
        return forms_of(column)
    return column.cells, column.cells if column.typed is None else forms_of(column.typed)[1]


def _may_be_id(column: Any) -> bool:
    if isinstance(column, ObjectPage):
        return len(text_of(column.cells[0])) <= MAX_UNREAD_ID_BYTES
    return not types.is_nested(column.type) and column.nbytes <= MAX_UNREAD_ID_BYTES


def _counts(column: Any) -> Counter[str]:
    """No more than the column has as JSON."""
    if isinstance(column, ObjectPage):  # its objects exist already
        return Counter()
    if isinstance(column, pyarrow.ExtensionArray):
        return _counts(column.storage)
    if types.is_dictionary(column.type):  # its bytes are those of every row's values
        return Counter()
    if is_binary(column.type):
        return Counter(binary=column.nbytes)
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
