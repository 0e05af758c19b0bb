"""Any input as a stream of rows: files of each format, or a program's own iterable."""

import logging
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from batchmill.inputs import cells, delimited, documents
from batchmill.inputs.files import InputFile, opened
from batchmill.inputs.frames import Frame, frame_of
from batchmill.inputs.guesses import (
    DELIMITED,
    TAB_SEPARATED,
    has_only_prompts,
    holds_requests,
    is_delimited,
    is_record,
    spans_lines,
)
from batchmill.inputs.header import NO_DELIMITER, Layout, find_layout
from batchmill.inputs.json_values import values_of
from batchmill.inputs.listing import documents_of, files_of
from batchmill.inputs.option_names import Interface
from batchmill.inputs.program_records import Recorder
from batchmill.inputs.read_options import check_options
from batchmill.inputs.records import record_in, unless_columns
from batchmill.inputs.request_columns import METADATA, REQUEST_COLUMNS, own_columns
from batchmill.inputs.text import is_undecoded, lines_of, not_encoded, pieces_of
from batchmill.protocol import InputRow, InvalidInput, ReadOptions, Refusal

if TYPE_CHECKING:
    from batchmill.inputs.prompts import Prompter

AS_RECORDS = "{{ row }}"  # a prompt that fits any columns
# The same, to show a file's columns. Naming one settles a doubt over its header or its sheet.
FIRST_LOOK = AS_RECORDS + "{# take the likelier header #}"
# JSON has no header. A column that none of this many first records has is taken to be a mistake.
SAMPLE_RECORDS = 1000
HELD_CHARACTERS = 4 << 20

_log = logging.getLogger("batchmill")


class AnyTable(Protocol):
    @property
    def shape(self) -> Any: ...


class UsedColumns(Struct, frozen=True):
    """A table whose other columns, which no template names, stay with its owner."""

    frame: Frame


Paths = str | os.PathLike[str] | Sequence[os.PathLike[str]]
Source = Iterable[Mapping[str, Any] | str | InputRow] | Paths | AnyTable | UsedColumns


class Unfilled(InputRow, frozen=True):
    """A record whose templates are still to be filled, which any process can do."""

    prompter: "Prompter | Recorder | None" = None

    def filled(self) -> InputRow:
        assert self.prompter
        return self.prompter.row_for(self)[0]


