"""What the last task to end does for the whole folder: one schema, and the manifest."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from batchmill.outputs.folder.contents import PartChanged, leftovers_in, parts_in
from batchmill.outputs.folder.manifest import WRITER, Settings, digest_of
from batchmill.outputs.folder.shards import Shard
from batchmill.outputs.folder.storage import FolderStorage, TakenOver
from batchmill.outputs.folder.uniform_parts import UniformParts
from batchmill.outputs.lines import TableForm

TRIES = 3


class JoinedFolder(Struct, frozen=True):
    rows: int
    lacking: list[int]  # the places of the shards whose parts are not all there
    is_exact: bool


def join_tasks(
    storage: FolderStorage, shards: Sequence[Shard], settings: Settings, form: TableForm
) -> JoinedFolder | None:
    """For a task that has given up its claim. None if another is left, which will do this."""
    if storage.writers():
        return None
    # A task that starts takes this claim away. One that did so just before shows in the list.
    with suppress(TakenOver), storage.claimed_as(WRITER):
        if storage.writers() == [WRITER]:
            for _ in range(TRIES - 1):
                with suppress(PartChanged):  # by a task that ended at the same time
                    return _joined(storage, shards, settings, form)
            return _joined(storage, shards, settings, form)
    return None


def _joined(
    storage: FolderStorage, shards: Sequence[Shard], settings: Settings, form: TableForm
) -> JoinedFolder:
    """Stale parts are left to the tasks that have not run yet."""
    found = parts_in(storage, versions := storage.versions())
    wanted = [(shard.inputs[0], shard.version, digest_of(settings)) for shard in shards]
    is_wanted = set(wanted).__contains__
    current = [part for part in found if is_wanted((part.input, part.version, part.settings))]
    parts = UniformParts(storage, form, current)
    parts.rewrite_narrow()
    parts.write_manifest(settings)
    storage.remove(leftovers_in(versions, found))
    ended = {part.input for part in current if part.last}
    return JoinedFolder(
        rows=sum(part.rows for part in current),
        lacking=[at for at, shard in enumerate(shards) if shard.inputs[0] not in ended],
        is_exact=all(part.exact for part in parts.by_name.values()),
    )
