"""Reading what a folder has, and telling Batchmill's files from those of others."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from batchmill.outputs.folder.manifest import (
    COLUMNS,
    FORMAT,
    MANIFEST,
    PART_NAME,
    RECORD,
    SIDECAR_NAME,
    Manifest,
    PartRecord,
    Sidecar,
    digest_of,
)
from batchmill.outputs.folder.schema import FolderColumns
from batchmill.outputs.folder.shards import Shard
from batchmill.outputs.folder.storage import UNFINISHED_NAME, FolderStorage, side_by_side
from batchmill.protocol import InvalidInput


class PartChanged(InvalidInput):
    pass


def parts_in(
    storage: FolderStorage,
    versions: Mapping[str, str | None],
    is_own: Callable[[str], bool] = lambda name: True,
) -> list[PartRecord]:
    """The manifest is believed only about a part that has not changed since it was written.

    A part of another task is left out if it cannot be read, as when that task has just removed it.
    """
    for name in versions:
        if name.endswith(".parquet") and not (name.startswith(".") or PART_NAME.fullmatch(name)):
            raise InvalidInput(
                f"cannot write {storage.name}: its {name} is not a part, and readers would mix "
                "its rows with the results; move that file away, or write to another folder"
            )
    listed = {part.name: part for part in _listed(storage)} if MANIFEST in versions else {}

    def part_called(name: str) -> PartRecord | None:
        part = listed.get(name)
        if not (part and part.stored and part.stored == versions[name]):
            try:
                part = replace(_record_of(storage, name), stored=versions[name])
            except InvalidInput:
                if is_own(name):
                    raise
                return None
        # Without its keys, the rows of other parts could be given its samples.
        return part if part.sidecar in versions else replace(part, finished=False)

    return [*filter(None, side_by_side(part_called, sorted(filter(PART_NAME.fullmatch, versions))))]


def leftovers_in(names: Collection[str], parts: Iterable[PartRecord]) -> list[str]:
    """Sidecars that none of the parts has, and files that were never finished."""
    used = {part.sidecar for part in parts}
    sidecars = [name for name in names if SIDECAR_NAME.fullmatch(name) and name not in used]
    return [*sidecars, *filter(UNFINISHED_NAME.fullmatch, names)]


def unended_shards(storage: FolderStorage, shards: Sequence[Shard]) -> list[int]:
    """The places of those that lack their last part. Other tasks may be writing meanwhile."""
    parts = parts_in(storage, storage.versions(), lambda name: False)
    ended = {(part.input, part.version) for part in parts if part.last}
    return [at for at, shard in enumerate(shards) if (shard.inputs[0], shard.version) not in ended]


def columns_of(storage: FolderStorage, part: PartRecord) -> FolderColumns:
    footer = _footer_of(storage, part.name)
    check_unchanged(storage, part, footer)
    return msgspec.json.decode(footer[COLUMNS], type=FolderColumns)


def check_unchanged(storage: FolderStorage, part: PartRecord, footer: dict[bytes, bytes]) -> None:
    """A run that has been taken over can still end the one change that it was making."""
    if digest_of(footer.get(COLUMNS)) != part.columns:
        raise PartChanged(
            f"cannot write {storage.name}: another run has changed its {part.name}; run one "
            "command at a time for each folder"
        )


def sidecar_of(storage: FolderStorage, part: PartRecord) -> Sidecar:
    try:
        return msgspec.msgpack.decode(storage.read(part.sidecar), type=Sidecar)
    except msgspec.DecodeError:
        raise _not_ours(storage, part.sidecar) from None


def _listed(storage: FolderStorage) -> list[PartRecord]:
    with suppress(msgspec.DecodeError):
        manifest = msgspec.json.decode(storage.read(MANIFEST), type=Manifest)
        if manifest.batchmill == FORMAT:
            return manifest.parts
    raise _not_ours(storage, MANIFEST)


def _record_of(storage: FolderStorage, name: str) -> PartRecord:
    with suppress(KeyError, msgspec.DecodeError):
        part = msgspec.json.decode(_footer_of(storage, name)[RECORD], type=PartRecord)
        if part.name == name:
            return part
    raise _not_ours(storage, name)


def _footer_of(storage: FolderStorage, name: str) -> dict[bytes, bytes]:
    import pyarrow.parquet  # slow to import

    with storage.reading(name) as file, suppress(pyarrow.ArrowInvalid):
        return pyarrow.parquet.read_metadata(file).metadata or {}
    return {}


def _not_ours(storage: FolderStorage, name: str) -> InvalidInput:
    return InvalidInput(
        f"cannot write {storage.name}: its {name} is damaged, or this release of Batchmill did "
        "not write it; move that file away, or write to another folder"
    )
