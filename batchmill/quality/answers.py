"""The rows of an output, a table or a batch, as the cells and answers that a score reads."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from batchmill.inputs import cells, extension_of, frame_of, paths_in, values_in
from batchmill.outputs import is_folder, records_of, unguarded
from batchmill.processes import insert_rows, scratch_database
from batchmill.protocol import (
    NO_LABEL,
    WHOLE_ANSWER,
    InvalidInput,
    Refusal,
    Result,
    label_of,
    labels_of,
    result_of,
)

_CONFIDENCE = "_confidence"
_OWN = ("content", "flags")
T = TypeVar("T")
Answer = tuple[str, float | None]  # a label, and its confidence


class AnswerRow(Struct, frozen=True):
    """In a table, the input's cells and the answer's are all among the `cells`."""

    id: str
    cells: Mapping[str, Any]
    result: Result | None = None

    def column(self, name: str) -> str | None:
        """Which one the name means. A table renames a column that has a field's name."""
        if name in self.cells:
            return name
        found = cells.spellings_of(name, self.cells) or cells.spellings_of(
            f"input_{name}", self.cells
        )
        if len(found) > 1:
            raise InvalidInput(cells.ambiguous(name, found))
        return next(iter(found), None)

    def fields(self, gold: str | None) -> list[str]:
        """Those that may be meant, if none is named."""
        if self.result:
            return list(self.result.confidence or labels_of(self.result))
        measured = [n for n in self._before(_CONFIDENCE) if self._answer_column(n, gold)]
        named = self._before("_finish_reason")  # by `map`
        if not (named or "finish_reason" in self.cells):  # some of the columns were left out
            usual = (gold, WHOLE_ANSWER, "content")
            return measured or [n for n in usual if n and self._answer_column(n, gold)][:1]
        found = self._own_fields(gold) if "finish_reason" in self.cells else []
        found = [n for n in found if n in measured] or found
        for name in sorted({*named} - {"result", "input"}):
            found += [n for n in measured if n == name or n.startswith(f"{name}_")] or [name]
        return found

    def answer(self, field: str, gold: str | None) -> Answer | None:
        """None if the row has no such field."""
        if self.result:
            label, shares = labels_of(self.result).get(field), self.result.confidence
            return None if label is None else (label, shares.get(field))
        if (name := self._answer_column(field, gold)) is None:
            return None
        measured = (n + _CONFIDENCE for n in (field, field.removeprefix("answer_")))
        written = next((self.label(n) for n in measured if n in self.cells), "")
        with suppress(ValueError):
            if not written or 0 <= (share := float(written.replace(",", "."))) <= 1.001:
                return self.label(name), share if written else None
        raise InvalidInput(f"the confidence of row {self.id} is {written!r}, and not from 0 to 1")

    def label(self, column: str) -> str:
        try:
            return label_of(cells.plain(self.cells[column]))
        except TypeError as error:
            raise InvalidInput(f"cannot compare the column `{column}`: {error}") from None

    def _before(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.cells if name.endswith(suffix)]

    def _own_fields(self, gold: str | None) -> list[str]:
        """The text that the model wrote tells its columns from the input's."""
        text, flags = (f"result_{n}" if f"result_{n}" in self.cells else n for n in _OWN)
        written = self.cells.get(text)
        if not (written and NO_LABEL.isdisjoint(str(self.cells.get(flags)).split(","))):
            return []
        with suppress(msgspec.DecodeError, RecursionError):
            return list(msgspec.json.decode(str(written), type=dict[str, Any]))
        column = self._answer_column(WHOLE_ANSWER, gold)
        is_typed = column and (WHOLE_ANSWER + _CONFIDENCE in self.cells or str(written)[0] == '"')
        return [WHOLE_ANSWER if is_typed else text]

    def _answer_column(self, field: str, gold: str | None) -> str | None:
        names = (name for name in (f"answer_{field}", field) if name in self.cells)
        return next((name for name in names if not gold or name != self.column(gold)), None)


def answer_row(result: Result) -> AnswerRow:
    given = result.metadata
    return AnswerRow(result.custom_id, given if isinstance(given, dict) else {}, result)


def answer_rows(source: Any) -> Iterator[AnswerRow]:
    """Of a row with several choices, only the first."""
    if paths := paths_in(source):
        return chain.from_iterable(map(_in_file, paths))
    if frame := frame_of(source):
        return _in_table(_records(frame.names, chain.from_iterable(frame.rows())))
    return map(answer_row, map(_checked, source if isinstance(source, Iterable) else [source]))


def paired(
    first: Iterable[tuple[str, T]], second: Iterable[tuple[str, Any]]
) -> Iterator[tuple[T, Any]]:
    """The values that have one id. Both must have the same rows, in any order."""
    schema = "CREATE TABLE rows (id, value); CREATE INDEX by_id ON rows (id)"
    with closing(scratch_database(schema)) as database:
        insert_rows(database, "rows", ((id, msgspec.msgpack.encode(its)) for id, its in second))
        for id, row in first:
            query = "SELECT rowid, value FROM rows WHERE id = ? ORDER BY rowid LIMIT 1"
            if not (found := database.execute(query, (id,)).fetchone()):
                raise _unlike(id, "first")
            database.execute("DELETE FROM rows WHERE rowid = ?", found[:1])
            yield row, msgspec.msgpack.decode(found[1])
        for (id,) in database.execute("SELECT id FROM rows LIMIT 1"):
            raise _unlike(id, "second")


def _unlike(id: str, which: str) -> InvalidInput:
    return InvalidInput(f"only the {which} output has the row {id!r}; compare two of one input")


def _checked(result: object) -> Result:
    if not isinstance(result, Result):
        raise InvalidInput("`score` takes an output's path, a table, or a batch's `results()`")
    return result


def _in_file(path: str) -> Iterator[AnswerRow]:
    if is_folder(path) or Path(path).is_dir():
        path = f"{glob.escape(path.rstrip('/'))}/part-*.parquet"
    values = values_in(path)
    values = chain(start := list(islice(values, 1)), values)
    if (
        start
        and {"response", "custom_id", "error"} <= start[0][1].keys()
        and "error_code" not in start[0][1]
    ):
        return map(answer_row, map(result_of, records_of(values, path)))
    records = (record for _, record in values)
    return _in_table(records if extension_of(path) == ".parquet" else map(unguarded, records))


def _records(names: list[str], rows: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for row in rows:
        if isinstance(row, Refusal):
            raise InvalidInput(f"cannot read the table: {row}")
        yield dict(zip(names, row, strict=True))


def _in_table(records: Iterable[dict[str, Any]]) -> Iterator[AnswerRow]:
    rows = (
        AnswerRow(label_of(cells.plain(record.get("custom_id"))) or f"line-{number}", record)
        for number, record in enumerate(records, 1)
    )
    for _, (first, *more) in groupby(rows, lambda row: row.id):
        yield from [first] if "choice" in first.cells else [first, *more]
