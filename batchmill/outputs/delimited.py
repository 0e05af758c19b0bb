"""A table as CSV or TSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from functools import partial
from typing import IO, Any

from batchmill.inputs import cells
from batchmill.outputs.table import Table, TableLayout
from batchmill.processes import ProcessPool
from batchmill.protocol import numbers_in

# Some spreadsheets trim a cell first, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%?")


def write_delimited(file: IO[bytes], table: Table, delimiter: str, pool: ProcessPool) -> None:
    # Without a byte-order mark, Excel reads UTF-8 as the machine's own code page.
    file.write("\ufeff".encode() + _text([list(table.layout.columns)], delimiter))
    for text in pool.map(partial(_page_text, table.layout, delimiter), table.pages()):
        file.write(text)


def _page_text(layout: TableLayout, delimiter: str, page: list[bytes]) -> bytes:
    return _text(layout.lines(page), delimiter)


def _text(lines: Iterable[list[Any]], delimiter: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(map(_inert, line) for line in lines)
    return text.getvalue().encode()


def _inert(cell: object) -> object:
    if cell is None or type(cell) is int:  # csv writes these as `text_of` would
        return cell
    text = cells.text_of(numbers_in(cell) if isinstance(cell, bytes) else cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(line: dict[str, Any]) -> dict[str, Any]:
    """The cells of a written line, without the apostrophe that kept one from being a formula."""
    return {
        name: cell[1:] if str(cell)[:1] == "'" and _FORMULA.match(cell, 1) else cell
        for name, cell in line.items()
    }
