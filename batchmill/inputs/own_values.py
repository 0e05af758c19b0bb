"""A table's cells as Python's own values, and copies of them that a program is free to change."""

import copy
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from batchmill.inputs.column_types import forms_in

_FIXED = (str, int, float, type(None), bytes, date, time, timedelta, Decimal)


def values_in_array(array: Any) -> list[Any]:
    """A cell that Python has no value for, such as a date in the year 12000, is its text."""
    try:
        return list(array.to_pylist(maps_as_pydicts="strict"))
    except (ValueError, OverflowError, LookupError, TypeError):
        if len(array) > 1:
            return [values_in_array(array.slice(at, 1))[0] for at in range(len(array))]
    with suppress(ValueError, OverflowError):  # a map with a key twice stays a list of pairs
        return list(array.to_pylist())
    return forms_in(array)[0]


def with_lists(cell: Any) -> Any:
    """pandas reads Parquet's lists as NumPy's arrays, which are neither true nor false."""
    if type(cell) is dict:
        return {name: with_lists(each) for name, each in cell.items()}
    if type(cell).__name__ != "ndarray" or cell.ndim != 1:
        return cell
    if cell.dtype.kind in "mM":  # `tolist` would give counts of nanoseconds
        cell = cell.astype(f"{cell.dtype.kind}8[us]")
    return [*map(with_lists, cell)] if cell.dtype.kind == "O" else cell.tolist()


def copied(value: Any) -> Any:
    """What cannot change is shared, as is what cannot be copied, such as a connection."""
    if isinstance(value, _FIXED):
        return value
    with suppress(Exception):  # a class's own way to copy can raise anything
        if type(value) is dict:
            return {name: copied(each) for name, each in value.items()}
        return [*map(copied, value)] if type(value) is list else copy.deepcopy(value)
    return value
