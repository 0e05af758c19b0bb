"""A program's own tables, such as those of pandas, Polars, Arrow and Hugging Face.

Their libraries are never imported here first: narwhals and Arrow stand between.
"""

import secrets
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import time
from typing import Any, Protocol

from msgspec import Struct

from batchmill.inputs import cells
from batchmill.inputs.own_values import values_in_array, with_lists
from batchmill.protocol import InvalidInput, Refusal

PAGE_ROWS = 256
TAKEN_ROWS = 8192  # at a time, since an array of Arrow's texts has 2 GB at most

Rows = Iterator[Sequence[tuple[Any, ...] | Refusal]]


class ObjectPage(Struct, frozen=True):
    """Some cells of a column of Python's objects.

    Arrow would force one type on them: True beside 2.5 would be 1.0, and a time lose its hour.
    """

    cells: list[Any]  # as JSON values
    padded: list[bool]  # whether each was read from Parquet, and so has the others' fields as nulls
    typed: Any  # the same as an Arrow array, if they are all of one type

    def __len__(self) -> int:
        return len(self.cells)

    def slice(self, start: int, size: int) -> "ObjectPage":
        rows = slice(start, start + size)
        return ObjectPage(self.cells[rows], self.padded[rows], self.typed and self.typed[rows])


class Frame(Protocol):
    names: list[str]
    size: int  # in rows
    hidden: Collection[str] = ()  # those that walking its rows would not show
    gives_rows: bool = False  # whether walking it gives its rows, and not its columns

    def schema(self) -> Any:
        """Arrow's, for its metadata, or None. The pages have the types."""

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        """The columns at these places as Arrow arrays or `ObjectPage`s, a few rows at a time."""

    def rows(self) -> Rows:
        """Python's own values of each row, or why it cannot be read, a few rows at a time."""

    def taken(self, places: Any) -> "Frame":
        """The rows at these places, which are an Arrow array that never falls."""

    def with_columns(self, more: Any) -> Any:
        """A table of the same kind, with those of an Arrow table after its own."""


