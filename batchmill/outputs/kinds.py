"""A column's type: its schema's, or with none, the narrowest that holds every cell exactly."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import partial, reduce
from typing import Any

from batchmill.inputs import Kind, cells
from batchmill.protocol import MAX_DEPTH, excerpt, numbers_in

VECTOR = "vector"  # followed by its length, unless that varies
MAX_DIGITS = 38  # of a decimal; Polars has no wider one
MAX_FIELDS = 256  # an object with more is a mapping, and stays JSON text

_WIDER = {frozenset({"integer", "long"}): "long", frozenset({"integer", "number"}): "number"}
# Only a program's values have these, and "timestamp", "timestamp ZONE" and "decimal WHOLE SCALE".
_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32")
NARROW = dict.fromkeys(_INTEGERS, "integer") | {"float32": "number"}  # with the usual kind of each
_ARROW = {"integer": "int64", "long": "int64", "number": "float64", "boolean": "bool"}
_ARROW |= {name: name for name in (*NARROW, "binary", "date32", "time64[us]", "duration[us]")}
_AS_DECIMAL = {"integer": "decimal 16 0", "long": "decimal 19 0"}


def _moment(text: str) -> datetime:
    found = datetime.fromisoformat(text.upper())
    return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)


_TIMES: dict[str, Callable[[str], Any]] = {"date": date.fromisoformat, "date-time": _moment}


def fitted(cell: Any, kind: Kind) -> Any:
    """An answer's cell as its schema's column takes it. Raises ValueError if that cannot."""
    if cell is None or not kind or kind == "string":
        return cell
    if isinstance(kind, list) and isinstance(cell, list):
        return [fitted(each, kind[0]) for each in cell]
    if isinstance(kind, dict) and isinstance(cell, dict):
        return {name: fitted(cell.get(name), each) for name, each in kind.items()}
    with suppress(ValueError, OverflowError):
        if isinstance(cell, bool):
            if kind == "boolean":
                return cell
        elif isinstance(cell, int | float):
            if kind == "number":
                return float(cell)
            if kind == "integer" and cell % 1 == 0 and -(2**63) <= cell < 2**63:
                return int(cell)
        elif isinstance(cell, str) and isinstance(kind, str) and kind in _TIMES:
            _TIMES[kind](cell)
            return cell
    raise ValueError(f"a column of its type cannot hold {excerpt(cells.text_of(cell))}")


def kind_of(cell: object, depth: int = 0) -> Kind:
    if isinstance(cell, str):
        return "string"
    if cell is None:
        return None
    if isinstance(cell, bool):
        return "boolean"
    if isinstance(cell, int):
        return "integer" if abs(cell) <= 2**53 else "long" if abs(cell) < 2**63 else "string"
    if isinstance(cell, float):
        return "number"
    if isinstance(cell, list) and depth < MAX_DEPTH:
        return [reduce(common, (kind_of(each, depth + 1) for each in cell), None)]
    if isinstance(cell, dict) and depth < MAX_DEPTH and len(cell) <= MAX_FIELDS:
        return {name: kind_of(each, depth + 1) for name, each in cell.items()}
    return "string"


def common(one: Kind, other: Kind) -> Kind:
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        return [common(one[0], other[0])]
    if (
        isinstance(one, dict)
        and isinstance(other, dict)
        and len(names := one | other) <= MAX_FIELDS
    ):
        return {name: common(one.get(name), other.get(name)) for name in names}
    if isinstance(one, str) and isinstance(other, str):
        return _wider(NARROW.get(one, one), NARROW.get(other, other))
    return "string"


def _wider(one: str, other: str) -> str:
    both = frozenset({one, other})
    if one == other or both in _WIDER:
        return _WIDER.get(both, one)
    for start, wider in ((VECTOR, VECTOR), ("timestamp ", "timestamp UTC")):
        if one.startswith(start) and other.startswith(start):
            return wider
    first, second = (_AS_DECIMAL.get(each, each).split() for each in both)
    if first[0] == second[0] == "decimal":
        return decimal_kind(*(max(int(first[at]), int(second[at])) for at in (1, 2)))
    return "string"


def decimal_kind(whole: int, scale: int) -> str:
    """For so many digits before and after the point."""
    return f"decimal {whole} {scale}" if whole + scale <= MAX_DIGITS else "string"


def arrow_type(kind: Kind) -> Any:
    import pyarrow  # slow to import, and the pool's processes do without it

    if isinstance(kind, list):
        return pyarrow.list_(arrow_type(kind[0]))
    if isinstance(kind, dict):  # Parquet has no struct without fields
        fields = [(name, arrow_type(each)) for name, each in kind.items()]
        return pyarrow.struct(fields) if fields else pyarrow.string()
    if kind and kind.startswith(VECTOR):
        return pyarrow.list_(pyarrow.float32(), int(kind.removeprefix(VECTOR) or -1))
    if kind in _TIMES:
        return pyarrow.date32() if kind == "date" else pyarrow.timestamp("us", "UTC")
    name, _, detail = (kind or "").partition(" ")
    if name == "timestamp":
        return pyarrow.timestamp("us", detail or None)
    if name == "decimal":
        whole, scale = map(int, detail.split())
        return pyarrow.decimal128(whole + scale, scale)
    return pyarrow.type_for_alias(_ARROW.get(kind or "", "string"))


def converter(kind: Kind) -> Callable[[Any], Any]:
    """What makes a cell that is not null fit its `arrow_type`."""
    if isinstance(kind, list):
        return partial(cells.each, convert=converter(kind[0]))
    if isinstance(kind, dict):
        of_field = {name: converter(each) for name, each in kind.items()}
        if not of_field:
            return cells.text_of
        return lambda fields: {n: of_field[n](v) for n, v in fields.items() if v is not None}
    if kind and kind.startswith(VECTOR):
        return numbers_in
    if kind in _ARROW or (kind or "").startswith(("timestamp", "decimal")):
        return float if kind == "number" else lambda cell: cell
    return _TIMES.get(kind or "", cells.text_of)
