"""An output file's results on scratch disk, with the facets to count and to find them by."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from batchmill.follow import SEARCH_SECONDS, Counts, Form, confidence_of
from batchmill.outputs import brief_row, whole_row
from batchmill.processes import ROWS_PER_INSERT, insert_rows, scratch_database
from batchmill.protocol import (
    MAX_LABEL_FIELDS,
    NO_LABEL,
    InvalidInput,
    Result,
    Row,
    RowFilter,
    StoredResult,
    Usage,
    facets_of,
    fields_in,
    result_of,
)

SCHEMA = """
CREATE TABLE records (number INTEGER PRIMARY KEY, confidence, record);
CREATE INDEX least_sure ON records (confidence);
CREATE TABLE facets (facet, number, PRIMARY KEY (facet, number)) WITHOUT ROWID;
"""
ALL = "SELECT number, record FROM records WHERE number > :after ORDER BY number"
OF_FACET = """
SELECT number, record FROM facets JOIN records USING (number)
WHERE number > :after AND facet = :facet ORDER BY number
"""
LEAST_SURE = """
SELECT number, record FROM records
WHERE (confidence, number) >
    (coalesce((SELECT confidence FROM records WHERE number = :after), -1), :after)
ORDER BY confidence, number
"""
# A file has no schema. A field counts as a label if its first answers repeat a few values.
SAMPLE_ROWS, MAX_VALUES, MAX_VALUE_CHARACTERS = 1000, 20, 40
MAX_FACETS = 500

_decode = msgspec.msgpack.Decoder(StoredResult).decode


class OutputIndex:
    """A row's id is its number in the file, from 1. Any thread may ask."""

    def __init__(self, records: Iterable[StoredResult]) -> None:
        self._database = scratch_database(SCHEMA)
        self._lock = threading.Lock()
        self.facets: Counter[str] = Counter()
        self.complete = True
        self.usage = Usage()
        self.rows = 0
        source = iter(records)
        sample = list(islice(source, SAMPLE_ROWS))
        if not sample:
            raise InvalidInput("the file has no results")
        closed, source = _label_fields(sample), chain(sample, source)
        while some := list(islice(source, ROWS_PER_INSERT)):
            self._add([_with_labels(record, closed) for record in some])

    def page(
        self, wanted: RowFilter, after: str | None, limit: int, by_confidence: bool = False
    ) -> tuple[list[Any], str | None]:
        """Also the next page's `after`, unless this is the last."""
        page: list[Any] = []

        def take(id: str, row: Row, result: StoredResult | None) -> bool:
            page.append(brief_row(id, row, result))
            return len(page) > limit

        following = self._scan(wanted, after, take, by_confidence)
        return page[:limit], page[limit - 1]["id"] if len(page) > limit else following

    def counts(self, wanted: RowFilter, after: str | None) -> Counts:
        counts = Counts()

        def take(id: str, row: Row, result: StoredResult | None) -> None:
            counts.rows += 1
            counts.facets.update(facets_of(result))

        counts.after = self._scan(wanted, after, take)
        return counts

    def results(self) -> Iterator[Result]:
        for after in range(0, self.rows, ROWS_PER_INSERT):
            with self._lock:
                some = self._database.execute(ALL, {"after": after}).fetchmany(ROWS_PER_INSERT)
            yield from (result_of(_decode(packed)) for _, packed in some)

    def row(self, id: str) -> dict[str, Any] | None:
        with self._lock:
            query = "SELECT record FROM records WHERE number = ?"
            found = self._database.execute(query, (_number(id),)).fetchone()
        return whole_row(id, *_parted(_decode(found[0]))) if found else None

    def close(self) -> None:
        self._database.close()

    def _scan(
        self, wanted: RowFilter, after: str | None, take: Form, by_confidence: bool = False
    ) -> str | None:
        """As `Search.scan` does with a batch."""
        start, give_up = _number(after or "0"), time.monotonic() + SEARCH_SECONDS
        known = [facet for facet in wanted.indexed if self.complete or facet in self.facets]
        rarest = min(known, key=self.facets.__getitem__, default=None)
        query = LEAST_SURE if by_confidence else OF_FACET if rarest else ALL
        with self._lock:
            for number, packed in self._database.execute(query, {"after": start, "facet": rarest}):
                row, result = _parted(_decode(packed))
                if wanted.matches(row, result) and take(str(number), row, result):
                    break
                if time.monotonic() > give_up:
                    return str(number)
        return None

    def _add(self, records: list[StoredResult]) -> None:
        numbered = list(enumerate(records, start=self.rows + 1))
        self.rows += len(records)
        found = []
        for number, record in numbered:
            if record.completion:
                self.usage += record.completion.usage
            for facet in dict.fromkeys(facets_of(_parted(record)[1])):
                is_open_ended = facet.startswith(("label:", "error:", "finish:"))
                if is_open_ended and len(self.facets) >= MAX_FACETS and facet not in self.facets:
                    self.complete = False
                else:
                    self.facets[facet] += 1
                    found.append((facet, number))
        packed = ((n, confidence_of(r), msgspec.msgpack.encode(r)) for n, r in numbered)
        insert_rows(self._database, "records", packed)
        insert_rows(self._database, "facets", found)


def _label_fields(sample: list[StoredResult]) -> tuple[str, ...]:
    values: defaultdict[str, list[str]] = defaultdict(list)
    for result in map(result_of, sample):
        if result.content and NO_LABEL.isdisjoint(result.flags):
            for name, value in fields_in(result.content).items():
                values[name].append(value)
    return tuple(
        name
        for name, seen in values.items()
        if len(set(seen)) <= min(MAX_VALUES, len(seen) - 1)
        and max(map(len, seen)) <= MAX_VALUE_CHARACTERS
    )[:MAX_LABEL_FIELDS]


def _with_labels(record: StoredResult, closed: tuple[str, ...]) -> StoredResult:
    if not (record.completion and closed):
        return record
    return replace(record, completion=replace(record.completion, closed=closed))


def _parted(record: StoredResult) -> tuple[Row, StoredResult | None]:
    """The error that a file gives a row that never ran is no result."""
    row = Row(record.index, record.line, record.custom_id, b"", record.metadata, file=record.file)
    return row, None if record.error and record.error.status_code is None else record


def _number(id: str) -> int:
    if not (id.isascii() and id.isdigit() and len(id) < 16):
        raise InvalidInput(f"{id[:40]!r} is not the id of a row")
    return int(id)
