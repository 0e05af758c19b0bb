"""A program's own tables, such as those of pandas, Polars, Arrow and Hugging Face.

Their libraries are never imported here first: narwhals and Arrow stand between.
"""

import secrets
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Protocol

from batchmill.inputs import cells
from batchmill.protocol import InvalidInput

PAGE_ROWS = 256
# Arrow would give the addresses of Polars' objects, the ordinals of pandas' periods, and all the
# categories with every page.
_BY_CELL = ("Object", "PeriodDtype", "IntervalDtype", "CategoricalDtype")


class Frame(Protocol):
    names: list[str]
    hidden: Collection[str]  # those that walking its rows would not show
    gives_rows: bool  # whether walking it gives its rows, and not its columns

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        """The columns at these places as Arrow arrays or lists, a few rows at a time."""

    def with_columns(self, more: Any) -> Any:
        """A table of the same kind, with those of an Arrow table after its own."""


def frame_of(source: object) -> Frame | None:
    """None if it is no table. Raises `InvalidInput` for one that cannot be read as it is."""
    if isinstance(source, Iterator) and not hasattr(source, "schema"):
        return None
    if (datasets := sys.modules.get("datasets")) and isinstance(
        source, getattr(datasets, "Dataset", ())
    ):
        return None if _is_transformed(source) else _DatasetFrame(source)
    if isinstance(source, list | tuple):
        return None
    import narwhals

    try:
        wrapped = narwhals.from_native(source, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InvalidInput(f"the table's columns need different names: {error}") from None
    if isinstance(wrapped, narwhals.DataFrame):
        return _NarwhalsFrame(wrapped)
    if isinstance(wrapped, narwhals.LazyFrame):
        raise InvalidInput("a lazy table has no rows yet; compute it first, as with `collect()`")
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"):
        import pyarrow

        table = pyarrow.RecordBatchReader.from_stream(source).read_all()
        return _NarwhalsFrame(narwhals.from_native(table, eager_only=True))
    return None


def _is_transformed(dataset: Any) -> bool:
    """Its rows are then what its function makes of them, which only walking it gives."""
    return bool(dataset.format["type"] == "custom")


class _NarwhalsFrame:
    gives_rows = False

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.names = [str(name) for name in frame.columns]
        self.hidden: Collection[str] = ()

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        columns = list(self._frame.iter_columns())
        for start in range(0, len(self._frame), PAGE_ROWS):
            rows = slice(start, start + PAGE_ROWS)
            yield [_page_of(columns[at][rows], self.names[at]) for at in places]

    def with_columns(self, more: Any) -> Any:
        import narwhals

        frame = self._frame
        if not frame.implementation.is_pandas():
            added = narwhals.from_arrow(more, backend=frame.implementation)
            return frame.with_columns(*added.iter_columns()).to_native()
        # NumPy's types have no nulls, and a Series would be matched to the rows by its index.
        joined, pandas = frame.to_native().copy(deep=False), narwhals.get_native_namespace(frame)
        for name in more.column_names:
            joined[name] = pandas.arrays.ArrowExtensionArray(more[name])
        return joined


class _DatasetFrame:
    gives_rows = True

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.names = list(dataset.column_names)
        shown = self.names if dataset.format["output_all_columns"] else dataset.format["columns"]
        self.hidden: Collection[str] = {*self.names} - {*shown}

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        names = [self.names[at] for at in places]
        for page in self._dataset.with_format("arrow", columns=names).iter(PAGE_ROWS):
            yield [_readable(page[name]) for name in names]

    def with_columns(self, more: Any) -> Any:
        datasets, own = sys.modules["datasets"], self._dataset
        added = datasets.Dataset(more, fingerprint=secrets.token_hex(8))  # or it hashes every cell
        joined = datasets.concatenate_datasets([own, added], split=own.split, axis=1)
        form = own.format
        shown = [*form["columns"], *more.column_names]
        return joined.with_format(
            form["type"], shown, form["output_all_columns"], **form["format_kwargs"]
        )


def _page_of(series: Any, name: str) -> Any:
    """Arrow forces one type on objects: True beside 2.5 would be 1.0, and a time lose its hour."""
    import pyarrow

    kind = type(getattr(series.to_native(), "dtype", None)).__name__
    is_objects = kind == "ObjectDType"
    if kind not in _BY_CELL and (not is_objects or any(map(_is_nested, series.to_list()))):
        with suppress(pyarrow.ArrowException, OverflowError, UnicodeError):
            return _readable(series.to_arrow())
    pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
    try:
        return [None if is_null else _plain(cell) for cell, is_null in pairs]
    except (TypeError, RecursionError) as error:
        raise InvalidInput(
            f"the column `{name}` cannot be read: {error}; leave it out, or convert it, as with"
            " `astype(str)`"
        ) from None


def _is_nested(cell: object) -> bool:
    return isinstance(cell, Collection) and not isinstance(cell, str | bytes)


def _plain(cell: object) -> Any:
    return str(cell) if type(cell).__name__ in ("Period", "Interval") else cells.plain(cell)


def _readable(column: Any) -> Any:
    import pyarrow

    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pyarrow.ExtensionArray) and pyarrow.types.is_nested(column.storage.type):
        column = column.storage
    is_indirect = isinstance(column, pyarrow.RunEndEncodedArray | pyarrow.UnionArray)
    return column.to_pylist() if is_indirect else column
