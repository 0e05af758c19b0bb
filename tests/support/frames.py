"""One table with awkward cells, as each library holds it."""

from datetime import UTC, date, datetime

import pyarrow

KINDS = ("pandas", "polars", "arrow", "datasets")
SOURCE = pyarrow.table(
    {
        "id": [2**63 - 1, -(2**62) - 1, None, 4],
        "text": ["Fine flour.", None, "Damp oats.", "Fine flour."],
        "day": [date(2024, 2, 29), None, date(1, 1, 1), date(1999, 1, 2)],
        "at": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC), None, None, None],
        "content": [[1.5], [], None, [None]],
    }
)


def made_as(kind, table=SOURCE):
    if kind == "pandas":
        import pandas

        frame = table.to_pandas(types_mapper={pyarrow.int64(): pandas.Int64Dtype()}.get)
        return frame.set_axis(pandas.Index(["b", "a", "b", "b"][: len(table)], name="key"))
    if kind == "polars":
        import polars

        return polars.from_arrow(table)
    if kind == "datasets":
        import datasets

        backwards = range(len(table) - 1, -1, -1)  # so that its rows go through an index
        return datasets.Dataset(table.take(list(backwards))).select(backwards)
    return table


def assert_intact(found, given):
    """Returns the new columns as lists."""
    assert type(found) is type(given)
    if hasattr(given, "iloc"):
        import pandas

        pandas.testing.assert_frame_equal(found.iloc[:, : given.shape[1]], given)
        found = pyarrow.Table.from_pandas(found.iloc[:, given.shape[1] :], preserve_index=False)
        return found.to_pydict()
    found, given = (
        each.with_format("arrow")[:] if hasattr(each, "features") else pyarrow.table(each)
        for each in (found, given)
    )
    assert found.select(given.column_names).equals(given)
    return found.drop_columns(given.column_names).to_pydict()
