import enum
import os
import subprocess
import sys
import threading
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import numpy as np
from PIL import Image

from batchmill.programs import ProgramRow
from batchmill.programs.row_keys import RowKeys
from tests.batchmill.programs.scripted import ScriptedBatch
from tests.support.queue import ROOT

Colour = enum.Enum("Colour", "RED BLUE")
VALUES = [
    *(None, True, 1, 1.0, "1", b"1", Decimal(1), Decimal("1.0"), 2**70, 1j, UUID(int=1)),
    *(float("nan"), float("inf"), "nan", {"$float": "nan"}, "\ud800", "\ud801", "é"),
    *([1], (1,), {1}, {"a", "b", "c", "d", 1}, {1: 1}, {"1": 1}, {(1, 2): {frozenset("abc")}}),
    *(date(2020, 1, 2), datetime(2020, 1, 2), datetime(2020, 1, 2, tzinfo=UTC), "2020-01-02"),
    *(time(1), timedelta(1), Colour.RED, Colour.BLUE, object()),
    *(np.int8(7), np.zeros(2000), np.eye(1, 2000, 1000)[0], np.array(["a", None])),
    *(np.datetime64(1, "ns"), np.timedelta64(1, "ns"), np.longdouble(3), np.bytes_(b"x")),
    *(Image.new("L", (2, 2), 0), Image.new("L", (2, 2), 9), threading.Lock()),
    *(SimpleNamespace(a=1), SimpleNamespace(a=2), [10**5000, 1], [10**5000, 2]),
]


def keys_of(*pages):
    with closing(RowKeys()) as keys:
        return [key for page in pages for key in keys.of(page)]


def all_keys():
    return [keys_of([ProgramRow({"v": value}, 1)])[0].hex() for value in VALUES]


def test_values_that_differ_have_keys_that_differ_and_another_process_finds_the_same():
    code = f"from {__name__} import all_keys; print(*all_keys())"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    assert printed.decode().split() == all_keys()
    assert len(set(all_keys())) == len(VALUES)


def test_equal_rows_and_rows_that_cannot_be_compared_are_told_apart_across_pages():
    circle = []
    circle.append(circle)
    rows = [ProgramRow({"v": v}, 1) for _ in range(100) for v in (1, object(), circle, 10**5000)]
    keys = keys_of(rows[:7], rows[7:])
    assert (len(set(keys)), keys) == (400, keys_of(rows))


def test_a_key_follows_the_id_and_not_the_file_the_line_or_the_order_of_columns():
    def key(values, line=1, **more):
        return keys_of([ProgramRow(values, line, **more)])

    assert key({"a": 1, "b": 2}) == key({"b": 2, "a": 1}, 9, file="f") != key({"a": 1})
    assert key({"a": 1}, id="x") == key({"a": 2}, id="x") != key({"a": 1}, id="y")


async def test_a_program_that_changes_its_row_changes_neither_a_key_nor_the_input():
    async def program(row, llm):
        row["n"] = object()

    batch, rows = ScriptedBatch(cache="c", room=1), [{"n": 1}, {"n": 2}]
    await batch.outcomes(program, rows)
    assert batch.keys == keys_of([ProgramRow({"n": 1}, 1), ProgramRow({"n": 2}, 2)])
    assert rows == [{"n": 1}, {"n": 2}]