def frame_of(source: object) -> Frame | None:
    """None if it is no table. Raises `InvalidInput` for one that cannot be read as it is."""
    is_stream = isinstance(source, Iterator) and not hasattr(source, "schema")
    if is_stream or isinstance(source, list | tuple):
        return None
    if (datasets := sys.modules.get("datasets")) and isinstance(
        source, getattr(datasets, "Dataset", ())
    ):
        return None if _is_transformed(source) else _DatasetFrame(source)
    if isinstance(source, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return _PandasFrame(source)
    if isinstance(source, getattr(sys.modules.get("pyarrow"), "Table", ())):
        return _ArrowFrame(source)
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

        return _ArrowFrame(pyarrow.RecordBatchReader.from_stream(source).read_all())
    return None


def _is_transformed(dataset: Any) -> bool:
    """Its rows are then what its function makes of them, which only walking it gives."""
    return bool(dataset.format["type"] == "custom")


class _ArrowFrame(Frame):
    def __init__(self, table: Any) -> None:
        self._table = table
        self.names = list(table.column_names)
        self.size = len(table)

    def schema(self) -> Any:
        return self._table.schema

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        for page in self._table.select(places).to_batches(PAGE_ROWS):
            yield list(map(_readable, page.columns))

    def rows(self) -> Rows:
        for page in self._table.to_batches(PAGE_ROWS):
            yield _across(map(values_in_array, page.columns), len(page))

    def taken(self, places: Any) -> Frame:
        import pyarrow

        columns = [pyarrow.chunked_array([*_taken(c, places)], c.type) for c in self._table.columns]
        return _ArrowFrame(pyarrow.table(columns, schema=self._table.schema))

    def with_columns(self, more: Any) -> Any:
        joined = self._table
        for field, column in zip(more.schema, more.columns, strict=True):
            joined = joined.append_column(field, column)
        return joined


class _PandasFrame(Frame):
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.names = [str(name) for name in frame.columns]
        self.size = len(frame)

    def schema(self) -> Any:
        """With the note from which pandas restores its types that can hold a null, as `Int64`."""
        import pyarrow

        noted = None
        with suppress(pyarrow.ArrowException, ValueError, TypeError):
            own = self._frame.iloc[:0].select_dtypes(["number", "boolean"])
            noted = pyarrow.Schema.from_pandas(own, preserve_index=False).metadata
        return pyarrow.schema([(name, pyarrow.null()) for name in self.names], noted)

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        columns = [self._frame.iloc[:, at] for at in places]
        # Each page of a categorical would otherwise bring all the categories.
        coded = [_from_pandas(each) if _is_coded(each) else None for each in columns]
        for start in range(0, len(self._frame), PAGE_ROWS):
            rows = slice(start, start + PAGE_ROWS)
            yield [
                self._page(column.iloc[rows], self.names[at]) if whole is None else whole[rows]
                for at, column, whole in zip(places, columns, coded, strict=True)
            ]

    def rows(self) -> Rows:
        columns = [self._frame.iloc[:, at] for at in range(len(self.names))]
        for start in range(0, len(self._frame), PAGE_ROWS):
            page = (_values_of(each.iloc[start : start + PAGE_ROWS]) for each in columns)
            yield _across(page, min(PAGE_ROWS, len(self._frame) - start))

    def taken(self, places: Any) -> Frame:
        return _PandasFrame(self._frame.take(places.to_numpy()))

    def with_columns(self, more: Any) -> Any:
        # NumPy's types have no nulls, and a Series would be matched to the rows by its index.
        joined = self._frame.copy(deep=False)
        for name in more.column_names:
            joined[name] = sys.modules["pandas"].arrays.ArrowExtensionArray(more[name])
        return joined

    def _page(self, series: Any, name: str) -> Any:
        if (
            series.dtype.name not in ("object", "category")
            and (array := _from_pandas(series)) is not None
        ):
            return array
        return _of_objects(_with_nulls(series), name)


class _NarwhalsFrame(Frame):
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.names = [*map(str, frame.columns)]
        self.size = len(frame)

    def schema(self) -> Any:
        import narwhals

        has_objects = narwhals.Object in self._frame.schema.dtypes()
        return None if has_objects else self._frame.head(0).to_arrow().schema

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        columns = list(self._frame.iter_columns())
        for start in range(0, len(self._frame), PAGE_ROWS):
            yield [self._page(columns[at][start : start + PAGE_ROWS]) for at in places]

    def rows(self) -> Rows:
        import narwhals

        def values(series: Any) -> list[Any]:
            if series.dtype == narwhals.Object:
                return list(series.to_list())
            return values_in_array(series.to_arrow())  # Polars panics at a date that Python lacks

        for start in range(0, len(self._frame), PAGE_ROWS):
            page = self._frame[start : start + PAGE_ROWS]
            yield _across(map(values, page.iter_columns()), len(page))

    def taken(self, places: Any) -> Frame:
        import narwhals
        import pyarrow

        own = narwhals.from_arrow(pyarrow.table({"at": places}), backend=self._frame.implementation)
        return _NarwhalsFrame(self._frame[own["at"], :])

    def with_columns(self, more: Any) -> Any:
        import narwhals

        added = narwhals.from_arrow(more, backend=self._frame.implementation)
        return self._frame.with_columns(*added.iter_columns()).to_native()

    def _page(self, series: Any) -> Any:
        import narwhals
        import pyarrow

        if series.dtype != narwhals.Object:  # of which Arrow would give the addresses
            with suppress(pyarrow.ArrowException, OverflowError, UnicodeError):
                return _readable(series.to_arrow())
        return _of_objects(series.to_list(), str(series.name))


class _DatasetFrame(Frame):
    gives_rows = True

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.names = list(dataset.column_names)
        self.size = len(dataset)
        shown = self.names if dataset.format["output_all_columns"] else dataset.format["columns"]
        self.hidden = {*self.names} - {*shown}

    def schema(self) -> Any:
        return self._dataset.data.schema

    def pages(self, places: list[int]) -> Iterator[list[Any]]:
        names = [self.names[at] for at in places]
        for page in self._dataset.with_format("arrow", columns=names).iter(PAGE_ROWS):
            yield [_readable(page[name]) for name in names]

    def rows(self) -> Rows:
        """Its features decode them, as an image to Pillow's."""
        dataset = self._dataset.with_format(None)

        def between(start: int, end: int) -> list[Any]:
            try:
                page = dataset[start:end]
                return _across((page[name] for name in self.names), end - start)
            except Exception as error:  # each decoder has errors of its own
                if end - start == 1:
                    return [Refusal(f"the dataset cannot give the row: {error!r}")]
            return [between(at, at + 1)[0] for at in range(start, end)]

        for start in range(0, len(dataset), PAGE_ROWS):
            yield between(start, min(start + PAGE_ROWS, len(dataset)))

    def taken(self, places: Any) -> Frame:
        return _DatasetFrame(self._dataset.select(places.to_numpy(), keep_in_memory=True))

    def with_columns(self, more: Any) -> Any:
        datasets, own = sys.modules["datasets"], self._dataset
        added = datasets.Dataset(more, fingerprint=secrets.token_hex(8))  # or it hashes every cell
        joined = datasets.concatenate_datasets([own, added], split=own.split, axis=1)
        if not self.size:  # of which that gives only the first
            features = datasets.Features(own.features | added.features)
            empty = features.arrow_schema.empty_table()
            joined = datasets.Dataset(empty, split=own.split, fingerprint=secrets.token_hex(8))
        form = own.format
        shown = [*form["columns"], *more.column_names]
        return joined.with_format(
            form["type"], shown, form["output_all_columns"], **form["format_kwargs"]
        )


def _across(columns: Iterable[list[Any]], rows: int) -> list[tuple[Any, ...]]:
    return [*zip(*columns, strict=True)] or [()] * rows


def _taken(column: Any, places: Any) -> Iterator[Any]:
    """The chunks of a column's rows at these places."""
    import pyarrow

    for start in range(0, len(places), TAKEN_ROWS):
        page = places[start : start + TAKEN_ROWS].to_pylist()
        try:
            yield from column[page[0] : page[-1] + 1].take([at - page[0] for at in page]).chunks
        except pyarrow.ArrowException:  # not every type has `take`
            yield from (chunk for at in page for chunk in column[at : at + 1].chunks)


def _with_nulls(series: Any) -> list[Any]:
    pairs = zip(series.to_list(), series.isna().to_list(), strict=True)
    return [None if is_null else cell for cell, is_null in pairs]


def _values_of(series: Any) -> list[Any]:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return values_in_array(series.array.__arrow_array__().combine_chunks())
    values = _with_nulls(series)
    return [*map(with_lists, values)] if series.dtype.name == "object" else values


def _is_coded(series: Any) -> bool:
    """Whether it is a categorical whose categories Arrow takes as they are."""
    return series.dtype.name == "category" and not series.dtype.categories.dtype.name.startswith(
        ("period", "interval")
    )


def _from_pandas(series: Any) -> Any:
    import pyarrow

    with suppress(pyarrow.ArrowException, OverflowError, UnicodeError, TypeError):
        return _readable(pyarrow.array(series))
    return None


def _of_objects(objects: list[Any], name: str) -> ObjectPage:
    import pyarrow

    try:
        page = ObjectPage(cells.plain(objects), list(map(_has_array, objects)), None)
    except (TypeError, RecursionError) as error:
        raise InvalidInput(
            f"the column `{name}` cannot be read: {error}; leave it out, or convert it, as with"
            " `astype(str)`"
        ) from None
    with suppress(pyarrow.ArrowException, OverflowError, ValueError, TypeError):
        if _are_of_one_type(objects):
            return ObjectPage(page.cells, page.padded, _readable(pyarrow.array(objects)))
    return page


def _has_array(cell: object) -> bool:
    """Only what Arrow has read has its lists as NumPy's arrays."""
    if isinstance(cell, dict):
        return any(map(_has_array, cell.values()))
    return bool(getattr(cell, "ndim", 0))


def _are_of_one_type(objects: list[Any]) -> bool:
    present = [each for each in objects if each is not None]
    kinds = {
        (type(each), str(getattr(each, "tzinfo", "")), getattr(each, "dtype", ""))
        for each in present
    }
    if len(kinds) != 1:
        return not kinds
    if isinstance(first := present[0], dict):
        return all(list(each) == list(first) for each in present) and all(
            isinstance(key, str) and _are_of_one_type([each[key] for each in present])
            for key in first
        )
    if isinstance(first, list | tuple) or (_has_array(first) and first.dtype.kind == "O"):
        return _are_of_one_type([item for each in present for item in each])
    # Arrow would drop a time's zone, and the nanoseconds of pandas' own times.
    is_fine = any(getattr(e, "nanosecond", 0) or getattr(e, "nanoseconds", 0) for e in present)
    return not (is_fine or (isinstance(first, time) and first.tzinfo))


def _readable(column: Any) -> Any:
    import pyarrow.compute

    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pyarrow.RunEndEncodedArray):
        return pyarrow.compute.run_end_decode(column)
    return _of_objects(column.to_pylist(), "") if isinstance(column, pyarrow.UnionArray) else column
