"""What goes into a program for one row, and what comes out."""

from typing import Any

from msgspec import Struct

from batchmill.protocol import RowError, Usage


class ProgramRow(Struct, frozen=True):
    values: dict[str, Any]  # by column
    line: int  # in its file or table, from 1
    file: str = ""  # if the input has several
    id: str | None = None  # from the `id_column`
    error: RowError | None = None  # why it cannot run, if its reader found it bad


class RowOutcome(Struct, frozen=True):
    index: int  # the row's place in the input, from 0
    lines: list[dict[str, Any]]  # the new columns of each row that it becomes; none after an error
    error: RowError | None = None
    calls: int = 0
    usage: Usage = Usage()  # of all its calls
    flags: tuple[str, ...] = ()  # that any of its calls had
