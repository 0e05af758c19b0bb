"""What a program made of one row, as lines of a table: none, one or several."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from batchmill.inputs import AnswerColumns, cells
from batchmill.outputs.lines import ANSWER, PASSED_ON, AddedColumns, Cells, Line, TableForm, packed
from batchmill.outputs.returned import cell_of, named
from batchmill.programs import RowOutcome
from batchmill.protocol import InputRow, RowError, excerpt, place

MAX_ROW_BYTES = 1 << 29  # scratch disk takes a gigabyte at most
MAX_NEW_COLUMNS = 2000  # keys that are made from the data would give each row a column

_NOT_COUNTED = dict.fromkeys(
    ("calls", "prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens"), 0
)


class GivenRow(Struct, frozen=True):
    """A row that a program has been given."""

    item: InputRow  # whose value is a `Record`
    custom_id: str
    copies: dict[str, Any]  # of its values, as the program got them


class UnfitValue(Exception):
    pass


def program_form(
    *,
    typed: bool = True,
    with_input: bool = True,
    chosen: Sequence[str] = (),
    input_types: bytes = b"",
) -> TableForm:
    columns = AnswerColumns(in_object=True, generates=False, input_types=input_types)
    return TableForm(columns, typed, with_input=with_input, chosen=tuple(chosen), of_program=True)


class LinePacker:
    """Gives a `TableBuilder` what `packed_lines` gives it for a result."""

    def __init__(self, form: TableForm) -> None:
        self._form = form
        self._names: set[str] = set()

    def pack(self, row: GivenRow, outcome: RowOutcome) -> tuple[bytes, RowError | None]:
        """Also gives the row's error, which may lie in what it returned."""
        if error := outcome.error:
            return self._packed(row, outcome, [{}], [], error), error
        added: AddedColumns = []
        try:
            answers = [self._cells(each, row, added) for each in outcome.lines]
            if len(lines := self._packed(row, outcome, answers, added, None)) > MAX_ROW_BYTES:
                raise UnfitValue(f"the program returned over {MAX_ROW_BYTES:,} bytes for one row")
            self._make_room(added)
        except UnfitValue as unfit:
            message = f"{place(row.item.file, row.item.line)}: {unfit}"
            error = RowError("invalid_value", message, status_code=500)
            return self._packed(row, outcome, [{}], [], error), error
        return lines, None

    def _packed(
        self,
        row: GivenRow,
        outcome: RowOutcome,
        answers: list[Cells],
        added: AddedColumns,
        error: RowError | None,
    ) -> bytes:
        item, usage = row.item, outcome.usage
        own: Cells = {"line": item.line, "custom_id": row.custom_id}
        own["flags"] = ",".join(outcome.flags)
        if item.file:
            own["file"] = item.file
        if error:
            note = item.value.note if error.code == "program_failed" else ""
            own["error"] = f"{error.message}\n{note}" if note else error.message
            own["error_code"] = error.code
        # On the first line alone, so that each column adds up to the rows' total.
        counted = {
            "calls": outcome.calls,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "reasoning_tokens": usage.reasoning_tokens,
        }
        lines: list[Line] = [
            (answer, {}, own | (_NOT_COUNTED if number else counted))
            for number, answer in enumerate(answers)
        ]
        return packed(self._form, item.value.as_json, item.exact, lines, added)

    def _cells(self, line: Mapping[Any, Any], row: GivenRow, added: AddedColumns) -> Cells:
        try:
            line = named(line)
        except Exception as error:
            raise UnfitValue(f"the program's keys cannot be columns: {_why(error)}") from None
        found = {}
        for name, value in line.items():
            # It is kept all the same, as other rows may change theirs and so need the column.
            is_own = name in row.copies and _is_passed_on(value, name, row)
            try:
                cell, kind = cell_of(value)
            except Exception as error:
                if not is_own:
                    raise UnfitValue(
                        f"the program's `{excerpt(name)}` cannot be a cell: {_why(error)}; return "
                        "texts, numbers, times or bytes, or lists, dicts or dataclasses of them"
                    ) from None
                cell = kind = None
            found[name] = cell if self._form.typed else cells.plain(cell)
            added.append((PASSED_ON if is_own else ANSWER, name, kind))
        return found

    def _make_room(self, added: AddedColumns) -> None:
        if new := {name for origin, name, _ in added if origin == ANSWER} - self._names:
            if len(self._names) + len(new) > MAX_NEW_COLUMNS:
                raise UnfitValue(
                    f"the program's keys, such as `{excerpt(min(new))}`, would make over "
                    f"{MAX_NEW_COLUMNS:,} columns; put them in a dict under one key"
                )
            self._names |= new


def _is_passed_on(value: Any, name: str, row: GivenRow) -> bool:
    """Whether it is the input's own cell, as `{**row}` gives it, and no answer that equals it."""
    if value is not row.copies[name]:
        return False
    own = row.item.value.values[name]
    if value is own or not _has_equality(value):
        return True
    with suppress(Exception):  # arrays compare cell by cell, and a class can do anything
        is_same = value == own
        return bool(is_same.all() if hasattr(is_same, "all") else is_same)
    return False


def _has_equality(value: object) -> bool:
    return any("__eq__" in vars(each) for each in type(value).__mro__[:-1])


def _why(error: Exception) -> str:
    return excerpt(str(error) or type(error).__name__, 300)
