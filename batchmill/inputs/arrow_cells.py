"""An Arrow array's cells as JSON values. Each depends on itself alone.

A cell has a plain form, which templates and `metadata` show. Where that loses something, as with
NaN, bytes or nanoseconds, it also has an exact form, from which a Parquet output is built.
"""

import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import pyarrow
from pyarrow import types

from batchmill.inputs import cells
from batchmill.inputs.arrow_kinds import is_binary, is_list, is_text, nanoseconds_in
from batchmill.protocol import Refusal, check_json

Forms = tuple[list[Any], list[Any]]  # the plain ones and the exact ones, which may be one list

PANDAS_TYPES = ("pandas.period", "pandas.interval")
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
        exact = cells.each(exact, lambda pairs: [[*pair.values()] for pair in pairs])
        return cells.each(plain, _mapping), exact
    if is_list(kind):
        ends = [0, *accumulate(size or 0 for size in array.value_lengths().to_pylist())]
        items = [forms_of(array.flatten())]
        return _joined(array, items, lambda at, parts: parts[0][ends[at] : ends[at + 1]])
    if types.is_temporal(kind) and not types.is_interval(kind):
        counts = array.view(f"int{kind.bit_width}").to_pylist()
        return _times(array, counts), cells.each(counts, nanoseconds_in(kind).__mul__)
    if types.is_floating(kind):
        return _floats(array)
    values = array.to_pylist()
    if is_binary(kind):
        return cells.plain(values), cells.each(values, _exact_bytes)
    is_json = types.is_integer(kind) or types.is_boolean(kind) or is_text(kind)
    return (plain := values if is_json else cells.plain(values)), plain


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
        return cells.each(stored, _decoded)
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
        shown = cells.each(values, _shortest_half)
    elif types.is_float32(array.type):  # or else 0.1 would read as 0.10000000149011612
        short = array.cast("string").cast("float64")
        shown = short.to_pylist()
        values = shown if short.cast("float32").equals(array) else values
    if all(map(math.isfinite, filter(None, shown))):
        return shown, shown if types.is_float16(array.type) else values
    return cells.plain(shown), cells.each(values, lambda x: x if math.isfinite(x) else str(x))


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
        array = pyarrow.array(cells.each(counts, lambda count: count // 1000), kind)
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
