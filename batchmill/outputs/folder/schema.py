"""The one schema of a folder's parts: what a single table of all their rows would have.

It can only widen, and the parts that were written before are then widened to match.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from msgspec import Struct

from batchmill.inputs import InputTypes, Kind, cells, columns_in, forms_in
from batchmill.outputs.arrow import schema_of, typed_names
from batchmill.outputs.kinds import converter
from batchmill.outputs.lines import ANSWER, INPUT, PASSED_ON, AddedColumns, TableForm
from batchmill.outputs.table import Key, TableBuilder

PAGE_ROWS = 1024


class FolderColumns(Struct, frozen=True, omit_defaults=True):
    """What the rows so far have shown of their columns."""

    kinds: AddedColumns = []
    types: bytes | None = None  # as `InputTypes` gathers them
    untyped: list[str] = []  # those whose type has failed to hold a value


def joined(form: TableForm, each: Iterable[FolderColumns]) -> FolderColumns:
    types, untyped = InputTypes(), set()
    with closing(TableBuilder(form)) as builder:
        for columns in each:
            builder.add_columns(columns.kinds)
            untyped.update(columns.untyped)
            if columns.types is not None:
                types.add(columns.types)
        return FolderColumns(builder.columns(), types.gathered(), sorted(untyped))


class PartSchema:
    def __init__(self, form: TableForm, columns: FolderColumns) -> None:
        from batchmill.outputs.input_types import TypedInput  # which imports Arrow

        (types := InputTypes()).add(columns.types or b"")
        self.typed = TypedInput(columns_in(types.labels()).input_types)
        with closing(TableBuilder(form, self.typed.fields)) as builder:
            builder.add_columns(columns.kinds)
            table, self.lacking = builder.table(), builder.lacking()
        self._passed_on = {(ANSWER, name) for its, name, _ in columns.kinds if its == PASSED_ON}
        for name in columns.untyped:
            table = table.untyped(name)
        self.layout = table.layout
        self.arrow = schema_of(self.layout, self.typed)

    def is_same(self, other: "PartSchema") -> bool:
        return bool(self.arrow.equals(other.arrow, check_metadata=True))

    def is_exact_from(self, old: "PartSchema") -> bool:
        """Whether `widened` gives the values that a part's shard would."""
        now = dict(zip(self.layout.keys, self.arrow.types, strict=True))
        if old._passed_on & now.keys() - {*old.layout.keys}:  # it left out cells that now show
            return False
        before = zip(old.layout.keys, old.arrow.types, strict=True)
        return not any(key in now and _loses_spelling(its, now[key]) for key, its in before)

    def widened(self, file: Any, old: "PartSchema") -> Iterator[Any]:
        """The pages of a `ParquetFile` that has the `old` schema. Raises `UnfitColumn`."""
        import pyarrow

        layout = self.layout
        columns = [*zip(layout.keys, layout.columns.values(), typed_names(layout), strict=True)]
        for page in file.iter_batches(PAGE_ROWS):
            arrays = [
                self._column(page, old, *column, field)
                for column, field in zip(columns, self.arrow, strict=True)
            ]
            yield pyarrow.table(arrays, schema=self.arrow)

    def _column(
        self, page: Any, old: "PartSchema", key: Key, kind: Kind, typed: str | None, field: Any
    ) -> Any:
        if key not in old.layout.keys:
            nulls = [None] * len(page)
            return nulls if typed is None else self.typed.array(typed, nulls)
        array = page.column(at := old.layout.keys.index(key))
        its_kind = [*old.layout.columns.values()][at]
        if key[0] != INPUT:  # a vector's length can change, and the type of what a program returns
            if old.arrow[at].type == field.type:
                return array
            values = [_as_given(cell, its_kind) for cell in array.to_pylist()]
            return cells.each(values, converter(kind)) if key[0] == ANSWER else values
        was_typed = typed_names(old.layout)[at] is not None
        if old.arrow[at].type == field.type and was_typed == (typed is not None):
            return array
        plain, exact = forms_in(array)
        if typed is not None:
            return self.typed.array(typed, exact)
        if not was_typed:
            plain = [_as_given(cell, its_kind) for cell in plain]
        return cells.each(plain, converter(kind))


def _loses_spelling(old: Any, new: Any) -> bool:
    """The float 1.0 may have been given as 1, and a struct has lost its keys' order and nulls."""
    from pyarrow import types

    if old == new or types.is_null(old) or types.is_integer(old) or types.is_boolean(old):
        return False
    if types.is_struct(old) and types.is_struct(new):
        return any(_loses_spelling(each.type, new.field(each.name).type) for each in old)
    if types.is_list(old) and types.is_list(new):
        return _loses_spelling(old.value_type, new.value_type)
    return types.is_string(new) and not types.is_string(old)


def _as_given(cell: Any, kind: Kind) -> Any:
    """Undo what Parquet asked for: a null for each absent key, and text for an empty object."""
    if cell is None:
        return None
    if isinstance(kind, list):
        return [_as_given(each, kind[0]) for each in cell]
    if isinstance(kind, dict):
        return {n: _as_given(cell[n], its) for n, its in kind.items() if cell[n] is not None}
    return cell
