import io
import json
from datetime import UTC, date, datetime

import datasets
import pandas
import polars
import pyarrow
import pytest

from batchmill.inputs import frame_of
from tests.support.files import reader

NOON = datetime(2024, 1, 2, 12, tzinfo=UTC)
MONTHS = pandas.PeriodIndex(["2024-01", None], freq="M")


def rows_of(table, prompt="{{ x }}"):
    return [json.loads(row.value) for row in reader(prompt).items(table)]


def objects(*cells):
    return pandas.DataFrame({"x": pandas.Series(cells, dtype=object)})


@pytest.mark.parametrize(
    ("table", "cells"),
    [
        (objects(2.5, True, 1, pandas.NA), [2.5, True, 1, None]),
        (objects("a", 1, float("nan")), ["a", 1, None]),
        (objects(date(2024, 1, 1), NOON), ["2024-01-01", "2024-01-02T12:00:00+00:00"]),
        (objects({"a": 1}, {"a": "x"}, {1: 2}), [{"a": 1}, {"a": "x"}, {"1": 2}]),
        (pandas.DataFrame({"x": MONTHS}), ["2024-01", None]),
        (pandas.DataFrame({"x": pandas.Categorical(MONTHS)}), ["2024-01", None]),
        (pandas.DataFrame({"x": pandas.cut([1, 9], [0.5, 2.5])}), ["(0.5, 2.5]", None]),
        (polars.DataFrame({"x": polars.Series(["a", {}], dtype=polars.Object)}), ["a", {}]),
        (pyarrow.table({"x": pyarrow.RunEndEncodedArray.from_arrays([2], ["a"])}), ["a", "a"]),
    ],
)
def test_a_cell_keeps_its_own_value(table, cells):
    assert repr([row["metadata"]["x"] for row in rows_of(table)]) == repr(cells)


def test_the_columns_that_a_datasets_format_hides_stay_hidden():
    columns = {"x": ["a"], "y": ["b"], "z": ["c"]}
    dataset = datasets.Dataset.from_dict(columns).with_format(None, ["y"])
    assert rows_of(dataset)[0]["metadata"] == {"x": "a", "y": "b"}
    joined = frame_of(dataset).with_columns(pyarrow.table({"new": [1]}))
    assert (joined[0], joined.column_names) == ({"y": "b", "new": 1}, [*columns, "new"])


def test_pandas_reads_its_nested_columns_back_as_the_docs_say():
    frame, file = pandas.DataFrame({"x": [1]}), io.BytesIO()
    vectors = pyarrow.array([[0.5]], pyarrow.list_(pyarrow.float32(), 1))
    frame_of(frame).with_columns(pyarrow.table({"embedding": vectors})).to_parquet(file)
    found = pandas.read_parquet(file, to_pandas_kwargs={"ignore_metadata": True})
    assert list(found["embedding"][0]) == [0.5]
