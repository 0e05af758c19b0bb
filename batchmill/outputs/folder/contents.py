"""Reading what a folder has, and telling Batchmill's files from those of others."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from batchmill.outputs.folder.manifest import (
    COLUMNS,
    FORMAT,
    MANIFEST,
    PART_NAME,
    RECORD,
    Manifest,
    PartRecord,
    Sidecar,
)
from batchmill.outputs.folder.schema import FolderColumns
from batchmill.outputs.folder.storage import FolderStorage, side_by_side
from batchmill.protocol import InvalidInput


def parts_in(storage: FolderStorage, versions: Mapping[str, str | None]) -> list[PartRecord]:
    """The manifest is believed only about a part that has not changed since it was written."""
    for name in versions:
        if name.endswith(".parquet") and not (name.startswith(".") or PART_NAME.fullmatch(name)):
            raise InvalidInput(
                f"cannot write {storage.name}: its {name} is not a part, and readers would mix "
                "its rows with the results; move that file away, or write to another folder"
            )
    listed = {part.name: part for part in _listed(storage)} if MANIFEST in versions else {}

    def part_called(name: str) -> PartRecord:
        part = listed.get(name)
        if not (part and part.stored and part.stored == versions[name]):
            part = replace(_record_of(storage, name), stored=versions[name])
        # Without its keys, the rows of other parts could be given its samples.
        return part if part.sidecar in versions else replace(part, finished=False)

    return [*side_by_side(part_called, sorted(filter(PART_NAME.fullmatch, versions)))]


def columns_of(storage: FolderStorage, part: PartRecord) -> FolderColumns:
    return msgspec.json.decode(_footer_of(storage, part.name)[COLUMNS], type=FolderColumns)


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
