"""An input as shards: the files that get parts of their own, and whether each has changed."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from batchmill.inputs import files
from batchmill.outputs.folder.manifest import MANIFEST, PART_NAME, PRIVATE, digest_of, part_name
from batchmill.outputs.folder.storage import FolderStorage, side_by_side, version_in
from batchmill.protocol import InvalidInput, ReadOptions

DOCUMENTS_PER_SHARD = 1000  # on average

_SERVER = re.compile(r"^[\w+:]+://[^/]*/")
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")  # of a name that is not UTF-8


class Shard(Struct, frozen=True):
    """One file of rows, or a run of documents."""

    files: list[files.InputFile]
    inputs: list[str]  # what the folder calls them
    version: str | None  # none if a change could not be seen, so that its parts never stay
    names_images: bool = False  # whose files can change while it does not


def shards_of(
    sources: Sequence[str],
    found: Sequence[files.InputFile],
    asked: ReadOptions,
    storage: FolderStorage,
) -> list[Shard]:
    """`found` are the files that the `sources` name. None of them is read."""
    named: dict[str, files.InputFile] = {}
    for file in found:
        first = named.setdefault(_name_of(file, storage), file)
        if first.address != file.address and files.is_url(file.address):
            raise InvalidInput(
                f"cannot write {storage.name}: two inputs have the URL {file.name}, apart from a "
                "query or a password, so their parts could not be told apart; write one file"
            )
    groups = list(_in_runs([*named])) if asked.documents else [[name] for name in named]
    # A link can lead a pattern into the folder, which only its matches show.
    sources = [*sources, *(f.address for f in found if PART_NAME.search(f.name))]
    _check_apart(sources, [part_name(group[0], 0) for group in groups], storage)
    versions = dict(zip(named, side_by_side(_version_of, named.values()), strict=True))
    names_images = _shows_other_files(asked)

    def shard(group: list[str]) -> Shard:
        its = [(name, versions[name]) for name in group]
        is_known = all(version for _, version in its) and not asked.limit
        # The column `file` is there even for one file, since another may join it.
        members = [replace(named[name], is_shard=True) for name in group]
        return Shard(members, group, digest_of(its) if is_known else None, names_images)

    return [*map(shard, groups)]


def logins_of(shards: Sequence[Shard]) -> dict[str, str]:
    """The start of each of their URLs, by that start without its password."""
    starts = (_SERVER.match(file.address) for shard in shards for file in shard.files)
    return {files.shown(start[0]): start[0] for start in starts if start}


def still_exists(input: str, storage: FolderStorage, logins: Mapping[str, str]) -> bool:
    """Raises `InvalidInput` if its server does not say."""
    if input == files.STANDARD_INPUT:
        return False
    if files.is_url(input):
        address = _SERVER.sub(lambda start: logins.get(start[0], start[0]), input)
    else:
        path = _ESCAPED_BYTE.sub(lambda byte: os.fsdecode(bytes.fromhex(byte[1])), input)
        address = os.path.normpath(Path(storage.root, path))
    with files.explained(input):
        system, path = files.located(address)
        try:  # `isfile` would take a server that is away for a file that has gone
            return bool(system.info(path)["type"] == "file")
        except (FileNotFoundError, NotADirectoryError) as error:
            # Over HTTP, fsspec raises this whatever the cause.
            cause = error.__cause__ if re.match("https?:", address) else None
            if cause and getattr(cause, "status", None) not in (404, 410):
                raise cause from None
            return False


def _name_of(file: files.InputFile, storage: FolderStorage) -> str:
    """A local file goes by its path from a local folder, so that the two can move together."""
    if file.address == files.STANDARD_INPUT:
        return file.address
    address = re.sub(r"^(file|local)://", "", file.address)
    if files.is_url(address):
        return file.name
    path = os.path.abspath(address)  # noqa: PTH100
    path = os.path.relpath(path, storage.root) if storage.is_local else path
    return os.fsencode(path).decode(errors="backslashreplace")  # two names must not become one


def _shows_other_files(asked: ReadOptions) -> bool:
    prompt = asked.prompt or ""
    if asked.documents and "{%" not in prompt:  # a statement could give `path` another value
        prompt = re.sub(r"\bimage\s*\(\s*path\s*[,)]", "", prompt)
    return bool(re.search(r"\bimage\s*\(", prompt))


def _in_runs(names: list[str]) -> Iterator[list[str]]:
    """A name alone says whether it ends a run, so a document that comes or goes changes one."""
    start = 0
    for end, name in enumerate(names, start=1):
        if end == len(names) or int(digest_of(name), 16) % DOCUMENTS_PER_SHARD == 0:
            yield names[start:end]
            start = end


def _version_of(file: files.InputFile) -> str | None:
    is_file = files.is_url(file.address) or Path(file.address).is_file()
    if file.address == files.STANDARD_INPUT or not is_file:  # such as a pipe
        return None
    with files.explained(file.name):
        system, path = files.located(file.address)
        version = version_in(system.info(path))
    # A query, which the name lacks, can choose another file.
    return version and digest_of([version, file.address.partition("?")[2]])


def _check_apart(sources: Sequence[str], parts: list[str], storage: FolderStorage) -> None:
    from fsspec.utils import glob_translate

    def real(path: str) -> str:
        return os.path.realpath(path) if storage.is_local else path.rstrip("/")

    root = real(storage.root)
    own = [*parts, MANIFEST, f"{PRIVATE}/{part_name('', 0)}.{digest_of('')}"]
    for address in sources:
        if address == files.STANDARD_INPUT or (path := storage.path_of(address)) is None:
            continue
        if files.is_glob(address):
            pattern = re.compile(glob_translate(real(path)))
            is_taken = any(pattern.fullmatch(f"{root}/{name}") for name in own)
        else:  # a folder of documents, or a part that has been matched
            folder, _, name = (path := real(path)).rpartition("/")
            is_part = folder == root and bool(PART_NAME.fullmatch(name))
            is_taken = is_part or f"{root}/".startswith(f"{path}/")
        if is_taken:
            raise InvalidInput(
                f"cannot write {storage.name}: {files.shown(address)} would take its files for "
                "an input; put the output elsewhere"
            )
