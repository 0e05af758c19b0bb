"""An Excel workbook: reading one sheet's rows as the text that was typed."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from decimal import Decimal
from itertools import chain, islice, repeat
from tempfile import TemporaryFile
from typing import IO, Any

from msgspec.structs import replace
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape

from batchmill.inputs import cells, header
from batchmill.inputs.workbook_parts import SharedString, SharedStrings, TooLarge, WorkbookReader
from batchmill.protocol import MAX_ROW_CHARACTERS, InputRow, Refusal

_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")  # the formats that only add zeros, or a percent sign


def records_of(
    stream: IO[bytes], needed: Sequence[str], accept: Callable[[header.Layout, str], None]
) -> Iterator[InputRow]:
    """`accept` is shown the layout, and a note if other sheets are skipped, before any row."""
    with TemporaryFile() as scratch:
        strings = SharedStrings(scratch)
        book = WorkbookReader(stream, strings, formulas=False).wb
        title, layout, note = _chosen(book, needed)
        accept(layout, note)

        def with_formulas() -> Generator[Any, None, None]:
            again = WorkbookReader(stream, strings, formulas=True).wb
            yield from enumerate(_rows(again[title]), start=1)

        with closing(_rows(book[title])) as rows, closing(with_formulas()) as formulas:
            yield from _records(rows, formulas, layout, needed)


def _chosen(book: Any, needed: Sequence[str]) -> tuple[str, header.Layout, str]:
    """The one visible sheet that has the needed columns, or else the first."""
    layouts = {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            layout = header.layout_of_sheet(_sample(sheet), needed)
            if layout.header:
                layouts[sheet.title] = layout
    if not layouts:
        raise ValueError(f"no visible sheet has a cell in its first {header.SAMPLE_LINES} rows")
    fitting = [
        title
        for title, layout in layouts.items()
        if all(cells.spellings_of(name, layout.header) for name in needed)
    ]
    title = next(iter(fitting or layouts))
    if len(fitting) > 1:
        doubt = (
            f"the rows could be those of any of the sheets {cells.listed(fitting)}; hide the "
            "others, or save each as a file of its own"
        )
        layouts[title] = replace(layouts[title], doubt=doubt)
    others = cells.listed(each for each in layouts if each != title)
    return title, layouts[title], others and f"the sheet {title!r} is read, and not {others}"


def _sample(sheet: Any) -> list[list[str]]:
    sample = []
    room = header.SAMPLE_CHARACTERS
    with closing(_rows(sheet)) as rows:
        for row in islice(rows, header.SAMPLE_LINES):
            texts = _texts_of(row)
            if (room := room - sum(map(len, texts))) < 0:
                break
            sample.append(texts)
    return sample


def _rows(sheet: Any) -> Generator[Sequence[Any], None, None]:
    sheet.reset_dimensions()  # some programs write wrong ones, and rows beyond them would be lost
    yield from sheet.iter_rows()


def _records(
    rows: Iterator[Sequence[Any]],
    formulas: Iterator[tuple[int, Sequence[Any]]],
    layout: header.Layout,
    needed: Sequence[str],
) -> Iterator[InputRow]:
    given = layout.header
    names = cells.distinct(given, needed)
    asked = {found for name in needed for found in cells.spellings_of(name, given)} or set(names)
    folded_header = [cells.folded(name) for name in given[: header.width_of(given)]]
    for line, row in islice(enumerate(rows, start=1), layout.line, None):
        texts = _texts_of(row)
        # A program that writes formulas leaves their values to Excel.
        blank = [at for at, c in enumerate(row) if c.value is None and c is not EMPTY_CELL]
        unworked = []
        if blank := [at for at in blank if row[at].data_type == "n"]:
            written = next(each for number, each in formulas if number == line)
            unworked = [at for at in blank if written[at].data_type == "f"]
            for at in unworked:
                texts[at] = str(getattr(written[at].value, "text", written[at].value))
        if not (width := header.width_of(texts)) or (
            len(folded_header) > 1 and header.is_header_again(texts, folded_header, line)
        ):
            continue
        if width > len(given):
            given = given + [""] * (width - len(given))
            names = cells.distinct(given, needed)
        columns = zip(names, given, chain(texts, repeat("")), strict=False)
        record = {name: text for name, title, text in columns if title or text}
        lacking = [row[at].coordinate for at in unworked if names[at] in asked]
        yield InputRow(record, line, refusal=_no_value(lacking[0]) if lacking else None)


def _no_value(cell: str) -> Refusal:
    return Refusal(
        f"the formula in {cell} has no saved value; open the workbook in a spreadsheet, and save it"
    )


def _texts_of(row: Sequence[Any]) -> list[str]:
    """Every cell may point to one long string, so they are measured before they are read."""
    if sum(c.value.size for c in row if isinstance(c.value, SharedString)) > MAX_ROW_CHARACTERS:
        raise TooLarge(f"row {row[-1].row} has over {MAX_ROW_CHARACTERS:,} bytes of text")
    return list(map(_text_of, row))


def _text_of(cell: Any) -> str:
    value = cell.value.read() if isinstance(cell.value, SharedString) else cell.value
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _spelled(value, cell.number_format)
    if isinstance(value, datetime) and value.time() == time.min:
        value = value.date() if is_datetime(cell.number_format.lower()) == "date" else value
    return cells.text_of(cells.plain(value))


def _spelled(value: float, number_format: str) -> str:
    """With the zeros and the percent sign that the cell shows, but never rounded to fit it."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's precision
    parts = _DIGITS.fullmatch(number_format)
    digits, decimals, percent = parts.groups("") if parts else ("", "", "")
    whole, _, fraction = f"{abs(number).scaleb(2 if percent else 0):f}".partition(".")
    fraction = fraction.ljust(len(decimals), "0")
    return (
        f"{'-' * (number < 0)}{whole.zfill(len(digits))}{'.' * bool(fraction)}{fraction}{percent}"
    )
