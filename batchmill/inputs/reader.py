"""Any input as a stream of rows: files of each format, or a program's own iterable."""

import json
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from batchmill.errors import InvalidInput, Refusal
from batchmill.inputs import cells, delimited
from batchmill.inputs.files import InputFile, files_of, opened
from batchmill.inputs.json_values import values_of
from batchmill.inputs.text import BYTE_ORDER_MARK, is_undecoded, lines_of, not_encoded, pieces_of
from batchmill.rows import MOST_CHARACTERS, Item, Source

if TYPE_CHECKING:
    from batchmill.inputs.prompts import Prompter

JSON_LINES = (".jsonl", ".ndjson")
DELIMITED = (".csv", ".tsv", ".tab")
REQUEST_COLUMNS = {"messages", "body", "prompt_token_ids"}
# JSON has no header. A column that none of this many first records has is taken to be a mistake.
SAMPLE_RECORDS = 1000


class Reader:
    """With a `prompt`, an input holds records; without one, requests."""

    def __init__(
        self,
        prompt: str | None = None,
        system: str | None = None,
        id_column: str | None = None,
        encoding: str | None = None,
        tell: Callable[[str], None] = lambda note: None,
    ) -> None:
        self._encoding = encoding or "utf-8"
        self._tell = tell
        self._prompter: Prompter | None = None
        self._needed: list[str] = []
        try:
            b"a".decode(self._encoding, "ignore")
        except LookupError:
            raise InvalidInput(f"there is no text encoding called {encoding!r}") from None
        if prompt is not None:
            from batchmill.inputs import prompts  # Jinja is slow to import

            self._prompter = prompts.Prompter(prompt, system, id_column)
            self._needed = self._prompter.needed
        elif system is not None or id_column is not None:
            raise InvalidInput("--system and --id-column need --prompt")

    def items(self, source: Source) -> Iterator[object]:
        if isinstance(source, str | os.PathLike):
            return self.read(files_of([os.fspath(source)]))
        if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
            raise InvalidInput(
                f"rows must be a path or an iterable of rows, not a {type(source).__name__}"
            )
        if self._prompter is None:
            return iter(source)
        return self._rows((Item(row, line) for line, row in enumerate(source, 1)), "the rows")

    def item(self, value: object, line: int) -> object:
        """One row of a source that `items` cannot walk."""
        return self._row(Item(value, line))[0] if self._prompter else value

    def read(self, files: Sequence[InputFile]) -> Iterator[Item]:
        for file in files:
            with closing(self._items_in(file)) as items:
                for item in self._rows(items, file.name) if self._prompter else items:
                    yield replace(item, file=file.name) if file.is_shard else item

    def _items_in(self, file: InputFile) -> Generator[Item, None, None]:
        with opened(file) as (stream, is_parquet):
            if is_parquet:
                yield from self._parquet(stream)
                return
            try:
                yield from self._text(file, *pieces_of(stream, self._encoding))
            except UnicodeError:
                raise ValueError(not_encoded(self._encoding)) from None

    def _parquet(self, stream: Any) -> Iterator[Item]:
        from batchmill.inputs import parquet

        file = parquet.open_parquet(stream)
        if self._prompter or REQUEST_COLUMNS.isdisjoint(file.schema_arrow.names):
            self._check_header(file.schema_arrow.names)
        for line, record in enumerate(parquet.records_of(file, self._needed), start=1):
            if not self._prompter:  # a column that a row does not use is still there, as null
                record = {name: cell for name, cell in record.items() if cell is not None}
            yield Item(cells.plain(record), line)

    def _text(self, file: InputFile, start: str, pieces: Iterator[str]) -> Iterator[Item]:
        if not start:
            return
        is_json = file.extension in (".json", *JSON_LINES) or start[0] in "[{"
        if file.extension in DELIMITED or (self._prompter and not is_json):
            yield from self._table(file, lines_of(pieces))
            return
        values = values_of(pieces) if _spans_lines(file.extension, start) else lines_of(pieces)
        for line, text in enumerate(values, start=1):
            if line == 1 and not self._prompter and _is_record(text):
                self._tell(f"{file.name} does not start with a request; for records, give --prompt")
            if is_undecoded(text):
                refusal = Refusal(not_encoded(self._encoding), code="invalid_json_line")
                yield Item("{}", line, refusal=refusal)
            elif text.strip().removeprefix(BYTE_ORDER_MARK):
                yield Item(text, line)

    def _table(self, file: InputFile, lines: Iterator[str]) -> Iterator[Item]:
        layout, rest = delimited.find_layout(self._decoded(lines), self._needed)
        self._check_header([name for name in layout.header if name], layout.line)
        if layout.title:
            self._tell(
                f"{file.name}: the header is line {layout.line}; the text above it is skipped: "
                f"{layout.title[:60]!r}"
            )
        return delimited.records_of(layout, rest, self._needed)

    def _decoded(self, lines: Iterator[str]) -> Iterator[str]:
        for number, line in enumerate(lines, start=1):
            if is_undecoded(line):
                raise ValueError(f"line {number}: {not_encoded(self._encoding)}")
            yield line

    def _check_header(self, header: list[str], line: int = 0) -> None:
        if self._prompter is None:
            raise ValueError(
                "a table needs a prompt, such as --prompt 'Summarise: {{ text }}'; the columns "
                f"are {cells.listed(header)}"
            )
        if problem := self._prompter.missing(header):
            raise ValueError(f"the header is line {line}, and {problem}" if line else problem)

    def _rows(self, items: Iterator[Item], name: str) -> Iterator[Item]:
        """Rows are held back until each needed column has been seen."""
        assert self._prompter
        rows = (self._row(i) for i in items if not isinstance(i.value, str) or i.value.strip())
        held: list[Item] = []
        seen: dict[str, None] = {}
        for row, columns in islice(rows, SAMPLE_RECORDS):
            held.append(row)
            seen |= dict.fromkeys(columns)
            if not self._prompter.missing(seen):
                break
        else:
            if seen:
                raise InvalidInput(f"cannot read {name}: {self._prompter.missing(seen)}")
        yield from chain(held, (row for row, _ in rows))

    def _row(self, item: Item) -> tuple[Item, Iterable[str]]:
        """A record's row, and its columns, unless it was unreadable."""
        assert self._prompter
        try:
            record, as_json = _record_in(item.value)
        except Refusal as refusal:
            return Item("{}", item.line, refusal=refusal), ()
        return self._prompter.row_for(item, record, as_json), () if item.refusal else record


def _spans_lines(extension: str, start: str) -> bool:
    if start in ("[", "{"):
        return True
    return (
        start[0] != "{" if extension == ".json" else start[0] == "[" and extension not in JSON_LINES
    )


def _is_record(text: str) -> bool:
    return '":' in text and not re.search(r'"(messages|prompt|prompt_token_ids)"', text)


def _record_in(value: object) -> tuple[dict[str, Any], bytes]:
    try:
        if not isinstance(value, str):
            record = cells.plain(value)
            text = json.dumps(record, ensure_ascii=False)
        elif len(value) > MOST_CHARACTERS:
            raise Refusal(f"the row is over {MOST_CHARACTERS:,} characters", status=413)
        else:
            text = value.strip().removeprefix(BYTE_ORDER_MARK)
            record = cells.decode(text)
        if not isinstance(record, dict):
            raise Refusal("a record must be an object, whose keys are its columns")
        return record, text.encode()
    except msgspec.DecodeError as error:
        cause = f"{error}; each line must hold one whole JSON object"
        raise Refusal(cause, code="invalid_json_line") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise Refusal(f"the row cannot be written as JSON: {error}") from None
