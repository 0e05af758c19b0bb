"""Giving each row of an input its place and an id of its own."""

import hashlib
from functools import cached_property
from sqlite3 import Connection
from typing import Any

import msgspec

from batchmill.inputs import Unfilled
from batchmill.processes import scratch_database
from batchmill.protocol import InputRow, ParsedRow, Refusal, Row, excerpt, parse_row, place

SCHEMA = "CREATE TABLE ids (id TEXT PRIMARY KEY, file, line) WITHOUT ROWID"
INSERT = "INSERT OR IGNORE INTO ids VALUES (?, ?, ?)"
SELECT = "SELECT file, line FROM ids WHERE id = ?"

_encode = msgspec.msgpack.Encoder().encode


def default_id(file: str, line: int) -> str:
    return f"{file}:line-{line}" if file else f"line-{line}"


def parse_item(item: object, overrides: dict[str, Any]) -> tuple[str, int | None, ParsedRow | None]:
    """Its file and line if it is an `InputRow`, and what it holds unless it is blank."""
    if isinstance(item, Unfilled):
        item = item.filled()
    parsed = parse_row(item, overrides)
    return (item.file, item.line, parsed) if isinstance(item, InputRow) else ("", None, parsed)


class RowBuilder:
    def __init__(self, overrides: dict[str, Any]) -> None:
        self._overrides = overrides
        self._first: tuple[str, str, int] | None = None  # a single job opens no database
        self._line = 0
        self.rows = 0
        self.digest = hashlib.sha256()  # of the rows, whichever lines they are on

    def take(self, item: object) -> tuple[Row, ParsedRow] | None:
        """A blank line gives None."""
        return self.number(*parse_item(item, self._overrides))

    def number(
        self, file: str, line: int | None, parsed: ParsedRow | None
    ) -> tuple[Row, ParsedRow] | None:
        """Take what `parse_item` gave. A row with no line is on the next."""
        self._line += 1
        if parsed is None:
            return None
        line = self._line if line is None else line
        content = (parsed.custom_id, parsed.body, parsed.metadata, str(parsed.refusal))
        self.digest.update(_encode(content))
        custom_id = self._unique_id(parsed, file, line)
        self.rows += 1
        origin = (self.rows - 1, line, custom_id, parsed.body, parsed.metadata)
        return Row(*origin, file=file, exact=parsed.exact, kind=parsed.kind), parsed

    def close(self) -> None:
        if "_ids" in vars(self):
            self._ids.close()

    @cached_property
    def _ids(self) -> Connection:
        database = scratch_database(SCHEMA)
        database.execute(INSERT, self._first or ())
        return database

    def _unique_id(self, parsed: ParsedRow, file: str, line: int) -> str:
        """The row's own id, or else `line-N`. A repeated id refuses the row."""
        if parsed.custom_id is not None:
            if self._take_id(parsed.custom_id, file, line):
                return parsed.custom_id
            query = self._ids.execute(SELECT, (parsed.custom_id,))
            parsed.refusal = Refusal(
                f"`custom_id` {excerpt(parsed.custom_id)!r} is already the id of "
                f"{place(*query.fetchone())}",
                param="custom_id",
                code="duplicate_custom_id",
            )
        custom_id = default_id(file, line)
        while not self._take_id(custom_id, file, line):
            custom_id += "+"
        return custom_id

    def _take_id(self, custom_id: str, file: str, line: int) -> bool:
        if self._first is None:
            self._first = (custom_id, file, line)
            return True
        return self._ids.execute(INSERT, (custom_id, file, line)).rowcount == 1
