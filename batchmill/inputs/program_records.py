"""Records for a program, which takes their values as they are, and no template's text."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.inputs import cells
from batchmill.inputs.documents import Document
from batchmill.inputs.frames import Frame
from batchmill.inputs.padding import Padded
from batchmill.inputs.records import id_from, record_in
from batchmill.protocol import InputRow, InvalidInput, Refusal

_decode = msgspec.json.Decoder(float_hook=float).decode  # msgspec's own would raise at 1e999


class Record(Struct, frozen=True):
    values: dict[str, Any]
    id: str | None = None
    as_json: bytes = b"null"  # of a file's record, from which the output gets its columns
    note: str = ""  # what may explain why a program fails on it

    def __len__(self) -> int:
        return len(self.as_json)


class Recorder:
    """It takes a `Prompter`'s place in a reader. The value of each row is then a `Record`."""

    def __init__(self, id_column: str | None) -> None:
        self._id_column = id_column
        self.needed = [id_column] if id_column else []

    def lacking(self, columns: Collection[str]) -> list[str]:
        return [name for name in self.needed if not cells.spellings_of(name, columns)]

    def may_use(self, column: str) -> bool:
        return True

    def row_for(self, item: InputRow) -> tuple[InputRow, Collection[str]]:
        """A record's row, and its columns unless it was unreadable."""
        value, note = item.value, ""
        if isinstance(document := value, Document):
            value, note = document.record, document.lack and f"it has no `text`: {document.lack}"
        record, as_json, unreadable = record_in(value, self._id_column)
        unreadable = item.refusal or unreadable
        if unreadable or isinstance(value, Padded):
            values = {} if unreadable else value.own
        else:  # `record` has floats that remember their spelling
            values = _decode(as_json)
        id, refusal = self._id_in(record)
        found = Record(values, id, as_json, note)
        return replace(
            item, value=found, refusal=unreadable or refusal
        ), () if unreadable else record

    def rows_of(self, frame: Frame) -> Iterator[list[InputRow]]:
        """A table's rows, in pages. A mistake in its columns is raised at once."""
        try:
            names = cells.distinct(frame.names, self.needed)
            if lacking := self.lacking(names):
                raise ValueError(cells.no_column(lacking[0], names))
        except ValueError as error:
            raise InvalidInput(f"cannot read the table: {error}") from None
        lines = count(1)

        def row(its: tuple[Any, ...] | Refusal) -> InputRow:
            if isinstance(its, Refusal):
                return InputRow(Record({}), next(lines), refusal=its)
            values = dict(zip(names, its, strict=True))
            id, refusal = self._id_in(values)
            return InputRow(Record(values, id), next(lines), refusal=refusal)

        return ([*map(row, page)] for page in frame.rows())

    def _id_in(self, record: dict[str, Any]) -> tuple[str | None, Refusal | None]:
        if not (name := self._id_column):
            return None, None
        if len(found := [name] if name in record else cells.spellings_of(name, record)) != 1:
            return None, Refusal(
                cells.ambiguous(name, found) if found else cells.no_column(name, record)
            )
        try:
            cell = record[found[0]]
            id = id_from(cell if isinstance(cell, cells.Spelled) else cells.plain(cell))
            id.encode()
        except (TypeError, ValueError) as error:
            return None, Refusal(f"`{name}` cannot be the row's id: {error}")
        return (id, None) if id else (None, Refusal(f"the row is empty in `{name}`, its id"))
