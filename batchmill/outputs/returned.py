"""A value that a program returned, as a cell and its kind.

A cell holds only the standard library's types, all of which Arrow can take.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, KeysView, Mapping, Set, ValuesView
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import reduce
from typing import Any

import msgspec

from batchmill.inputs import Kind, cells
from batchmill.outputs.kinds import MAX_FIELDS, NARROW, common, decimal_kind, kind_of
from batchmill.protocol import excerpt

MAX_NESTING = 24  # readers of Arrow's and Parquet's schemas have limits of their own

Cell = tuple[Any, Kind]


def cell_of(value: Any, depth: int = 0) -> Cell:
    """Raises for a value that cannot be a cell, and a class's own code can raise anything."""
    if simple := _SIMPLE.get(type(value)):
        return simple(value)
    if depth > MAX_NESTING:
        raise ValueError(f"it holds itself, or is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, Enum):
        return cell_of(value.value, depth + 1)
    if (fields := _fields_of(value)) is not None:
        found = {name: cell_of(each, depth + 1) for name, each in named(fields).items()}
        kinds = {name: kind for name, (_, kind) in found.items()}
        cell = {name: each for name, (each, _) in found.items()}
        return cell, kinds if len(kinds) <= MAX_FIELDS else "string"
    if isinstance(value, list | tuple | range | deque | KeysView | ValuesView):
        return _list(value, depth)
    if isinstance(value, Set):  # whose own order differs from one run to the next
        with suppress(TypeError):
            return _list(sorted(value), depth)
        return _list(sorted(value, key=repr), depth)
    if hasattr(value, "tolist"):
        return _of_array(value, depth)
    for kind, simple in _SIMPLE.items():
        if isinstance(value, kind):
            return simple(value) if value == value else (None, None)  # pandas has a NaN for times
    if hasattr(value, "model_dump"):
        return cell_of(value.model_dump(), depth + 1)
    try:
        return cell_of(cells.plain(value), depth + 1)
    except TypeError:
        raise TypeError(f"a table has no type for a {type(value).__name__}") from None


def named(fields: Mapping[Any, Any]) -> Mapping[str, Any]:
    """The same, with a text for each key."""
    if all(type(name) is str and name.isascii() and "\0" not in name for name in fields):
        return fields
    found = {cells.text_of(cell_of(name)[0]): value for name, value in fields.items()}
    if len(found) < len(fields):
        raise ValueError("two of its keys are the same as text")
    if bad := [name for name in found if "\0" in name]:
        raise ValueError(f"the key {excerpt(bad[0])!r} has a NUL character")
    return found


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
        return dict(zip(names, value, strict=True))
    return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else None


def _list(values: Iterable[Any], depth: int) -> Cell:
    if type(values) is list and {*map(type, values)} == {float}:  # a vector has thousands
        return values[:], ["number"]
    found = [cell_of(each, depth + 1) for each in values]
    return [cell for cell, _ in found], [reduce(common, (kind for _, kind in found), None)]


def _of_array(value: Any, depth: int) -> Cell:
    """An array or a number of NumPy, or of a library that follows it."""
    dtype = getattr(value, "dtype", None)
    if (letter := getattr(dtype, "kind", "")) in ("m", "M") and hasattr(value, "flat"):
        is_days = str(dtype) == "datetime64[D]"  # `tolist` gives finer ones as counts
        return cell_of((value if is_days else value.astype(f"{letter}8[us]")).tolist(), depth + 1)
    cell, kind = cell_of(value.tolist(), depth + 1)
    return cell, _narrowed(kind, str(dtype).removeprefix("torch.").replace("float16", "float32"))


def _narrowed(kind: Kind, name: str) -> Kind:
    if isinstance(kind, list):
        return [_narrowed(kind[0], name)]
    return name if name in NARROW and kind in (NARROW[name], None) else kind


def _text(value: str) -> Cell:
    try:
        if not value.isascii():
            value.encode()
    except UnicodeError:
        raise ValueError("its text has half of a surrogate pair, and is not Unicode") from None
    return str.__str__(value), "string"


def _integer(value: int) -> Cell:
    if (kind := kind_of(value)) == "string":
        str(value)  # which Python refuses for thousands of digits
    return int(value), kind


def _moment(value: datetime) -> Cell:
    """A zone can be of any library's class, so the cell has its offset, and the kind its name."""
    offset = value.utcoffset()
    zone = None if offset is None else timezone(offset)
    cell = datetime(*value.timetuple()[:6], value.microsecond, zone)
    if zone is None:
        return cell, "timestamp"
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return cell, f"timestamp {name or 'UTC'}"


def _clock(value: time) -> Cell:
    """Arrow would drop its zone."""
    text = value.isoformat()
    return (text, "string") if value.tzinfo else (time.fromisoformat(text), "time64[us]")


def _duration(value: timedelta) -> Cell:
    cell = timedelta(value.days, value.seconds, value.microseconds)
    return cell, "duration[us]" if abs(cell // timedelta.resolution) < 2**63 else "string"


def _decimal(value: Decimal) -> Cell:
    _, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        return (None, None) if value.is_nan() else (str(value), "string")
    kind = decimal_kind(max(len(digits) + exponent, 1), max(-exponent, 0))
    return str(value) if kind == "string" else Decimal(value), kind


# A subclass takes the first that fits it.
_SIMPLE: dict[type, Callable[[Any], Cell]] = {
    type(None): lambda value: (None, None),
    str: _text,
    bool: lambda value: (value, "boolean"),
    int: _integer,
    float: lambda value: (float(value), "number"),
    **dict.fromkeys((bytes, bytearray, memoryview), lambda value: (bytes(value), "binary")),
    datetime: _moment,
    date: lambda value: (date(value.year, value.month, value.day), "date32"),
    time: _clock,
    timedelta: _duration,
    Decimal: _decimal,
}
