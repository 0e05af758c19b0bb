"""An input's files: their addresses, and opening them as plain bytes."""

import io
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, Literal

from msgspec import Struct
from xopen import xopen

from batchmill.inputs.option_names import Interface
from batchmill.protocol import MAX_ROW_CHARACTERS, BatchmillError, InvalidInput, missing_extra

STANDARD_INPUT = "-"
JSON_LINES = (".jsonl", ".ndjson")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_ZIP = b"PK\x03\x04"
_SIGNATURE = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zst>\(\xb5/\xfd|P\*M\x18)"
)
# These wrap no other URL, so a `::` is part of a name, as in `std::vector.html`.
_OF_A_STORE = re.compile(r"(s3a?|gs|gcs|az|abfss?|file)://")
# Also a token alone, or a password with a bare `/`. In other URLs, a user alone is no secret.
_HTTP_LOGIN = re.compile(r"(https?://)(?:[^/]*|[^/:[]*:(?!\d*/)[^@]*)@")
_COLONS = "\ufdd0"  # Unicode sets it aside for a program's own use
_UNREAD_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
WORKBOOKS = (".xlsx", ".xlsm", *_UNREAD_WORKBOOKS)

Container = Literal["parquet", "workbook", "text"]


class InputFile(Struct, frozen=True):
    address: str  # a path, a URL or "-"
    is_shard: bool = False
    # Gives its next bytes, if it comes from elsewhere and the address is only its name.
    source: Callable[[], bytes] | None = None

    @property
    def name(self) -> str:
        return "standard input" if self.address == STANDARD_INPUT else shown(self.address)

    @property
    def extension(self) -> str:
        return extension_of(self.name)


def is_url(address: str) -> bool:
    return bool(re.match(r"[\w+:]+://", address))


def is_glob(address: str) -> bool:
    return bool(re.search(r"[*?[]", shown(address))) and not os.path.lexists(address)


def shown(address: str) -> str:
    """An address without the password or the signature that a URL may hold."""
    if not is_url(address):
        return os.fsencode(address).decode(errors="replace")
    if re.search(r"https?://", address):
        address = _HTTP_LOGIN.sub(r"\1", address.partition("?")[0])
    return re.sub(r"://[^/]*:[^/]*@", "://", address)


def extension_of(name: str) -> str:
    """The extension that tells the format, under any compression."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in COMPRESSED else path.suffix


def chain_of(url: str) -> tuple[str, str]:
    """Its own part, and the rest from the `::` on, as in `zip://*.csv::s3://bucket/all.zip`."""
    found = None if _OF_A_STORE.match(url) else re.match(r"(.*?://.*?)(::.*)", url)
    return (found[1], found[2]) if found else (url, "")


def located(address: str, **options: Any) -> tuple[Any, str]:
    """Its file system of fsspec, and its path there."""
    import fsspec  # slow to import

    if not is_url(address):  # fsspec would take a colon in its name for the end of a protocol
        return fsspec.filesystem("file"), str(Path(os.path.expanduser(address)).absolute())  # noqa: PTH111
    escaped = address.replace("::", _COLONS) if _OF_A_STORE.match(address) else address
    system, path = fsspec.url_to_fs(escaped, **options)
    # Its listings last as long as the process, and would hide a new file or cut a longer one short.
    system.invalidate_cache()
    return system, path.replace(_COLONS, "::")


def file_from(name: str, source: Callable[[], bytes]) -> InputFile:
    check_file(file := InputFile(name, source=source), Interface.HTTP)
    return file


def check_file(file: InputFile, interface: Interface) -> None:
    with explained(file.name):
        if file.extension in _UNREAD_WORKBOOKS:
            raise ValueError("this kind of workbook is not read; save it as .xlsx or CSV UTF-8")
        if file.source or file.address == STANDARD_INPUT or is_url(file.address):
            return
        path = Path(file.address)
        if path.is_dir():
            raise ValueError(
                f"it is a folder; name its files, as in '{path / '*.parquet'}', or make each a "
                f"record with {interface.option('documents', True)}"
            )
        if not os.access(path, os.R_OK):
            path.open("rb").close()  # raises, with the cause


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except BatchmillError:
        raise
    except Exception as error:  # each file system and each codec has exceptions of its own
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, FileNotFoundError):
            cause = "No such file or directory"
        cause = re.sub(r"https?://[^\s'\"]+", lambda url: shown(url[0]), cause)
        raise InvalidInput(f"cannot read {name}: {missing_extra(name, error) or cause}") from error


@contextmanager
def opened(file: InputFile) -> Iterator[tuple[IO[bytes], Container]]:
    """The uncompressed bytes, and what they are. Unless that is text, they can seek."""
    with explained(file.name), ExitStack() as stack:
        stored = _open(file, stack)
        plain = _uncompressed(stored, stack)
        start = plain.peek(4)
        if start.startswith(b"\xd0\xcf\x11\xe0"):
            raise ValueError(
                "it is an .xls workbook, or has a password; save it as .xlsx, without one"
            )
        container: Container = "workbook" if start.startswith(_ZIP) else "text"
        if start.startswith(b"PAR1") or file.extension == ".parquet":
            container = "parquet"
        if container != "text" and not (plain is stored and stored.seekable()):
            plain = _on_disk(plain, stack)
        yield plain, container


def content_of(file: InputFile) -> bytes:
    """All the uncompressed bytes of a file that is to go into one row."""
    with explained(file.name), ExitStack() as stack:
        content: bytes = _uncompressed(_open(file, stack), stack).read(MAX_ROW_CHARACTERS + 1)
        if len(content) > MAX_ROW_CHARACTERS:
            raise ValueError(f"it has over {MAX_ROW_CHARACTERS:,} bytes, too many for one row")
        return content


def _open(file: InputFile, stack: ExitStack) -> Any:
    if source := file.source:
        return io.BufferedReader(_Stream(lambda _: source()))
    if file.address == STANDARD_INPUT:
        return stack.enter_context(os.fdopen(os.dup(sys.stdin.fileno()), "rb"))
    if not is_url(file.address):
        return stack.enter_context(Path(file.address).open("rb"))
    import fsspec

    system, path = located(file.address)
    if file.name.startswith(("http://", "https://")):  # many servers cannot give a range
        return io.BufferedReader(_Stream(stack.enter_context(system.open(path, block_size=0)).read))
    return io.BufferedReader(stack.enter_context(fsspec.core.OpenFile(system, path)))


class _Stream(io.RawIOBase):
    """A source that is read once, from start to end."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(self._read(len(buffer)))
        size = min(len(buffer), len(held))
        buffer[:size], self._held = held[:size], held[size:]
        return size


def _uncompressed(stored: Any, stack: ExitStack) -> Any:
    """The first bytes decide, as standard input has no name and a download's can be wrong."""
    start = stored.peek(10)
    if start.startswith(_ZIP):
        whole = stored if stored.seekable() else _on_disk(stored, stack)
        archive = zipfile.ZipFile(whole)
        # A workbook is an archive itself, as are OpenDocument and EPUB files.
        if {"[Content_Types].xml", "mimetype"}.intersection(archive.namelist()):
            whole.seek(0)
            return whole
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise ValueError(f"it is an archive of {len(names)} files; unpack it")
        return archive.open(names[0])
    found = _SIGNATURE.match(start)
    return xopen(stored, "rb", threads=0, format=found.lastgroup) if found else stored


def _on_disk(source: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, copy)
    copy.seek(0)
    return copy
