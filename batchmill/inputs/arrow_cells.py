"""An Arrow array's cells as JSON values, and back. Each depends on itself alone.

A cell has a plain form, which templates and `metadata` show. Where that loses something, as with
NaN, bytes or nanoseconds, it also has an exact form, from which a Parquet output is built.
"""

import base64
import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate
from typing import Any

import pyarrow
from pyarrow import types

from batchmill.inputs import cells
from batchmill.protocol import Refusal, check_json

Forms = tuple[list[Any], list[Any]]  # the plain ones and the exact ones, which may be one list

PANDAS_TYPES = ("pandas.period", "pandas.interval")
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
_CLOCK = re.compile(r"\d:\d\d:\d\d(\.\d{6})?")


def forms_of(array: Any) -> Forms:
    kind = array.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        plain, exact = forms_of(array.storage)
        return _of_extension(array, plain), exact
    if types.is_dictionary(kind):
        return forms_of(array.dictionary.take(array.indices))
    if types.is_struct(kind):
        names, fields = kind.names, [forms_of(each) for each in array.flatten()]
        return _joined(
            array, fields, lambda at, parts: {n: p[at] for n, p in zip(names, parts, strict=True)}
        )
    if types.is_map(kind):
        plain, exact = forms_of(array.cast(pyarrow.list_(kind.field(0))))
        return _each(plain, _mapping), _each(exact, lambda pairs: [[*p.values()] for p in pairs])
    if is_list(kind):
        ends = [0, *accumulate(size or 0 for size in array.value_lengths().to_pylist())]
        items = [forms_of(array.flatten())]
        return _joined(array, items, lambda at, parts: parts[0][ends[at] : ends[at + 1]])
    if types.is_temporal(kind) and not types.is_interval(kind):
        counts = array.view(f"int{kind.bit_width}").to_pylist()
        return _times(array, counts), _each(counts, _nanoseconds_in(kind).__mul__)
    if types.is_floating(kind):
        return _floats(array)
    values = array.to_pylist()
    if is_binary(kind):
        return cells.plain(values), _each(values, _exact_bytes)
    is_json = types.is_integer(kind) or types.is_boolean(kind) or is_text(kind)
    return (plain := values if is_json else cells.plain(values)), plain


def array_of(exact: list[Any], kind: Any) -> Any:
    return pyarrow.array(_each(exact, _restorer(bare := _bare(kind))), bare).cast(kind)


def is_list(kind: Any) -> bool:
    return str(kind).startswith(("list", "large_list", "fixed_size_list"))


def is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def is_binary(kind: Any) -> bool:
    return str(kind).startswith(("binary", "large_binary", "fixed_size_binary"))


def with_parts(kind: Any, change: Callable[[Any], Any]) -> Any:
    """A nested type, with `change` applied to each type directly within it."""
    fields = [kind.field(at) for at in range(kind.num_fields)]
    if types.is_map(kind):
        pair = (field.with_type(change(field.type)) for field in fields[0].type)
        return pyarrow.map_(*pair, kind.keys_sorted)
    fields = [field.with_type(change(field.type)) for field in fields]
    if types.is_struct(kind):
        return pyarrow.struct(fields)
    if types.is_fixed_size_list(kind):
        return pyarrow.list_(fields[0], kind.list_size)
    if is_list(kind):
        name = str(kind).partition("<")[0]
        return getattr(pyarrow, "list_" if name == "list" else name)(fields[0])
    return kind


