"""Shards as one stream of rows, and that stream's results as parts.

The batches in between may end anywhere, so a large shard need not be read before a model starts.
"""

import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice

import msgspec

from batchmill.inputs import InputTypes, Unfilled, files
from batchmill.outputs.folder.manifest import PRIVATE, PartRecord, Sidecar, part_name
from batchmill.outputs.folder.output_folder import OutputFolder
from batchmill.outputs.folder.schema import FolderColumns
from batchmill.outputs.folder.shards import Shard
from batchmill.outputs.lines import TableForm, packed_lines
from batchmill.outputs.table import TableBuilder
from batchmill.processes import ProcessPool
from batchmill.protocol import InputRow, ReadOptions, RowError, StoredResult

PART_ROWS = 1_000_000
# Only another shard, model or option can mend these. Any other error may lie with the service,
# its capacity or another shard, as a repeated id does, so the next run tries its row again.
LASTING_ERRORS = {
    *("invalid_json_line", "invalid_request", "context_length_exceeded", "result_too_large"),
    *("invalid_image", "invalid_image_url"),
}

Read = Callable[[Sequence[files.InputFile]], Iterator[InputRow]]

_decode = msgspec.msgpack.Decoder(tuple[str, list[str], bytes]).decode


def part_lines(form: TableForm, record: StoredResult) -> bytes:
    flags = record.completion.flags if record.completion else ()
    return part_entry(record.error, flags, packed_lines(form, record))


def part_entry(error: RowError | None, flags: tuple[str, ...], packed: bytes) -> bytes:
    """A row's outcome and flags, and its lines."""
    outcome = "succeeded"
    if error:
        failure = "refused" if error.code in LASTING_ERRORS else "faulted"
        outcome = "cancelled" if error.status_code is None else failure
    return msgspec.msgpack.encode((outcome, flags, packed))


class _OpenPart:
    """One whose rows are being read, or whose results are still to come."""

    def __init__(self, shard: Shard, number: int, form: TableForm) -> None:
        self.shard, self.number, self._form = shard, number, form
        self.rows = 0
        self.is_last: bool | None = None  # known once all its rows have been read
        self.has_unread = False  # a document, which the next run may be able to read
        self.types = InputTypes()
        self.keys: list[bytes] = []
        self.outcomes: Counter[str] = Counter()
        self.flags: Counter[str] = Counter()

    @cached_property
    def builder(self) -> TableBuilder:
        """It holds a file open, and a window can have thousands of parts."""
        return TableBuilder(self._form)

    def record(self, settings: str, trial: bool) -> PartRecord:
        name, outcomes = part_name(self.shard.inputs[0], self.number), self.outcomes
        return PartRecord(
            name=name,
            input=self.shard.inputs[0],
            files=len(self.shard.inputs),
            version=self.shard.version,
            number=self.number,
            last=bool(self.is_last),
            settings=settings,
            trial=trial,
            finished=not (outcomes["cancelled"] or outcomes["faulted"] or self.has_unread),
            rows=self.rows,
            failed=outcomes["refused"] + outcomes["faulted"],
            cancelled=outcomes["cancelled"],
            flags=dict(self.flags),
            sidecar=f"{PRIVATE}/{name}.{secrets.token_hex(8)}",
        )


class PartCutter:
    def __init__(self, folder: OutputFolder, read: Read, asked: ReadOptions) -> None:
        self.folder = folder
        self._read = read
        self._left = asked.limit
        self._of_documents = asked.documents
        self._open: deque[_OpenPart] = deque()

    def rows(self) -> Iterator[InputRow]:
        """Those of every part that is to be made."""
        for each in self.folder.plan.to_read:
            if self._left == 0:
                return
            rows = islice(filter(_holds_something, self._read(each.shard.files)), self._left)
            ahead = [*islice(rows, 1)]
            for number in count():
                part = _OpenPart(each.shard, number, self.folder.form)
                its_rows = islice(chain(ahead, rows), PART_ROWS)
                if number in each.finished:
                    deque(its_rows, maxlen=0)
                else:
                    self._open.append(part)
                    yield from self._counted(its_rows, part)
                ahead = [*islice(rows, 1)]
                part.is_last = not ahead
                if part.is_last:
                    break

    def take(self, results: Iterable[tuple[bytes, bytes | None]], pool: ProcessPool) -> None:
        """Takes the next rows' `part_lines` and keys, and writes each part that is then whole."""
        self.add(results, pool)
        self.folder.settle()

    def add(self, results: Iterable[tuple[bytes, bytes | None]], pool: ProcessPool) -> int:
        """As `take`, but it leaves the folder to be settled. Says how many parts it wrote."""
        before = len(self._open)
        self._write_whole(pool)
        for lines, key in results:
            part = self._open[0]
            outcome, flags, packed = _decode(lines)
            part.builder.add([packed])
            part.outcomes[outcome] += 1
            if flags:
                part.flags.update(flags)
            if key:
                part.keys.append(key)
            self._write_whole(pool)
        return before - len(self._open)

    def keys(self) -> Iterator[list[bytes]]:
        """Of all the rows that have been taken, and of the parts that stay."""
        yield from self.folder.keys()
        yield from (part.keys for part in self._open if part.keys)

    def close(self) -> None:
        if self._open:
            self._open[0].builder.close()

    def _counted(self, rows: Iterator[InputRow], part: _OpenPart) -> Iterator[InputRow]:
        for row in rows:
            part.rows += 1
            part.types.add(row.types)
            part.has_unread |= self._of_documents and row.refusal is not None
            if self._left:
                self._left -= 1
            yield row

    def _write_whole(self, pool: ProcessPool) -> None:
        while self._open and (part := self._open[0]).is_last is not None:
            if part.outcomes.total() < part.rows:
                return
            sidecar = Sidecar(part.shard.inputs, part.keys)
            columns = FolderColumns(part.builder.columns(), part.types.gathered())
            record = part.record(self.folder.settings, trial=self._left is not None)
            self.folder.write(record, sidecar, part.builder.table(), columns, pool)
            self._open.popleft().builder.close()


def _holds_something(row: InputRow) -> bool:
    """A line with only a byte-order mark gets no result, and results are matched by their order."""
    is_line = isinstance(row.value, str) and not isinstance(row, Unfilled)
    return not is_line or row.value.strip() != "\ufeff"
