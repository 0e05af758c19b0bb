"""What a program returns, through to the columns of an Arrow table."""

import dataclasses
import enum
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pandas
import pyarrow
import pydantic
import pytest

from batchmill.inputs import Record
from batchmill.outputs import GivenRow, LinePacker, TableBuilder, arrow_table, program_form
from batchmill.outputs.program_lines import MAX_NEW_COLUMNS
from batchmill.processes import ProcessPool
from batchmill.programs import RowOutcome
from batchmill.protocol import InputRow

PARIS = ZoneInfo("Europe/Paris")
NOON = datetime(2024, 7, 1, 12, 0, 0, 5)


class Grade(enum.Enum):
    GOOD = "good"


@dataclasses.dataclass
class Point:
    x: int
    day: date


class Pair(NamedTuple):
    x: int
    day: date


class Stored(msgspec.Struct):
    x: int
    day: date


class Checked(pydantic.BaseModel):
    x: int
    day: date


class Raising:
    def tolist(self):
        raise RuntimeError("no list")


def table_of(lines):
    form = program_form(with_input=False)
    packer = LinePacker(form)
    with closing(TableBuilder(form)) as builder, ProcessPool(0) as pool:
        for index, line in enumerate(lines):
            row = GivenRow(InputRow(Record({}), index + 1), "id", {})
            builder.add([packer.pack(row, RowOutcome(index, [line]))[0]])
        return arrow_table(builder.table(), pool)


def holding_itself():
    cell = []
    cell.append(cell)
    return cell


POINT = {"x": 1, "day": date(2024, 2, 29)}
KEPT = {
    "naive": ([NOON, None, pandas.NaT], "timestamp[us]", [NOON, None, None]),
    "zone": ([NOON.replace(tzinfo=PARIS)], "timestamp[us, tz=Europe/Paris]", None),
    "zones": (
        [NOON.replace(tzinfo=PARIS), NOON.replace(tzinfo=timezone(timedelta(hours=-3)))],
        "timestamp[us, tz=UTC]",
        None,
    ),
    "pandas": ([pandas.Timestamp(NOON, tz="UTC")], "timestamp[us, tz=UTC]", None),
    "numpy times": ([numpy.datetime64(NOON, "ns")], "timestamp[us]", [NOON]),
    "date": ([date(1, 1, 1)], "date32[day]", None),
    "time": ([time(1, 2, 3, 4)], "time64[us]", None),
    "duration": ([timedelta(-1, 2, 3), pandas.Timedelta(1, "s")], "duration[us]", None),
    "decimal": ([Decimal("1.50"), Decimal("-1E+3"), Decimal("0.001")], "decimal128(7, 3)", None),
    "decimal and int": ([Decimal("1.5"), 0], "decimal128(17, 1)", None),
    "bytes": ([b"\xff", bytearray(b"a")], "binary", None),
    "int and float": ([1, 2.5, float("inf")], "double", None),
    "long": ([2**63 - 1, numpy.int8(1)], "int64", None),
    "float32": ([numpy.array([0.5, 2], "float32")], "list<item: float>", [[0.5, 2]]),
    "matrix": ([numpy.eye(1, dtype="int32")], "list<item: list<item: int32>>", [[[1]]]),
    "numpy": ([numpy.bool_(True)], "bool", None),
    "numpy text": ([numpy.str_("a")], "string", None),
    "enum": ([Grade.GOOD, Path("a/b")], "string", ["good", "a/b"]),
    "lists": ([[], (1,), {3, 2.5}], "list<item: double>", [[], [1], [2.5, 3]]),
    "classes": (
        [kind(**POINT) for kind in (Point, Pair, Stored, Checked, dict)],
        "struct<x: int64, day: date32[day]>",
        [POINT] * 5,
    ),
    "keys": (
        [{"a": 1}, {2: b"x"}],
        "struct<a: int64, 2: binary>",
        [{"a": 1, "2": None}, {"a": None, "2": b"x"}],
    ),
    "mixed": (
        [1, "a", [date(2024, 1, 2)], NOON.replace(tzinfo=UTC), True, 2**64, timedelta.max],
        "string",
        [
            *("1", "a", '["2024-01-02"]', "2024-07-01T12:00:00.000005+00:00", "true"),
            *(str(2**64), str(timedelta.max)),
        ],
    ),
    "wide decimals": ([Decimal("1E+30"), Decimal("1E-9")], "string", [f"{10**30}", "0.000000001"]),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_returned_value_keeps_its_type(case):
    values, kind, expected = KEPT[case]
    column = table_of({"x": value} for value in values)["x"]
    assert (str(column.type), column.to_pylist()) == (kind, expected or values)


UNFIT = {
    "object": (object, "no type for a object"),
    "function": (lambda: [print], "no type for a builtin_function_or_method"),
    "surrogate": (lambda: {"a": "\ud800"}, "not Unicode"),
    "surrogate key": (lambda: {"\ud800": 1}, "not Unicode"),
    "same keys": (lambda: {1: 1, "1": 2}, "the same as text"),
    "circle": (holding_itself, "holds itself"),
    "digits": (lambda: 10**5000, "4300 digits"),
    "raising": (Raising, "no list"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_value_that_cannot_be_a_cell_costs_only_its_row(case):
    make, cause = UNFIT[case]
    table = table_of([{"x": 1}, {"y": "lost", "x": make()}, {"x": 3}])
    assert (
        table["x"].equals(pyarrow.chunked_array([[1, None, 3]])) and "y" not in table.schema.names
    )
    assert table["error_code"].to_pylist() == [None, "invalid_value", None]
    assert (
        "line 2: the program's `x`" in (message := table["error"][1].as_py()) and cause in message
    )


def test_rows_with_different_keys_share_their_columns_up_to_a_limit():
    many = dict.fromkeys(map(str, range(MAX_NEW_COLUMNS)))
    table = table_of([{"a": 1}, many, {"b": "x", "a": 2}])
    assert table.select(["a", "b"]).to_pydict() == {"a": [1, None, 2], "b": [None, None, "x"]}
    assert "over 2,000 columns" in table["error"][1].as_py()
