"""CSV and TSV: reading each row under the header as text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from tempfile import TemporaryFile

from msgspec import Struct

from batchmill.inputs.cells import MAX_COLUMNS, distinct, folded
from batchmill.inputs.header import Layout, is_header_again, width_of
from batchmill.inputs.text import BYTE_ORDER_MARK
from batchmill.protocol import MAX_ROW_CHARACTERS, MAX_VALUES, InputRow, Refusal

_STRAY_QUOTE = (
    "a cell starts with a double quote and does not end with one; put the whole cell in "
    'double quotes, and write each one inside it as ""'
)


class UnclearQuotes(ValueError):
    """Only an option can say whether they enclose cells."""


class _TableRow(Struct, frozen=True):
    line: int
    text: list[str]  # its lines
    cells: list[str]
    problem: str | None
    is_too_large: bool = False


class _RowTooLarge(csv.Error):
    pass


def records_of(
    layout: Layout, lines: Iterator[str], needed: Sequence[str], quoted: bool | None
) -> Iterator[InputRow]:
    """If `quoted` is None, the whole file decides."""
    header = layout.header
    names = distinct(header, needed)
    named = width_of(header)
    folded_header = [folded(name) for name in header[:named]]
    first = layout.line + 1
    rows = _either_way(layout, lines) if quoted is None else _rows(layout, lines, first, quoted)
    for row in rows:
        cells, problem = row.cells, row.problem
        if problem and len(row.text) > 1:  # there is no telling where the next row starts
            raise ValueError(f"line {row.line}: {problem}")
        if not width_of(cells) or _is_header_again(row, folded_header):
            continue
        if not problem and not _fits(cells, header):
            problem = (
                f"the row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header has "
                f"{named}; a cell that holds {layout.delimiter!r} or a line break must be in "
                "double quotes, and an empty cell still needs its delimiter"
            )
        columns = zip(names, header, cells, strict=False)
        record = {name: cell for name, given, cell in columns if given or cell}
        refusal = Refusal(problem, status=413 if row.is_too_large else 400) if problem else None
        yield InputRow(record, row.line, refusal=refusal)


def _fits(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) or (
        len(cells) >= width_of(header) and width_of(cells) <= len(header)
    )


def _is_header_again(row: _TableRow, header: list[str]) -> bool:
    if len(header) < 2 and not row.text[0].startswith(BYTE_ORDER_MARK):
        return False  # one word may well be a cell
    return is_header_again(row.cells, header, row.line)


def _rows(layout: Layout, lines: Iterator[str], line: int, quoted: bool) -> Iterator[_TableRow]:
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        while text := next(lines, ""):
            size = len(text) + (size if taken else 0)
            taken.append(text)
            if size > MAX_ROW_CHARACTERS:
                raise _RowTooLarge(f"the row is over {MAX_ROW_CHARACTERS:,} characters")
            if len(taken) > MAX_VALUES:
                raise _RowTooLarge(f"the row is over {MAX_VALUES:,} lines")
            if _has_too_many_cells(text, layout.delimiter, quoted, in_quotes=len(taken) > 1):
                raise _RowTooLarge(f"the row has over {MAX_COLUMNS:,} cells")
            yield text.removeprefix(BYTE_ORDER_MARK) if len(taken) == 1 else text

    reader = None
    while True:
        reader = reader or csv.reader(
            feed(),
            delimiter=layout.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=layout.spaced,
            strict=True,
        )
        try:
            row = _TableRow(line, taken, next(reader), None)
        except StopIteration:
            return
        except _RowTooLarge as error:
            cause = f"{error}, or a quote is never closed" if len(taken) > 1 else str(error)
            row, reader = _TableRow(line, taken, _split(taken[0], layout), cause, True), None
        except csv.Error:
            row, reader = _TableRow(line, taken, _split(taken[0], layout), _STRAY_QUOTE), None
        yield row
        line += len(taken)
        taken = []


def _has_too_many_cells(text: str, delimiter: str, quoted: bool, in_quotes: bool) -> bool:
    """Counted without splitting the line, which could take twenty times its size."""
    if len(text) < MAX_COLUMNS or text.count(delimiter) < MAX_COLUMNS:
        return False
    between = re.escape(delimiter)
    cell = f'(?: *+"(?:[^"]++|"")*+)?+[^{between}]*+{between}'
    return not quoted or bool(re.match(f"(?:{cell}){{{MAX_COLUMNS}}}+", '"' * in_quotes + text))


def _split(text: str, layout: Layout) -> list[str]:
    text = text.removeprefix(BYTE_ORDER_MARK).removesuffix("\n")
    return text.split(layout.delimiter, MAX_COLUMNS)


def _either_way(layout: Layout, lines: Iterator[str]) -> Iterator[_TableRow]:
    """Many programs write TSV with no quoting. From the first quote on, rows wait on disk."""
    for row in _rows(layout, lines, layout.line + 1, quoted=False):
        if any(cell.startswith('"') for cell in row.cells):
            break
        yield row
    else:
        return
    with TemporaryFile("w+", encoding="utf-8", newline="\n") as rest:
        for text in chain(row.text, lines):
            rest.write(text if text.endswith("\n") else text + "\n")
        rest.seek(0)
        quoted = _is_quoted(layout, _rows(layout, rest, row.line, quoted=True), row.line)
        rest.seek(0)
        yield from _rows(layout, rest, row.line, quoted)


def _is_quoted(layout: Layout, rows: Iterable[_TableRow], line: int) -> bool:
    """Whether quotes enclose cells. Some row must show it, and none the opposite."""
    shown = {True: layout.line} if layout.quoted else {}
    for row in rows:
        as_text = [_split(text, layout) for text in row.text if text.strip()]
        if as_text in ([], [row.cells]) and not row.problem:
            continue
        fits_as_text = all(_fits(cells, layout.header) for cells in as_text)
        if row.problem:
            if not row.is_too_large or len(row.text) > 1:
                shown.setdefault(False, row.line)
        elif _fits(row.cells, layout.header) != fits_as_text:
            shown.setdefault(not fits_as_text, row.line)
        elif any('"' in c and c.replace('"', '""') + '"' in "".join(row.text) for c in row.cells):
            shown.setdefault(True, row.line)
    if len(shown) == 1:
        return True in shown
    cause = f"line {line}: the double quotes could enclose a cell or be part of its text"
    if shown:
        cause = f"line {shown[True]} has quoted cells, and line {shown[False]} a stray quote"
    raise UnclearQuotes(cause)
