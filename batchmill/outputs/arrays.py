"""Arrow arrays of an input's types, from the exact forms of their cells."""

import base64
import operator
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

import pyarrow
from pyarrow import types

from batchmill.inputs import cells, is_binary, is_list, nanoseconds_in


def array_of(exact: list[Any], kind: Any) -> Any:
    array = pyarrow.array(cells.each(exact, _restorer(bare := _bare(kind))), bare)
    return array if bare == kind else array.cast(kind)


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
        return partial(cells.each, convert=_restorer(kind.value_type))
    if types.is_temporal(kind):
        return nanoseconds_in(kind).__rfloordiv__
    if is_binary(kind):
        return lambda cell: cell[0].encode() if isinstance(cell, list) else base64.b64decode(cell)
    if types.is_integer(kind):
        return operator.index  # Arrow would cut a fraction off
    if types.is_floating(kind):
        return float
    return Decimal if types.is_decimal(kind) else lambda cell: cell
