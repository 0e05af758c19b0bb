"""Finding the header of a table, and for a CSV or TSV its delimiter."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

from msgspec import Struct
from msgspec.structs import replace

from batchmill.inputs.cells import MAX_COLUMNS, folded, spellings_of
from batchmill.protocol import MAX_ROW_CHARACTERS

DELIMITERS = ",;\t|"
# The header must be within both of these.
SAMPLE_LINES = 100
SAMPLE_CHARACTERS = 1 << 20
WIDE_TITLE_ROWS = 5  # a header is among so many rows, if one above it is no shorter
NO_DELIMITER = "\ud800"  # no file's text holds it

_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,:/-]*\s*")  # or a date, or a time


class Layout(Struct, frozen=True):
    delimiter: str = ","
    line: int = 0  # the header's last
    header: list[str] = []
    spaced: bool = False  # whether a space follows each delimiter
    title: str = ""  # the first text above the header
    quoted: bool = False  # whether a name is in quotes
    rival: int = 0  # a later line that is the header if this one is a title
    doubt: str = ""  # why this is only the likelier of two, and so no batch can be read by it
    is_sure: bool = False  # whether it is plainly a table, with no column named to show it


class _SampleRow(Struct, frozen=True):
    line: int
    cells: list[str]
    quoted: bool = False

    @property
    def is_spaced(self) -> bool:
        """As in a sentence, whose commas each have a space after them."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


class _Candidate(Struct, frozen=True):
    layout: Layout
    rows_above: int
    set_apart: bool  # by an empty row above it
    is_table: bool  # whether most rows below have as many cells
    is_names: bool  # whether it has rows below it, and no number in it
    stands_out: bool  # by an empty row above it and none below, or by heading numbers
    outranks: bool  # whether it may be preferred to a row above that also names the columns


def find_layout(
    lines: Iterator[str], needed: Sequence[str], quoted: bool | None
) -> tuple[Layout, Iterator[str]]:
    """The layout, and the lines under the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    read: list[str] = []
    room = SAMPLE_CHARACTERS
    for line in islice(lines, SAMPLE_LINES):
        read.append(line)
        if (room := room - len(line)) < 0:
            break
    if room < 0 and not any(map(str.strip, read[:-1])):
        raise ValueError(f"line {len(read)}: a header has at most {SAMPLE_CHARACTERS:,} characters")
    sample = read[:-1] if room < 0 else read
    layout = _layout_among(
        {each: list(_split(sample, each, quoted)) for each in DELIMITERS}, needed
    )
    if len(layout.header) > MAX_COLUMNS:
        raise ValueError(f"line {layout.line}: the header has over {MAX_COLUMNS:,} columns")
    return layout, chain(read[layout.line :], lines)


def layout_of_sheet(sample: Sequence[list[str]], needed: Sequence[str]) -> Layout:
    """The layout of a sheet's first rows, which are filled out as in a CSV saved from it."""
    width = max(map(width_of, sample), default=0)
    rows = [_SampleRow(n, [*cells, *[""] * width][:width]) for n, cells in enumerate(sample, 1)]
    return _layout_among({",": rows}, needed)