class Reader:
    """With a `prompt` or a text to `embed`, an input holds records; without one, requests.

    With `defer`, a file's records come `Unfilled` once the first have shown its columns.
    With `for_program`, a file holds records too, and the value of each row is a `Record`.
    """

    def __init__(
        self,
        options: ReadOptions,
        *,
        tell: Callable[[str], None] = _log.warning,
        defer: bool = False,
        interface: Interface = Interface.PYTHON,
        for_program: bool = False,
    ) -> None:
        check_options(options, interface, for_program)
        prompt, embed, encoding = options.prompt, options.embed, options.encoding
        self._option = interface.option
        self._limit = options.limit and min(options.limit, sys.maxsize)
        self._not_encoded = not_encoded(encoding or "utf-8", interface)
        self._defer = defer and not for_program
        self._may_guess = prompt == FIRST_LOOK
        self._encoding = encoding or "utf-8"
        self._tell = tell
        self._quoted = options.quoted
        self._documents = options.documents
        self._interface = interface
        self._prompter: Prompter | Recorder | None = None
        if for_program:
            self._prompter = Recorder(options.id_column)
        elif (template := prompt if embed is None else embed) is not None:
            from batchmill.inputs import prompts  # Jinja is slow to import

            self._prompter = prompts.Prompter(
                template,
                options.system,
                options.id_column,
                embed is not None,
                options.shorten,
                interface,
            )
        self._needed = self._prompter.needed if self._prompter else []
        if self._documents:
            documents.check_options(options, self._needed, interface)

    def items(self, source: Source) -> Iterator[object]:
        if self._documents:
            return self.read(self.files(documents.paths_among(source)))
        if paths := paths_in(source):
            return self.read(self.files(paths))
        return islice(self._all_of(source), self._limit)

    def files(self, addresses: Sequence[str]) -> list[InputFile]:
        """Those that these paths, globs and URLs name. None is read yet."""
        if self._documents:
            return documents_of(addresses)
        return files_of(addresses, self._interface)

    def read(self, files: Sequence[InputFile]) -> Iterator[InputRow]:
        if self._documents:
            found = documents.rows_of(files[: self._limit], self._encoding, self._interface)
            return self._filled(found, self._defer)
        for file in files:
            documents.check_holds_rows(file, self._interface)
        return islice(self._all_in(files), self._limit)

    def _all_of(self, source: Any) -> Iterator[object]:
        if isinstance(source, UsedColumns):
            return self._frame(source.frame, only_used=True)
        # A dataset's rows are mappings, so with `prompt` they are text completions, as others are.
        frame = frame_of(source)
        if frame and (self._prompter or not (frame.gives_rows and has_only_prompts(frame.names))):
            return self._frame(frame, only_used=False)
        if isinstance(source, Mapping | bytes | bytearray) or not isinstance(source, Iterable):
            raise InvalidInput(
                "rows must be a path, a table or an iterable of rows, not a "
                + type(source).__name__
            )
        if self._prompter is None:
            return iter(source)
        return self._rows((InputRow(row, line) for line, row in enumerate(source, 1)), "the rows")

    def item(self, value: object, line: int) -> object:
        """One row of a source that `items` cannot walk."""
        if self._documents:
            raise documents.needs_files("an async iterable")
        return self._prompter.row_for(InputRow(value, line))[0] if self._prompter else value

    def _all_in(self, files: Sequence[InputFile]) -> Iterator[InputRow]:
        for file in files:
            with closing(self._items_in(file)) as items:
                for item in self._rows(items, file.name, self._defer) if self._prompter else items:
                    yield replace(item, file=file.name) if file.is_shard else item

    def _items_in(self, file: InputFile) -> Generator[InputRow, None, None]:
        with opened(file) as (stream, container):
            if container == "parquet":
                yield from self._parquet(stream)
                return
            if container == "workbook":
                from batchmill.inputs import workbook

                yield from workbook.records_of(stream, self._needed, partial(self._accept, file))
                return
            try:
                yield from self._text(file, *pieces_of(stream, self._encoding))
            except UnicodeError:
                raise ValueError(self._not_encoded) from None
            except delimited.UnclearQuotes as cause:
                raise ValueError(
                    f"{cause}; give {self._option('quoted', True)} if a spreadsheet, pandas or a "
                    f"CSV library wrote the file, and {self._option('quoted', False)} if quotes "
                    "are text"
                ) from None

    def _parquet(self, stream: Any) -> Iterator[InputRow]:
        from batchmill.inputs import parquet

        file = parquet.open_parquet(stream, self._needed)
        if self._prompter:
            self._check_header(file.schema_arrow.names)
        names = cells.distinct(file.schema_arrow.names, self._needed)
        return self._of_columns(names, parquet.pages_of(file), file.schema_arrow)

    def _frame(self, frame: Frame, only_used: bool) -> Iterator[InputRow]:
        from batchmill.inputs import parquet

        prompter = self._prompter

        def is_sent(name: str) -> bool:
            if prompter and prompter.may_use(name):
                return True
            return not (prompter and only_used) and name not in frame.hidden

        try:
            if prompter:
                self._check_header(frame.names)
            names = cells.distinct(frame.names, self._needed)
            places = [at for at, name in enumerate(names) if is_sent(name)] or [0][: len(names)]
            schema = (whole := frame.schema()) and parquet.part_of(whole, places)
            records = self._of_columns([names[at] for at in places], frame.pages(places), schema)
            yield from self._rows(records, "the table", self._defer) if prompter else records
        except ValueError as error:
            raise InvalidInput(f"cannot read the table: {error}") from None

    def _of_columns(
        self, names: list[str], pages: Iterator[list[Any]], schema: Any
    ) -> Iterator[InputRow]:
        from batchmill.inputs import parquet

        if self._prompter:
            with_own = isinstance(self._prompter, Recorder)
            yield from parquet.records_in(names, pages, schema, names, with_own)
            return
        own = own_columns(names)
        returned = [name for name in names if name in own or name == METADATA]
        if REQUEST_COLUMNS.isdisjoint(names):  # another provider's line keeps its own
            own = []
        for item in parquet.records_in(names, pages, schema, returned):
            request = item.value.as_request(own)
            if item.line == 1 and not (item.refusal or holds_requests(names, request)):
                self._check_header(names)
            yield replace(item, value=request)

    def _text(self, file: InputFile, start: str, pieces: Iterator[str]) -> Iterator[InputRow]:
        if not start:
            return
        if is_delimited(file.extension, start, of_records=self._prompter is not None):
            yield from self._table(file, lines_of(pieces))
            return
        values = values_of(pieces) if spans_lines(file.extension, start) else lines_of(pieces)
        numbered: Iterator[tuple[int, str]] = (v for v in enumerate(values, 1) if v[1].strip())
        if self._prompter and start[0] == "{":
            numbered = unless_columns(numbered, file.extension)
        for line, text in numbered:
            if line == 1 and not self._prompter and is_record(text):
                advice = f"for records, give {self._option('prompt')}"
                self._tell(f"{file.name} does not start with a request; {advice}")
            if is_undecoded(text):
                refusal = Refusal(self._not_encoded, code="invalid_json_line")
                yield InputRow("{}", line, refusal=refusal)
            else:
                yield InputRow(text, line)

    def _table(self, file: InputFile, lines: Iterator[str]) -> Iterator[InputRow]:
        layout, rest = find_layout(self._decoded(lines), self._needed, self._quoted)
        if not (self._needed or layout.is_sure or file.extension in DELIMITED) and self._prompter:
            is_program = isinstance(self._prompter, Recorder)
            naming = f"with {self._option('id_column')}" if is_program else "in the template"
            raise ValueError(
                "it does not look like a table, and its first line would be taken for a header; if "
                f"it is one, name a column {naming}, or name the file .csv or .tsv"
            )
        self._accept(file, layout)
        is_tsv = layout.delimiter == "\t" or (
            layout.delimiter == NO_DELIMITER and file.extension in TAB_SEPARATED
        )
        quoted = self._quoted if is_tsv else self._quoted is not False
        return delimited.records_of(layout, rest, self._needed, quoted)

    def _accept(self, file: InputFile, layout: Layout, note: str = "") -> None:
        """Check a table's header, and tell what was skipped or assumed to find it."""
        if layout.doubt and not self._may_guess:
            raise ValueError(layout.doubt)
        if note:
            self._tell(f"{file.name}: {note}")
        self._check_header([name for name in layout.header if name], layout.line)
        if layout.title:
            self._tell(
                f"{file.name}: the header is line {layout.line}; the text above it is skipped: "
                f"{layout.title[:60]!r}"
            )
        if layout.rival:
            self._tell(
                f"{file.name}: line {layout.line} is read as the header; if it is a title, and "
                f"line {layout.rival} is the header, put an empty line between them"
            )

    def _decoded(self, lines: Iterator[str]) -> Iterator[str]:
        for number, line in enumerate(lines, start=1):
            if is_undecoded(line):
                raise ValueError(f"line {number}: {self._not_encoded}")
            yield line

    def _check_header(self, header: list[str], line: int = 0) -> None:
        if self._prompter is None and "prompt" in header:
            raise ValueError(
                f"give {self._option('prompt', '{{ prompt }}')} to send the column `prompt` as a "
                "chat message; for text completions, use JSON lines, or Parquet with each request "
                "in a column `body`"
            )
        if self._prompter is None:
            example = self._option("prompt", "Summarise: {{ text }}")
            raise ValueError(
                f"a table needs a prompt, such as {example}; the columns are {cells.listed(header)}"
            )
        if lacking := self._prompter.lacking(header):
            problem = cells.no_column(lacking[0], header)
            raise ValueError(f"the header is line {line}, and {problem}" if line else problem)

    def _rows(
        self, items: Iterator[InputRow], name: str, defer: bool = False
    ) -> Iterator[InputRow]:
        """Rows are held back, while they are small, until each needed column has been seen."""
        prompter = self._prompter
        assert prompter
        records = (i for i in items if not isinstance(i.value, str) or i.value.strip())
        held: list[InputRow] = []
        size = 0
        lacking = self._needed
        seen: dict[str, None] = {}  # for the message
        for row, columns in map(prompter.row_for, islice(records, SAMPLE_RECORDS)):
            held.append(row)
            if not (lacking := [n for n in prompter.lacking(columns) if n in lacking]):
                break
            seen |= dict.fromkeys(c[:80] for c in islice(columns, max(0, 1000 - len(seen))))
            if (size := size + len(row.value)) > HELD_CHARACTERS:
                yield from held
                held.clear()
        else:
            if seen:
                raise InvalidInput(f"cannot read {name}: {cells.no_column(lacking[0], seen)}")
        yield from held
        held.clear()
        yield from self._filled(records, defer)

    def _filled(self, records: Iterator[InputRow], defer: bool) -> Iterator[InputRow]:
        for item in records:
            row = Unfilled(**asdict(item), prompter=self._prompter)
            yield row if defer else row.filled()


def paths_in(source: object) -> list[str]:
    """Empty if it holds rows. A text in a list is a line of JSON, so several files are `Path`s."""
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    are_paths = isinstance(source, list | tuple) and all(isinstance(s, os.PathLike) for s in source)
    return [*map(os.fspath, source)] if are_paths else []  # type: ignore[call-overload]


def values_in(address: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record of a file as it stands, with its line. One that cannot be read ends it."""
    reader = Reader(ReadOptions(prompt=AS_RECORDS))
    for file in files_of([address]):
        with closing(reader._items_in(file)) as items:
            for item in items:
                try:
                    if isinstance(item.value, str):  # a result can be larger than a row may be
                        record, refusal = msgspec.json.decode(item.value, type=dict[str, Any]), None
                    else:
                        record, _, refusal = record_in(item.value, None)
                    if refusal := item.refusal or refusal:
                        raise refusal
                except (Refusal, ValueError, RecursionError) as error:
                    raise InvalidInput(
                        f"cannot read {file.name}: line {item.line}: {error}"
                    ) from None
                yield item.line, record
