"""Giving each row of an input its place and an id of its own."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from sqlite3 import Connection
from typing import Any

import msgspec

from batchmill.inputs import Unfilled
from batchmill.processes import insert_rows, scratch_database
from batchmill.protocol import InputRow, ParsedRow, Refusal, Row, excerpt, parse_row, place

SCHEMA = "CREATE TABLE ids (id TEXT PRIMARY KEY ON CONFLICT IGNORE, file, line, n) WITHOUT ROWID"
INSERT = "INSERT INTO ids VALUES (?, ?, ?, ?)"
SELECT = "SELECT file, line FROM ids WHERE id = ?"
UNDO = "DELETE FROM ids WHERE id = ? AND n = ?"

Item = tuple[str, int | None, ParsedRow | None]  # its file, its line, and what it holds
Id = tuple[str, str, int, int]  # with its row's file, line and index

_encode = msgspec.msgpack.Encoder().encode


def default_id(file: str, line: int) -> str:
    return f"{file}:line-{line}" if file else f"line-{line}"


def parse_item(item: object, overrides: dict[str, Any]) -> Item:
    """Its file and line if it is an `InputRow`, and what it holds unless it is blank."""
    if isinstance(item, Unfilled):
        item = item.filled()
    parsed = parse_row(item, overrides)
    return (item.file, item.line, parsed) if isinstance(item, InputRow) else ("", None, parsed)


class RowBuilder:
    def __init__(self, overrides: dict[str, Any]) -> None:
        self._overrides = overrides
        self._first: Id | None = None  # a single job opens no database
        self._line = 0
        self.rows = 0
        self.digest = hashlib.sha256()  # of the rows, whichever lines they are on

    def take(self, item: object) -> tuple[Row, ParsedRow] | None:
        """A blank line gives None."""
        return next(iter(self.number([parse_item(item, self._overrides)])), None)

    def number(self, items: Iterable[Item]) -> list[tuple[Row, ParsedRow]]:
        """Take what `parse_item` gave, but for blank ones. A row with no line is on the next."""
        found: list[ParsedRow] = []
        ids: list[Id] = []
        contents = []
        for file, line, parsed in items:
            self._line += 1
            if parsed is not None:
                own, at = parsed.custom_id, self._line if line is None else line
                contents.append(_encode((own, parsed.body, parsed.metadata, str(parsed.refusal))))
                ids.append((default_id(file, at) if own is None else own, file, at, self.rows))
                found.append(parsed)
                self.rows += 1
        self.digest.update(b"".join(contents))
        if len(ids) < 2 or not self._take_all(ids):
            ids = [
                (self._unique_id(p, *its[1:]), *its[1:]) for p, its in zip(found, ids, strict=True)
            ]
        return [
            (Row(index, line, id, p.body, p.metadata, file=file, exact=p.exact, kind=p.kind), p)
            for (id, file, line, index), p in zip(ids, found, strict=True)
        ]

    def close(self) -> None:
        if "_ids" in vars(self):
            self._ids.close()

    @cached_property
    def _ids(self) -> Connection:
        database = scratch_database(SCHEMA)
        if self._first:
            database.execute(INSERT, self._first)
        return database

    def _take_all(self, ids: list[Id]) -> bool:
        """All or none. It takes half as long as one by one."""
        database = self._ids
        before = database.total_changes
        insert_rows(database, "ids", ids)
        if database.total_changes - before == len(ids):
            return True
        database.executemany(UNDO, [(id, index) for id, _, _, index in ids])
        return False

    def _unique_id(self, parsed: ParsedRow, file: str, line: int, index: int) -> str:
        """The row's own id, or else `line-N`. A repeated id refuses the row."""
        if parsed.custom_id is not None:
            if self._take_id((parsed.custom_id, file, line, index)):
                return parsed.custom_id
            query = self._ids.execute(SELECT, (parsed.custom_id,))
            parsed.refusal = Refusal(
                f"`custom_id` {excerpt(parsed.custom_id)!r} is already the id of "
                f"{place(*query.fetchone())}",
                param="custom_id",
                code="duplicate_custom_id",
            )
        custom_id = default_id(file, line)
        while not self._take_id((custom_id, file, line, index)):
            custom_id += "+"
        return custom_id

    def _take_id(self, id: Id) -> bool:
        if self._first is None and "_ids" not in vars(self):
            self._first = id
            return True
        return self._ids.execute(INSERT, id).rowcount == 1
