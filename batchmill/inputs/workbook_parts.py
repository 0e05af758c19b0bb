"""Opening a workbook in bounded memory, however large its parts are when unpacked."""

import io
import re
import warnings
from array import array
from typing import IO, Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from msgspec import Struct
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from batchmill.protocol import MAX_ROW_CHARACTERS, excerpt

MAX_TAGS = 500_000

_ROW_OR_STRING = re.compile(rb"<(?:\w+:)?(?:row|si)[\s/>]")


class TooLarge(Exception):
    """No ValueError, whose message openpyxl would replace with its own."""


class _BoundedPart(io.RawIOBase):
    """openpyxl builds a whole row, or any other part whole, before it can be measured."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._has_rows = True
        self._bytes = self._tags = 0

    def readable(self) -> bool:
        return True

    def readall(self) -> bytes:
        self._has_rows = False  # only sheets and their strings are read in pieces
        return super().readall()

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        if self._has_rows and _ROW_OR_STRING.search(data):
            self._bytes = self._tags = 0
        self._bytes += len(data)
        self._tags += data.count(b"<")
        if self._bytes > MAX_ROW_CHARACTERS or self._tags > MAX_TAGS:
            raise TooLarge(
                f"{'a row of ' * self._has_rows}its part {excerpt(self._source.name)!r} has over "
                f"{MAX_ROW_CHARACTERS:,} bytes or {MAX_TAGS:,} tags; save the sheet as CSV UTF-8"
            )
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._source.close()
        super().close()


class _Archive(ZipFile):
    def open(self, *arguments: Any, **options: Any) -> Any:
        return _BoundedPart(super().open(*arguments, **options))


class SharedString(Struct, frozen=True):
    scratch: IO[bytes]
    offset: int
    size: int

    def read(self) -> str:
        self.scratch.seek(self.offset)
        return self.scratch.read(self.size).decode()


class SharedStrings:
    """All the text of a workbook is in one list, which its cells point into. It waits on disk."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._offsets = array("Q", [0])

    def load(self, source: IO[bytes]) -> None:
        events = iterparse(source, ("start", "end"))
        _, root = next(events)
        for event, node in events:
            if event == "end" and node.tag == f"{{{SHEET_MAIN_NS}}}si":
                size = self._scratch.write(Text.from_tree(node).content.encode())
                self._offsets.append(self._offsets[-1] + size)
                root.clear()

    def __getitem__(self, index: int) -> SharedString:
        start = self._offsets[index]
        return SharedString(self._scratch, start, self._offsets[index + 1] - start)


class WorkbookReader(ExcelReader):  # type: ignore[misc]
    def __init__(self, stream: IO[bytes], strings: SharedStrings, formulas: bool) -> None:
        super().__init__(stream, read_only=True, data_only=not formulas, keep_links=False)
        self.archive = _Archive(stream)
        self.shared_strings = strings
        with warnings.catch_warnings(action="ignore"):  # of what saving it again would lose
            self.read()

    def read_strings(self) -> None:
        if self.data_only and (part := self.package.find(SHARED_STRINGS)):
            with self.archive.open(part.PartName.lstrip("/")) as source:
                self.shared_strings.load(source)