def _each(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _joined(array: Any, parts: list[Forms], cell: Callable[[int, list[list[Any]]], Any]) -> Forms:
    def form(which: int) -> list[Any]:
        its = [part[which] for part in parts]
        return [cell(at, its) if valid else None for at, valid in enumerate(validity)]

    validity = array.is_valid().to_pylist()
    return (plain := form(0)), plain if all(one is other for one, other in parts) else form(1)


def _mapping(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {cells.text_of(key): value for key, value in map(dict.values, pairs)}


def _of_extension(array: Any, stored: list[Any]) -> list[Any]:
    name = array.type.extension_name
    if name == "arrow.json":
        return _each(stored, _decoded)
    if name in PANDAS_TYPES:
        values = array.type.to_pandas_dtype().__from_arrow__(array)
        return [
            None if at is None else str(value) for at, value in zip(stored, values, strict=True)
        ]
    return cells.plain(array.to_pylist()) if name in ("arrow.uuid", "arrow.bool8") else stored


def _decoded(text: str) -> Any:
    with suppress(Refusal, ValueError):
        check_json(text)
        return cells.plain(cells.decode(text))
    return text


def _floats(array: Any) -> Forms:
    values = shown = array.cast("float64").to_pylist()
    if types.is_float16(array.type):
        shown = _each(values, _shortest_half)
    elif types.is_float32(array.type):  # or else 0.1 would read as 0.10000000149011612
        short = array.cast("string").cast("float64")
        shown = short.to_pylist()
        values = shown if short.cast("float32").equals(array) else values
    if all(map(math.isfinite, filter(None, shown))):
        return shown, shown if types.is_float16(array.type) else values
    return cells.plain(shown), _each(values, lambda x: x if math.isfinite(x) else str(x))


def _shortest_half(value: float) -> float:
    for digits in range(1, 6):
        with suppress(OverflowError):
            if struct.pack("e", short := float(f"{value:.{digits}g}")) == struct.pack("e", value):
                return short
    return value


def _exact_bytes(value: bytes) -> Any:
    """In a list, a text stands for its own bytes. Bare, it is base64."""
    text = cells.plain(value)
    return [text] if text.encode() == value else text


def _nanoseconds_in(kind: Any) -> int:
    if types.is_date(kind):
        return 86_400 * 10**9 if types.is_date32(kind) else 10**6
    return _NANOSECONDS[kind.unit]


def _times(array: Any, counts: list[int | None]) -> list[Any]:
    """Python's times end at the microsecond, and at the years 1 and 9999."""
    kind, digits = array.type, [""] * len(counts)
    if getattr(kind, "unit", "") == "ns":
        digits = [f"{count % 1000:03}" if count and count % 1000 else "" for count in counts]
        kind = (
            pyarrow.timestamp("us", kind.tz)
            if types.is_timestamp(kind)
            else (pyarrow.duration if types.is_duration(kind) else pyarrow.time64)("us")
        )
        array = pyarrow.array(_each(counts, lambda count: count // 1000), kind)
    texts = []
    for scalar, count, more in zip(array, counts, digits, strict=True):
        try:
            text = cells.plain(scalar.as_py())
        except (ValueError, OverflowError):
            text = (
                f"{count} {kind.unit}" if types.is_duration(kind) else scalar.cast("string").as_py()
            )
        if more and (clock := _CLOCK.search(text)):
            text = text[: clock.end()] + ".000000" * (not clock[1]) + more + text[clock.end() :]
        texts.append(text)
    return texts


def _bare(kind: Any) -> Any:
    """What Python's values can be put into, and then be cast to the type."""
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _bare(kind.storage_type)
    if types.is_float16(kind):
        return pyarrow.float32()
    return _bare(kind.value_type) if types.is_dictionary(kind) else with_parts(kind, _bare)


def _restorer(kind: Any) -> Callable[[Any], Any]:
    if types.is_struct(kind):
        of_field = {field.name: _restorer(field.type) for field in kind}
        return lambda cell: {n: None if v is None else of_field[n](v) for n, v in cell.items()}
    if types.is_map(kind):
        of_key, of_value = _restorer(kind.key_type), _restorer(kind.item_type)
        return lambda pairs: [(of_key(k), None if v is None else of_value(v)) for k, v in pairs]
    if is_list(kind):
        of_item = _restorer(kind.value_type)
        return lambda items: _each(items, of_item)
    if types.is_temporal(kind):
        return _nanoseconds_in(kind).__rfloordiv__
    if is_binary(kind):
        return lambda cell: cell[0].encode() if isinstance(cell, list) else base64.b64decode(cell)
    return float if types.is_floating(kind) else Decimal if types.is_decimal(kind) else _as_it_is


def _as_it_is(cell: Any) -> Any:
    return cell
