"""Changing a folder so that, whenever that is cut short, it shows no row twice.

Every stale part goes before the first new one comes, and a part's sidecar comes before the part.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from batchmill.outputs.arrow import arrow_pages
from batchmill.outputs.folder.array_task import ArrayTask
from batchmill.outputs.folder.contents import leftovers_in, parts_in, sidecar_of
from batchmill.outputs.folder.manifest import (
    PartRecord,
    Settings,
    Sidecar,
    digest_of,
    input_digest_in,
)
from batchmill.outputs.folder.plan import plan_for, plan_for_inexact
from batchmill.outputs.folder.schema import FolderColumns
from batchmill.outputs.folder.shards import Shard, logins_of, still_exists
from batchmill.outputs.folder.storage import THREADS, FolderStorage, side_by_side
from batchmill.outputs.folder.uniform_parts import UniformParts
from batchmill.outputs.lines import TableForm
from batchmill.outputs.table import Table
from batchmill.processes import ProcessPool
from batchmill.protocol import InvalidInput

KEYS_AT_ONCE = 1_000_000


class OutputFolder:
    """Opening it changes no part, and raises `InvalidInput` if the run could do harm.

    A task has only the parts of its own shards, and the first also those of shards that have gone.
    """

    def __init__(
        self,
        storage: FolderStorage,
        shards: Sequence[Shard],
        settings: Settings,
        form: TableForm,
        task: ArrayTask | None = None,
    ) -> None:
        self._storage, self._settings, self.form = storage, settings, form
        self._task, self.settings = task, digest_of(settings)
        self._shards = task.share_of(shards) if task else shards
        places = {digest_of(shard.inputs[0]): at for at, shard in enumerate(shards)}

        def is_own(name: str) -> bool:
            return not task or places.get(input_digest_in(name), 0) % task.count == task.index

        self._is_own = is_own
        found = parts_in(storage, versions := storage.versions(), is_own)
        reusable = None if form.of_program else self.settings
        whole = plan_for(shards, found, reusable)
        self._check_stale(shards, whole.stale, versions)
        self._of_others = [part for part in whole.staying if not is_own(part.name)]
        found = [part for part in found if is_own(part.name)]
        self.plan = plan_for(self._shards, found, reusable)
        stale = {part.name for part in self.plan.stale}
        self._parts = UniformParts(storage, form, [p for p in found if p.name not in stale])
        self.parts = self._parts.by_name
        self._settled = {part.name for part in self.plan.staying}  # or written by this run
        # To a task, what another is writing would look left over.
        self._to_remove = [
            sorted(stale),
            [] if task else leftovers_in(versions, self.parts.values()),
        ]

    @property
    def lacking(self) -> str | None:
        """What to say if no part has one of the chosen columns."""
        return self._parts.schema.lacking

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
        settled = [self.parts[name] for name in self._settled]
        # Another number of tasks may have made others' parts from this task's answers.
        parts = [part for part in (*settled, *self._of_others) if part.rows]
        most = min(THREADS, KEYS_AT_ONCE // max([part.rows for part in parts], default=1))
        yield from side_by_side(self._keys_of, parts, max(most, 1))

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
        self._parts.widen(columns)
        with self._storage.writing(part.sidecar) as file:
            file.write(msgspec.msgpack.encode(sidecar))
        before = self.parts.get(part.name)
        self._parts.put(part, lambda s: arrow_pages(Table(s.layout, table.pages), s.typed, pool))
        self._settled.add(part.name)
        if before and before.sidecar != part.sidecar:
            self._storage.remove([before.sidecar])

    def settle(self) -> None:
        """Give every part the newest schema, and bring the manifest up to date."""
        self._remove_stale()
        self._parts.rewrite_narrow()
        if not self._task:
            self._parts.write_manifest(self._settings)

    def _keys_of(self, part: PartRecord) -> list[bytes]:
        try:
            return sidecar_of(self._storage, part).keys
        except InvalidInput:
            if self._is_own(part.name):
                raise
            return []  # its task has made it again

    def _check_stale(
        self, shards: Sequence[Shard], stale: list[PartRecord], versions: dict[str, str | None]
    ) -> None:
        """A trial, or a pattern that matches too little, must not cost a job its results."""
        storage, stale = self._storage, [part for part in stale if not part.trial]
        if stale and "limit" in self._settings.options:
            raise InvalidInput(
                f"cannot write {storage.name}: it has the parts of a whole run, which a run with "
                "a limit would replace; write the trial somewhere else"
            )
        given, logins = {name for shard in shards for name in shard.inputs}, logins_of(shards)

        def check_gone(part: PartRecord) -> None:
            is_group = part.files > 1 and part.sidecar in versions and self._is_own(part.name)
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
