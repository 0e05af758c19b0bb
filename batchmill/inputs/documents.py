"""Files that are one record each, with the columns `path` and `text`."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from batchmill.inputs import cells
from batchmill.inputs.files import (
    STANDARD_INPUT,
    InputFile,
    content_of,
    explained,
    is_glob,
    is_url,
    matches_of,
    shown,
)
from batchmill.inputs.frames import frame_of
from batchmill.inputs.images import image_type_of
from batchmill.inputs.option_names import Interface
from batchmill.inputs.text import BYTE_ORDER_MARK, not_encoded
from batchmill.protocol import InputRow, InvalidInput, ReadOptions, Refusal

PATH, TEXT = "path", "text"
_EXTENSIONS = (
    *(".md", ".markdown", ".rst", ".tex", ".rtf", ".htm", ".html", ".xml", ".pdf", ".epub", ".eml"),
    *(".doc", ".docx", ".odt", ".pptx", ".py", ".ipynb", ".png", ".jpg", ".jpeg", ".webp", ".gif"),
)
# By their first bytes. Some of these would decode without an error.
_NOT_TEXT = {b"%PDF-": "a PDF", b"PK\3\4": "an Office file", b"\xd0\xcf\x11\xe0": "an Office file"}


class Document(Struct, frozen=True):
    path: str
    text: str | None = None
    why_no_text: str = ""  # which fails the row only if a template needs its text
    image: bytes = b""  # an upload or a pipe cannot be read again for `image(path)`

    @property
    def record(self) -> dict[str, str]:
        return {PATH: self.path} | ({} if self.text is None else {TEXT: self.text})


def check_options(options: ReadOptions, needed: list[str], interface: Interface) -> None:
    """`needed` are the columns that the templates and the options name."""
    option = interface.option
    if options.prompt is None and options.embed is None:
        example = option("prompt", "Summarise: {{ text }}")
        raise InvalidInput(f"{option('documents')} needs a prompt, such as {example}")
    if options.quoted is not None:
        raise InvalidInput(f"{option('quoted')} is for tables, and not for {option('documents')}")
    for name in needed:
        if not cells.spellings_of(name, (PATH, TEXT)):
            raise InvalidInput(f"with {option('documents')}, {cells.no_column(name, (PATH, TEXT))}")


def check_holds_rows(file: InputFile, interface: Interface) -> None:
    if file.extension in _EXTENSIONS:
        raise InvalidInput(
            f"cannot read {file.name}: it is a document, and not a file of rows; to make each file "
            f"one record, with `path` and `text`, give {interface.option('documents', True)}"
        )


def paths_among(source: object) -> list[str]:
    """Where rows are files, a text can only be a path, and so a list may hold either."""
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if isinstance(source, Mapping) or not isinstance(source, Iterable) or frame_of(source):
        raise needs_files("a table or a record")
    paths = []
    for each in source:
        if not isinstance(each, str | os.PathLike):
            raise needs_files(f"a {type(each).__name__}")
        paths.append(os.fspath(each))
    return paths


def needs_files(given: str) -> InvalidInput:
    return InvalidInput(f"`documents` needs a path, a glob, a URL or a list of them, not {given}")


def files_among(addresses: Sequence[str]) -> list[InputFile]:
    """A path that names nothing is a mistake. A file that cannot be read costs only its row."""
    found = dict.fromkeys(name for address in addresses for name in _named_by(address))
    return [InputFile(name, is_shard=True) for name in found]


def _named_by(address: str) -> list[str]:
    if is_glob(address):
        return _matching(address)
    with explained(shown(address)):
        if address == STANDARD_INPUT or not _is_folder(address):
            return [address]
        if names := sorted(_below(address)):
            return names
        raise ValueError("the folder has no files")


def _matching(pattern: str) -> list[str]:
    return [name for name in matches_of(pattern) if not _is_special(name)]


def _is_folder(address: str) -> bool:
    if not is_url(address):
        Path(address).lstat()  # raises, with the cause
        return Path(address).is_dir()
    if shown(address).startswith(("http://", "https://")):  # fsspec would follow a page's links
        return False
    import fsspec

    system, path = fsspec.core.url_to_fs(address)
    return bool(system.info(path)["type"] == "directory")


def _below(folder: str) -> Iterator[str]:
    """Hidden files are left out, as a shell leaves them out."""
    if is_url(folder):
        root = folder.removesuffix("/")
        yield from (name for name in _matching(f"{root}/**") if "/." not in name[len(root) :])
        return
    with os.scandir(folder) as entries:  # a glob would pass over a folder that it may not list
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible:
        if entry.is_dir(follow_symlinks=False):
            with explained(shown(entry.path)):
                yield from _below(entry.path)
        elif not _is_special(entry.path):
            yield entry.path


def _is_special(name: str) -> bool:
    """Such as a pipe, on which a reader would wait for ever, or a bucket's mark for a folder."""
    if is_url(name):
        return name.endswith("/")
    return os.path.exists(name) and not os.path.isfile(name)  # noqa: PTH110, PTH113


def row_of(file: InputFile, encoding: str, interface: Interface) -> InputRow:
    try:
        content = content_of(file)
    except InvalidInput as error:
        return InputRow(Document(file.name), 1, file.name, Refusal(str(error)))
    return InputRow(_document(file.name, content, encoding, interface), 1, file.name)


def _document(path: str, content: bytes, encoding: str, interface: Interface) -> Document:
    if image_type_of(content):
        cause = "the file is an image, and has no `text`; show it with {{ image(path) }}"
        return Document(path, None, cause, content)
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            return Document(path, None, f"the file is {kind}; convert it to plain text first")
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
        if "\0" not in text:
            return Document(path, text.removeprefix(BYTE_ORDER_MARK))
    except UnicodeError:
        pass
    return Document(path, None, f"the file is binary, or {not_encoded(encoding, interface)}")
