"""Parts that are to have one schema, and the writing of them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from batchmill.outputs.arrow import write_pages
from batchmill.outputs.folder.contents import check_unchanged, columns_of
from batchmill.outputs.folder.manifest import (
    COLUMNS,
    MANIFEST,
    RECORD,
    PartRecord,
    Settings,
    digest_of,
    manifest_of,
)
from batchmill.outputs.folder.schema import FolderColumns, PartSchema, joined
from batchmill.outputs.folder.storage import FolderStorage, side_by_side
from batchmill.outputs.lines import TableForm


class UniformParts:
    def __init__(self, storage: FolderStorage, form: TableForm, parts: list[PartRecord]) -> None:
        self._storage, self._form = storage, form
        self.by_name = {part.name: part for part in parts}
        examples = {part.columns: part for part in parts}
        known = [*side_by_side(partial(columns_of, storage), examples.values())]
        self._schemas = {d: PartSchema(form, c) for d, c in zip(examples, known, strict=True)}
        self._columns = joined(form, known)
        self.schema = PartSchema(form, self._columns)

    def widen(self, more: FolderColumns) -> None:
        """For the parts that are put from now on."""
        if (columns := joined(self._form, [self._columns, more])) != self._columns:
            self._columns, self.schema = columns, PartSchema(self._form, columns)

    def put(
        self,
        part: PartRecord,
        pages: Callable[[PartSchema], Iterable[Any]],
        old: PartSchema | None = None,
    ) -> None:
        """`old` is the schema of a part that is being widened."""
        from batchmill.outputs.input_types import UnfitColumn  # which imports Arrow

        while True:
            columns = msgspec.json.encode(self._columns)
            exact = part.exact and (old is None or self.schema.is_exact_from(old))
            record = replace(part, columns=digest_of(columns), exact=exact, stored=None)
            footer = {RECORD: msgspec.json.encode(record), COLUMNS: columns}
            try:
                with self._storage.writing(part.name) as file:
                    write_pages(file, self.schema.arrow, pages(self.schema), footer)
                break
            except UnfitColumn as unfit:
                self.widen(FolderColumns(untyped=[*unfit.args]))
        self._schemas[record.columns] = self.schema
        self.by_name[part.name] = replace(record, stored=self._storage.version(part.name))

    def rewrite_narrow(self) -> None:
        while narrow := self._narrow():
            for part in narrow:
                self.put(part, partial(self._widened, part), self._schemas[part.columns])

    def write_manifest(self, settings: Settings) -> None:
        with self._storage.writing(MANIFEST) as file:
            file.write(manifest_of(settings, [self.by_name[name] for name in sorted(self.by_name)]))

    def _narrow(self) -> list[PartRecord]:
        used = {part.columns for part in self.by_name.values()}
        self._schemas = {digest: self._schemas[digest] for digest in used}
        narrow = {digest for digest in used if not self._schemas[digest].is_same(self.schema)}
        return [part for part in self.by_name.values() if part.columns in narrow]

    def _widened(self, part: PartRecord, schema: PartSchema) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        with self._storage.reading(part.name) as file:
            check_unchanged(self._storage, part, (read := ParquetFile(file)).metadata.metadata)
            yield from schema.widened(read, self._schemas[part.columns])
