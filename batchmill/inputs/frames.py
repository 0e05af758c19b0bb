"""A program's own tables, such as those of pandas, Polars, Arrow and Hugging Face.

Their libraries are never imported here first: narwhals and Arrow stand between.
"""

import secrets
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from batchmill.protocol import InvalidInput

PAGE_ROWS = 256


class Frame(Protocol):
    names: list[str]

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        """The columns at these places as Arrow arrays, a few rows at a time."""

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
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.names = [str(name) for name in frame.columns]

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        columns = list(self._frame.iter_columns())
        for start in range(0, len(self._frame), PAGE_ROWS):
            rows = slice(start, start + PAGE_ROWS)
            yield [_as_arrow(columns[at][rows].to_arrow, self.names[at]) for at in places]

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
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.names = list(dataset.column_names)

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        names = [self.names[at] for at in places]
        for page in self._dataset.with_format("arrow", columns=names).iter(PAGE_ROWS):
            yield [_as_arrow(page[name].combine_chunks, name) for name in names]

    def with_columns(self, more: Any) -> Any:
        datasets, own = sys.modules["datasets"], self._dataset
        added = datasets.Dataset(more, fingerprint=secrets.token_hex(8))  # or it hashes every cell
        joined = datasets.concatenate_datasets([own, added], split=own.split, axis=1)
        return joined.with_format(own.format["type"], **own.format["format_kwargs"])


def _as_arrow(convert: Callable[[], Any], name: str) -> Any:
    import pyarrow

    try:
        column = convert()
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise InvalidInput(
            f"the column `{name}` cannot be read: {error.args[0]}; give its cells one type, as with"
            " `astype(str)`, or give the rows as dicts"
        ) from None
    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pyarrow.ExtensionArray) and pyarrow.types.is_nested(column.storage.type):
        return column.storage
    return column
