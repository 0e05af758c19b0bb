"""Files that are one record each, with the columns `path` and `text`."""

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec import Struct

from batchmill.inputs import cells
from batchmill.inputs.files import InputFile, content_of, is_url
from batchmill.inputs.frames import frame_of
from batchmill.inputs.images import image_type_of
from batchmill.inputs.option_names import Interface
from batchmill.inputs.text import BYTE_ORDER_MARK, not_encoded
from batchmill.protocol import InputRow, InvalidInput, ReadOptions, Refusal

PATH, TEXT = "path", "text"
FETCHES = 8  # each may hold a whole row, and an SSH server starts to refuse logins at ten
_EXTENSIONS = (
    *(".md", ".markdown", ".rst", ".tex", ".rtf", ".htm", ".html", ".xml", ".pdf", ".epub", ".eml"),
    *(".doc", ".docx", ".odt", ".pptx", ".py", ".ipynb", ".png", ".jpg", ".jpeg", ".webp", ".gif"),
)
# By their first bytes. Some of these would decode without an error.
_NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"PK\3\4": "an Office file or an e-book",
    b"\xd0\xcf\x11\xe0": "an Office file",
}


class Document(Struct, frozen=True):
    path: str
    text: str | None = None
    why_no_text: str = ""  # which fails the row only if a template needs its text
    image: bytes = b""  # an upload or a pipe cannot be read again for `image(path)`

    @property
    def lack(self) -> str:
        """`why_no_text`, without the advice for a template."""
        return "the file is an image" if self.image else self.why_no_text

    @property
    def record(self) -> dict[str, str]:
        return {PATH: self.path} | ({} if self.text is None else {TEXT: self.text})


def check_options(options: ReadOptions, needed: list[str], interface: Interface) -> None:
    """`needed` are the columns that the templates and the options name."""
    option = interface.option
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


def rows_of(files: Sequence[InputFile], encoding: str, interface: Interface) -> Iterator[InputRow]:
    """In their order. A server is asked for the next few at once, since each is mostly a wait."""
    if not any(is_url(file.address) for file in files):
        yield from (_row_of(file, encoding, interface) for file in files)
        return
    threads = ThreadPoolExecutor(FETCHES)
    ahead: deque[Future[InputRow]] = deque()
    try:
        for file in files:
            ahead.append(threads.submit(_row_of, file, encoding, interface))
            if len(ahead) == FETCHES:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(wait=False)


def _row_of(file: InputFile, encoding: str, interface: Interface) -> InputRow:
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
