"""The files that paths, globs, folders and URLs name. None of them is read."""

# Names stay as their user spelled them, which `pathlib` would not leave them.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH118

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from batchmill.inputs.files import (
    STANDARD_INPUT,
    InputFile,
    chain_of,
    check_file,
    explained,
    is_glob,
    is_url,
    located,
    shown,
)
from batchmill.inputs.option_names import Interface
from batchmill.protocol import InvalidInput

_ANY_DEPTH = "**"
_STATE_FOLDER = ".batchmill"  # `run` keeps one beside its output, which may be among the inputs


def files_of(addresses: Sequence[str], interface: Interface = Interface.PYTHON) -> list[InputFile]:
    """Files of rows. Raises InvalidInput for a local one that cannot be read."""
    named = [_matches_of(each) if _is_pattern(each) else [each] for each in addresses]
    is_shard = len(addresses) > 1 or any(map(is_glob, addresses))
    found = [InputFile(name, is_shard) for name in _once_each(named)]
    for file in found:
        check_file(file, interface)
    return found


def documents_of(addresses: Sequence[str]) -> list[InputFile]:
    """A path that names nothing is a mistake. A file that cannot be read costs only its row."""
    return [InputFile(name, is_shard=True) for name in _once_each(map(_documents_at, addresses))]


def _once_each(named: Iterable[Iterable[str]]) -> list[str]:
    """`a.md` and `./a.md` are one file. Two links to one, as in a Hugging Face cache, are two."""
    real = cache(os.path.realpath)
    first: dict[str, str] = {}
    for names in named:
        for name in names:
            folder, own = os.path.split(name)
            is_path = name != STANDARD_INPUT and not is_url(name)
            first.setdefault(f"{real(folder)}/{own}" if is_path else name, name)
    return list(first.values())


def _documents_at(address: str) -> list[str]:
    if _is_pattern(address):
        if names := [name for name in _matches_of(address) if not _is_special(name)]:
            return names
        raise _no_match(address)
    with explained(shown(address)):
        if address == STANDARD_INPUT or not _is_folder(address):
            return [address]
        if is_url(address):
            names = _remote_below(address)
        else:
            names = [n for n in _walk(address, [_ANY_DEPTH], None) if not _is_special(n)]
        if not names:
            raise ValueError("the folder has no files")
        return sorted(names)


def _is_pattern(address: str) -> bool:
    """A name such as `report [2].md` is a file first, in a bucket as on a disk."""
    if is_url(address) and is_glob(address) and "*" not in address:
        with explained(shown(address)), suppress(PermissionError):
            system, path = located(address)
            return not system.exists(path)
    return is_glob(address)


def _is_folder(address: str) -> bool:
    if not is_url(address):
        os.lstat(address)  # raises, with the cause
        return os.path.isdir(address)
    if shown(address).startswith(("http://", "https://")):  # fsspec would follow a page's links
        return False
    system, path = located(address)
    return bool(system.info(path)["type"] == "directory")


def _is_special(name: str) -> bool:
    """Such as a pipe, on which a reader would wait for ever."""
    return not is_url(name) and not os.path.isfile(name) and os.path.exists(name)


def _matches_of(pattern: str) -> list[str]:
    with explained(shown(pattern)):
        if is_url(pattern):
            matches = _remote_matches(pattern)
        else:
            parts = os.path.expanduser(pattern).split("/")
            paths = _walk("" if parts[0] else "/", parts, set())
            matches = ["./-" if p == STANDARD_INPUT else p for p in paths if not os.path.isdir(p)]
    if not matches:
        raise _no_match(pattern)
    return sorted(matches)


def _no_match(pattern: str) -> InvalidInput:
    return InvalidInput(f"cannot read {shown(pattern)}: no file matches it")


def _walk(path: str, parts: list[str], entered: set[tuple[str, int]] | None) -> Iterator[str]:
    """What matches the parts of a glob below `path`. With no `entered`, `**` follows no link.

    Python's `glob` goes round a loop of links, and passes over a folder that it may not list.
    """
    if not parts:
        yield path
        return
    part, *rest = parts
    if part == _ANY_DEPTH:
        if entered is not None:
            if (place := (os.path.realpath(path), len(rest))) in entered:
                return
            entered.add(place)
        yield from _walk(path, rest or ["*"], entered)
        for entry in _entries(path, "*"):
            is_followed = entered is not None and entry.is_symlink() and os.path.isdir(entry)
            if is_followed or entry.is_dir(follow_symlinks=False):
                yield from _walk(os.path.join(path, entry.name), parts, entered)
    elif "*" not in part and _exists(inner := os.path.join(path, part)):
        yield from _walk(inner, rest, entered)
    elif re.search(r"[*?[]", part):
        for entry in _entries(path, part):
            if not rest or os.path.isdir(entry):
                yield from _walk(os.path.join(path, entry.name), rest, entered)


def _exists(path: str) -> bool:
    with explained(shown(path)), suppress(FileNotFoundError, NotADirectoryError):
        return bool(os.lstat(path))
    return False


def _entries(folder: str, part: str) -> list[os.DirEntry[str]]:
    """Links come last, so that a folder is met by its own name first."""
    with explained(shown(folder or ".")), suppress(NotADirectoryError):
        with os.scandir(folder or ".") as entries:
            found = [e for e in entries if fnmatchcase(e.name, part) and _is_meant(e.name, part)]
        return sorted(found, key=lambda entry: (entry.is_symlink(), entry.name))
    return []


def is_left_out(name: str) -> bool:
    """Whether wildcards and folders of documents pass over a file or a folder of this name."""
    return not _is_meant(name, "*")


def _is_meant(name: str, part: str) -> bool:
    """As in a shell, a wildcard does not stand for a hidden file."""
    if name.endswith(_STATE_FOLDER):
        return part.endswith(_STATE_FOLDER)
    return part.startswith(".") or not name.startswith(".")


def _remote_matches(pattern: str) -> list[str]:
    system, path = located(pattern)
    own, outer = chain_of(pattern)
    root, start = (re.split(r"[^/]*[*?[]", text)[0] for text in (path, own))
    names = _names_in(system.glob(path, detail=True), root, path.removeprefix(root))
    return [start + name + outer for name in names]  # `start` has the host and the credentials


def _remote_below(folder: str) -> list[str]:
    system, path = located(folder)
    own, outer = chain_of(folder)
    names = _names_in(system.find(path, detail=True), f"{path.removesuffix('/')}/", _ANY_DEPTH)
    return [f"{own.removesuffix('/')}/{name}{outer}" for name in names]


def _names_in(listed: dict[str, Any], root: str, pattern: str) -> Iterator[str]:
    """Those of the files, from `root` on. One that ends in `/` is a bucket's mark for a folder."""
    parts = pattern.split("/")
    for path, about in listed.items():
        name = path.removeprefix(root)
        is_meant = all(any(_is_meant(each, part) for part in parts) for each in name.split("/"))
        if is_meant and about["type"] != "directory" and not path.endswith("/"):
            yield name
