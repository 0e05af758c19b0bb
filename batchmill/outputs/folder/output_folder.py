"""Changing a folder so that, whenever that is cut short, it shows no row twice.

Every stale part goes before the first new one comes, and a part's sidecar comes before the part.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from batchmill.outputs.arrow import arrow_pages, write_pages
from batchmill.outputs.folder.contents import columns_of, parts_in, sidecar_of
from batchmill.outputs.folder.manifest import (
    COLUMNS,
    MANIFEST,
    RECORD,
    SIDECAR_NAME,
    PartRecord,
    Settings,
    Sidecar,
    digest_of,
    manifest_of,
)
from batchmill.outputs.folder.plan import plan_for, plan_for_inexact
from batchmill.outputs.folder.schema import FolderColumns, PartSchema, joined
from batchmill.outputs.folder.shards import Shard, logins_of, still_exists
from batchmill.outputs.folder.storage import THREADS, UNFINISHED_NAME, FolderStorage, side_by_side
from batchmill.outputs.lines import TableForm
from batchmill.outputs.table import Table
from batchmill.processes import ProcessPool
from batchmill.protocol import InvalidInput

KEYS_AT_ONCE = 1_000_000


class OutputFolder:
    """Opening it changes no part, and raises `InvalidInput` if the run could do harm."""

    def __init__(
        self, storage: FolderStorage, shards: Sequence[Shard], settings: Settings, form: TableForm
    ) -> None:
        self._storage, self._settings, self.form = storage, settings, form
        self._shards, self.settings = shards, digest_of(settings)
        versions = storage.versions()
        found = parts_in(storage, versions)
        self.plan = plan_for(shards, found, None if form.of_program else self.settings)
        self._check_stale(shards, versions)
        stale = {part.name for part in self.plan.stale}
        self.parts = {part.name: part for part in found if part.name not in stale}
        self._settled = {part.name for part in self.plan.staying}  # or written by this run
        used = {part.sidecar for part in self.parts.values()}
        self._to_remove = [
            sorted(stale),
            [n for n in versions if SIDECAR_NAME.fullmatch(n) and n not in used],
            [n for n in versions if UNFINISHED_NAME.fullmatch(n)],
        ]
        examples = {part.columns: part for part in self.parts.values()}
        known = [*side_by_side(partial(columns_of, storage), examples.values())]
        self._schemas = {d: PartSchema(form, c) for d, c in zip(examples, known, strict=True)}
        self._columns = joined(form, known)
        self._schema = PartSchema(form, self._columns)

    @property
    def lacking(self) -> str | None:
        """What to say if no part has one of the chosen columns."""
        return self._schema.lacking

    def plan_again(self) -> bool:
        """For the parts that widening has left inexact. Says whether there are any."""
        parts = [*self.parts.values()]
        # A program's equal rows are counted across the shards, so it cannot be given only some.
        if self.form.of_program and plan_for_inexact(self._shards, parts).to_read:
            parts = [replace(part, exact=False) for part in parts]
        self.plan = plan_for_inexact(self._shards, parts)
        self._settled = {part.name for part in self.plan.staying}
        return bool(self.plan.to_read)

    def keys(self) -> Iterator[list[bytes]]:
        """The cache's keys that the rows of each part have, but for parts yet to be replaced."""
        parts = [part for name in self._settled if (part := self.parts[name]).rows]
        most = min(THREADS, KEYS_AT_ONCE // max([part.rows for part in parts], default=1))
        for sidecar in side_by_side(partial(sidecar_of, self._storage), parts, max(most, 1)):
            yield sidecar.keys

    def write(
        self,
        part: PartRecord,
        sidecar: Sidecar,
        table: Table,
        columns: FolderColumns,
        pool: ProcessPool,
    ) -> None:
        """`columns` are what this part's own rows have shown."""
        self._remove_stale()
        self._widen(columns)
        with self._storage.writing(part.sidecar) as file:
            file.write(msgspec.msgpack.encode(sidecar))
        before = self.parts.get(part.name)
        self._put(part, lambda its: arrow_pages(Table(its.layout, table.pages), its.typed, pool))
        self._settled.add(part.name)
        if before and before.sidecar != part.sidecar:
            self._storage.remove([before.sidecar])

    def settle(self) -> None:
        """Give every part the newest schema, and bring the manifest up to date."""
        self._remove_stale()
        while narrow := self._narrow_parts():
            for part in narrow:
                self._put(part, partial(self._widened, part), self._schemas[part.columns])
        parts = [self.parts[name] for name in sorted(self.parts)]
        with self._storage.writing(MANIFEST) as file:
            file.write(manifest_of(self._settings, parts))

    def _check_stale(self, shards: Sequence[Shard], versions: dict[str, str | None]) -> None:
        """A trial, or a pattern that matches too little, must not cost a job its results."""
        storage, stale = self._storage, [part for part in self.plan.stale if not part.trial]
        if stale and "limit" in self._settings.options:
            raise InvalidInput(
                f"cannot write {storage.name}: it has the parts of a whole run, which a run with "
                "a limit would replace; write the trial somewhere else"
            )
        given, logins = {name for shard in shards for name in shard.inputs}, logins_of(shards)

        def check_gone(part: PartRecord) -> None:
            is_group = part.files > 1 and part.sidecar in versions
            for name in sidecar_of(storage, part).inputs if is_group else [part.input]:
                try:
                    if name in given or not still_exists(name, storage, logins):
                        continue
                    state = "still exists"
                except InvalidInput as unknown:
                    state = f"may still exist ({unknown})"
                raise InvalidInput(
                    f"cannot write {storage.name}: it has rows of {name}, which {state} and is "
                    "not in this input; name every input of the folder, or write to another. To "
                    f"drop a file's rows, delete its parts, such as {part.name}"
                )

        list(side_by_side(check_gone, stale))

    def _remove_stale(self) -> None:
        while self._to_remove:
            self._storage.remove(self._to_remove.pop(0))

    def _widen(self, more: FolderColumns) -> None:
        if (columns := joined(self.form, [self._columns, more])) != self._columns:
            self._columns, self._schema = columns, PartSchema(self.form, columns)

    def _narrow_parts(self) -> list[PartRecord]:
        used = {part.columns for part in self.parts.values()}
        self._schemas = {digest: self._schemas[digest] for digest in used}
        narrow = {digest for digest in used if not self._schemas[digest].is_same(self._schema)}
        return [part for part in self.parts.values() if part.columns in narrow]

    def _widened(self, part: PartRecord, schema: PartSchema) -> Iterator[Any]:
        with self._storage.reading(part.name) as file:
            yield from schema.widened(file, self._schemas[part.columns])

    def _put(
        self,
        part: PartRecord,
        pages: Callable[[PartSchema], Iterable[Any]],
        old: PartSchema | None = None,
    ) -> None:
        """`old` is the schema of a part that is being widened."""
        from batchmill.outputs.input_types import UnfitColumn  # which imports Arrow

        while True:
            columns = msgspec.json.encode(self._columns)
            exact = part.exact and (old is None or self._schema.is_exact_from(old))
            record = replace(part, columns=digest_of(columns), exact=exact, stored=None)
            footer = {RECORD: msgspec.json.encode(record), COLUMNS: columns}
            try:
                with self._storage.writing(part.name) as file:
                    write_pages(file, self._schema.arrow, pages(self._schema), footer)
                break
            except UnfitColumn as unfit:
                self._widen(FolderColumns(untyped=[*unfit.args]))
        self._schemas[record.columns] = self._schema
        self.parts[part.name] = replace(record, stored=self._storage.version(part.name))
