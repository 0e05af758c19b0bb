"""CSV and TSV: finding the header, and reading each row under it as text."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from msgspec import Struct

from batchmill.errors import Refusal
from batchmill.inputs.cells import distinct, spellings_of
from batchmill.inputs.text import BYTE_ORDER_MARK
from batchmill.rows import MOST_CHARACTERS, Item

DELIMITERS = ",;\t|"
SAMPLE_LINES = 100  # the header must be among them
_NO_DELIMITER = "\ud800"  # no file's text holds it


class Layout(Struct, frozen=True):
    delimiter: str = ","
    line: int = 0  # the header's last
    header: list[str] = []
    spaced: bool = False  # whether a space follows each delimiter
    title: str = ""  # the first text above the header


def find_layout(lines: Iterator[str], needed: Sequence[str]) -> tuple[Layout, Iterator[str]]:
    """The layout, and the lines under the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    sample = list(islice(lines, SAMPLE_LINES))
    layout = _best(sample, needed) or _best(sample, ()) or Layout()
    return layout, chain(sample[layout.line :], lines)


def _best(sample: list[str], needed: Sequence[str]) -> Layout | None:
    ranked = (each for delimiter in DELIMITERS for each in _candidates(sample, delimiter, needed))
    return max(ranked, key=lambda each: each[0], default=(None, None))[1]


def _candidates(
    sample: list[str], delimiter: str, needed: Sequence[str]
) -> Iterator[tuple[tuple[bool, int, int], Layout]]:
    """Each row that names the needed columns and has only titles above it, with its rank."""
    reader = csv.reader((line[:MOST_CHARACTERS] for line in sample), delimiter=delimiter)
    rows = []
    try:
        for cells in reader:
            if filled := sum(bool(cell.strip()) for cell in cells):
                rows.append((reader.line_num, filled, cells))
    except csv.Error:
        pass  # reading the rows names its line
    widest, previous = 0, 0
    for at, (line, filled, cells) in enumerate(rows):
        set_apart = widest == 1 and at == 1 and line > previous + 1
        header = [cell.strip() for cell in cells]
        spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        if spaced:
            header = [name.strip('"') for name in header]
        if (filled > widest or set_apart) and all(spellings_of(name, header) for name in needed):
            below = [len(row) == len(cells) for _, _, row in rows[at + 1 :]]
            is_table = filled > 1 and 2 * sum(below) >= len(below)
            title = " ".join(rows[0][2]).strip() if at else ""
            # With one column, a delimiter can only be part of the text.
            between = delimiter if len(cells) > 1 else _NO_DELIMITER
            yield (is_table, -line, filled), Layout(between, line, header, spaced, title)
        widest, previous = max(widest, filled), line


def records_of(layout: Layout, lines: Iterator[str], needed: Sequence[str]) -> Iterator[Item]:
    header = layout.header
    names = distinct(header, needed)
    named = max((at + 1 for at, name in enumerate(header) if name), default=0)
    for line, cells, problem in _rows(layout, lines):
        if not any(cell.strip() for cell in cells):
            continue
        # Files joined with `cat` keep their headers in the middle.
        if named > 1 and [cell.strip().lstrip(BYTE_ORDER_MARK) for cell in cells] == header:
            continue
        if not problem and (len(cells) < named or "".join(cells[len(header) :]).strip()):
            problem = (
                f"the row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header has "
                f"{named}; a cell that holds {layout.delimiter!r} or a line break must be in "
                "double quotes, and an empty cell still needs its delimiter"
            )
        columns = zip(names, header, cells, strict=False)
        record = {name: cell for name, given, cell in columns if given or cell}
        yield Item(record, line, refusal=Refusal(problem) if problem else None)


def _rows(layout: Layout, lines: Iterator[str]) -> Iterator[tuple[int, list[str], str | None]]:
    """Each row's first line, its cells, and what is wrong with its quotes."""
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while text := (again.popleft() if again else next(lines, "")):
            taken.append(text)
            if len(text) > MOST_CHARACTERS:
                raise csv.Error("a line is over the limit")
            yield text

    delimiter, line = layout.delimiter, layout.line + 1
    reader = None
    while True:
        reader = reader or csv.reader(
            feed(), delimiter=delimiter, skipinitialspace=layout.spaced, strict=True
        )
        cells, problem = None, None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = _explained(error)
        # Many programs write TSV with no quoting at all, so a quote there may be only text.
        if delimiter == "\t" and (problem or _are_rows(taken, len(layout.header))):
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells, problem = None, problem if len(taken[0]) > MOST_CHARACTERS else None
        if cells is None:
            if len(taken) > 1:  # there is no telling where the next row starts
                raise ValueError(f"line {line}: {problem}")
            cells, reader = taken[0].removesuffix("\n").split(delimiter), None
        yield line, cells, problem
        line += len(taken)
        taken.clear()


def _are_rows(lines: Iterable[str], width: int) -> bool:
    """Whether there are several lines, each with the cells of a whole row."""
    tabs = [line.count("\t") for line in lines]
    return len(tabs) > 1 and set(tabs) == {width - 1}


def _explained(error: csv.Error) -> str:
    if "limit" in str(error):
        return f"the row is over {MOST_CHARACTERS:,} characters, or a quote is never closed"
    return (
        "a cell starts with a double quote and does not end with one; put the whole cell in "
        'double quotes, and write each one inside it as ""'
    )