def width_of(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def is_header_again(cells: list[str], folded_header: list[str], line: int) -> bool:
    """Tables that were joined keep their headers in the middle."""
    if len(cells[0]) > SAMPLE_CHARACTERS or folded(cells[0]) not in folded_header:
        return False
    names = [folded(cell.strip(' "')) for cell in cells[: width_of(cells)]]
    if names != folded_header and sorted(names) == sorted(folded_header):
        raise ValueError(
            f"line {line}: the header comes again in another order; give each table as a "
            "file of its own"
        )
    return names == folded_header


def _split(sample: list[str], delimiter: str, quoted: bool | None) -> Iterator[_SampleRow]:
    quoting = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    reader = csv.reader(sample, delimiter=delimiter, quoting=quoting)  # type: ignore[arg-type]
    try:
        for cells in reader:
            text = sample[reader.line_num - 1]
            if reader.line_num > 1 or text[:-2] != "sep=":  # a hint for Excel
                in_quotes = text.removesuffix("\n") != delimiter.join(cells)
                yield _SampleRow(reader.line_num, cells, in_quotes)
    except csv.Error:
        pass  # reading the rows names its line


def _layout_among(samples: dict[str, list[_SampleRow]], needed: Sequence[str]) -> Layout:
    def ranked(names: Sequence[str]) -> list[_Candidate]:
        found = [c for each, rows in samples.items() for c in _candidates(rows, each, names)]
        return sorted(found, key=lambda c: (c.layout.line, not c.is_table, -len(c.layout.header)))

    if found := ranked(needed):
        return _header_among(_without_sentences(_without_comments(found)))
    found = _without_sentences(ranked(()))  # only for the message that lists the columns
    return max(found, key=lambda each: each.is_table).layout if found else Layout()


def _without_comments(found: list[_Candidate]) -> list[_Candidate]:
    """A line that starts with `#` is a header only if the rows below it have its columns."""
    kept = [
        each
        for each in found
        if not each.layout.header[0].startswith("#") or (each.is_table and not each.layout.spaced)
    ]
    return kept if any(each.is_table for each in kept) else found


def _without_sentences(found: list[_Candidate]) -> list[_Candidate]:
    """A title such as `Spring survey, 2024` can pass for a header of two names."""
    header = next((c for c in found if c.is_table and not c.layout.spaced), None)
    if header is None or not (header.is_names and header.outranks):
        return found
    best = {each.layout.line: each for each in reversed(found)}
    titles = {
        line: each
        for line, each in best.items()
        if line < header.layout.line
        and each.layout.spaced
        and list(map(folded, each.layout.header)) != list(map(folded, header.layout.header))
    }
    if header.stands_out or not any(each.is_table for each in titles.values()):
        return [each for each in found if each.layout.line not in titles]
    return [
        replace(c, layout=replace(c.layout, rival=header.layout.line))
        if c.layout.line in titles
        else c
        for c in found
    ]


def _header_among(found: list[_Candidate]) -> Layout:
    """The first, unless it is a single name that is plainly a title."""
    first = found[0]
    wider = next((each for each in found if each.is_table and each.outranks), None)
    if wider is None or width_of(first.layout.header) > 1:
        return first.layout
    padded = len(first.layout.header) > 1  # as a spreadsheet saves a title
    is_next = wider.rows_above == first.rows_above + 1
    if wider.set_apart and (padded or is_next):
        return wider.layout
    if wider.set_apart or padded or is_next:
        doubt = (
            f"the header could be line {first.layout.line} or line {wider.layout.line}; if it is "
            f"line {wider.layout.line}, delete the lines above it; if not, name every column, "
            f"and in a CSV put each cell that holds {wider.layout.delimiter!r} in double quotes"
        )
        return replace(wider.layout, doubt=doubt)
    return first.layout


def _candidates(
    sample: list[_SampleRow], delimiter: str, needed: Sequence[str]
) -> Iterator[_Candidate]:
    """Each row that names the needed columns, and has only what may be titles above it."""
    widths = {row.line: width_of(row.cells) for row in sample}
    after_gap = {row.line for above, row in pairwise(sample) if not widths[above.line]}
    rows = [row for row in sample if widths[row.line]]
    for at, row in enumerate(rows):
        below, width, set_apart = rows[at + 1 :], widths[row.line], row.line in after_gap
        no_shorter = [each for each in rows[:at] if widths[each.line] >= width]
        if set_apart and at == 1 and widths[rows[0].line] == 1:
            no_shorter = []
        if no_shorter and at > WIDE_TITLE_ROWS:
            continue
        spaced = row.is_spaced
        header = [cell.strip().strip('"' if spaced else "") for cell in row.cells]
        if not all(spellings_of(name, header) for name in needed):
            continue
        fits = 2 * sum(len(each.cells) == len(header) for each in below) >= len(below)
        is_names = bool(below) and not any(map(_NUMBER.fullmatch, header))
        stands_out = is_names and (
            (set_apart and below[0].line not in after_gap) or _has_numbers(below)
        )
        if no_shorter and not (fits and is_names and (stands_out or _unlike(no_shorter, row))):
            continue
        title = delimiter.join(rows[0].cells).strip(f"{delimiter} ") if at else ""
        # With one column, a delimiter can only be part of the text.
        between = delimiter if len(header) > 1 else NO_DELIMITER
        is_even = all(len(each.cells) == len(header) for each in below)
        is_sure = width > 1 and is_even and is_names and not spaced
        layout = Layout(between, row.line, header, spaced, title, row.quoted, is_sure=is_sure)
        outranks = not no_shorter or (_unlike(no_shorter, row) and _is_tidy(row, below))
        yield _Candidate(layout, at, set_apart, width > 1 and fits, is_names, stands_out, outranks)


def _has_numbers(rows: list[_SampleRow]) -> bool:
    """Whether a whole column is numbers."""
    columns = zip(*(row.cells for row in rows), strict=False)
    return any(all(map(_NUMBER.fullmatch, column)) for column in columns)


def _is_tidy(header: _SampleRow, below: list[_SampleRow]) -> bool:
    """As a program writes a table. In one that was typed, spaces tell nothing about titles."""
    names = header.cells[: width_of(header.cells)]
    is_plain = all(name == name.strip() for name in names) and len(set(names)) == len(names)
    return is_plain and 10 * sum(row.is_spaced for row in below) <= len(below)


def _unlike(above: Iterable[_SampleRow], row: _SampleRow) -> bool:
    return all(len(a.cells) != len(row.cells) or (a.is_spaced and not row.is_spaced) for a in above)
