"""Writing results to a file, in the format that its name asks for, or to standard output."""

import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
from xopen import xopen

from batchmill.inputs import COMPRESSED, WORKBOOKS, AnswerColumns, extension_of
from batchmill.outputs.arrow import write_parquet
from batchmill.outputs.delimited import write_delimited
from batchmill.outputs.lines import TableForm, packed_lines
from batchmill.outputs.program_lines import program_form
from batchmill.outputs.table import TableLayout, table_of
from batchmill.processes import ProcessPool
from batchmill.protocol import AnswerType, InvalidInput, StoredResult, output_line

STANDARD_OUTPUT = Path("-")
DELIMITERS = {".csv": ",", ".tsv": "\t"}
BUFFER_BYTES = 1 << 18
_OTHER_FORMATS = (  # a file of such a name would hold JSON lines
    *WORKBOOKS,
    *(".arrow", ".avro", ".db", ".duckdb", ".feather", ".h5", ".ipc", ".npy", ".npz", ".orc"),
    *(".parq", ".pickle", ".pkl", ".pq", ".sqlite", ".tab", ".html", ".md", ".pdf", ".xml"),
)


def is_stream(path: Path) -> bool:
    """Whether this is a pipe, a device or a descriptor, which a new file must not replace."""
    descriptor = path.is_relative_to("/dev/fd") or path == Path("/dev/stdout")
    return path == STANDARD_OUTPUT or descriptor or (path.exists() and not path.is_file())


def is_table(path: Path) -> bool:
    return extension_of(path.name) in (*DELIMITERS, ".parquet")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly, as `head` expects
    except OSError as error:
        if error.errno is None:  # not the file's fault
            raise
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from error


def output_path(given: str | Path) -> Path:
    """Raises `InvalidInput` for a name that asks for more than one file."""
    name = str(given)
    if name.endswith(("/", "/.")):
        example = Path(name, "results.parquet")
        raise InvalidInput(f"cannot write {name}: the output is one file; name it, as in {example}")
    if _is_pattern(name):
        raise InvalidInput(f"cannot write {name}: the output is one file, and this is a pattern")
    return Path(name)


def is_folder(output: str) -> bool:
    return output.endswith("/")


def file_or_folder(given: str) -> str:
    if not is_folder(given):
        return str(output_path(given))
    if _is_pattern(given):
        raise InvalidInput(f"cannot write {given}: the output is one folder, and this is a pattern")
    return given


def _is_pattern(name: str) -> bool:
    has_gap = re.search(r"[*?]|\{\w*(:\w+)?\}|%\d*d\b", name)
    return bool(has_gap) and "://" not in name and not Path(name).exists()


def check_writable(path: Path, chosen: Sequence[str] = ()) -> None:
    """Fail now rather than after the work. An existing file is left as it is."""
    if chosen and not is_table(path):
        raise InvalidInput(f"cannot choose the columns of {path}: name it .csv, .tsv or .parquet")
    if path.suffix.lower() == ".zip" or extension_of(path.name) in _OTHER_FORMATS:
        raise InvalidInput(f"cannot write {path}: name it .jsonl, .csv, .tsv or .parquet")
    if len(path.parts) > 1 and path.parts[0].endswith(":") and not path.parent.exists():
        raise InvalidInput(
            "one file cannot be written to a URL; name a local file, or - to pipe the results. "
            "`run` can write a folder there, if the URL ends in /"
        )
    with _explained(path):
        if path.is_dir():
            raise InvalidInput(f"cannot write {path}: it is a folder")
        if is_stream(path):
            return
        if path.exists():
            path.open("ab").close()
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


class ResultWriter:
    """Any process can `render` a record, in any order. `write` takes pages of what that gave."""

    def __init__(
        self,
        path: Path,
        columns: AnswerColumns,
        raw: bool = False,
        judge: AnswerType | None = None,
        max_columns: int | None = None,
        chosen: Sequence[str] = (),
        of_program: bool = False,
    ) -> None:
        """The lines `of_program` come from a `LinePacker`, and are a table even as JSON."""
        self._path = path
        self._is_table = of_program or is_table(path)
        typed = extension_of(path.name) == ".parquet"
        self.form = (
            program_form(typed=typed, chosen=chosen, input_types=columns.input_types)
            if of_program
            else TableForm(
                columns, typed, raw, judge=judge, max_columns=max_columns, chosen=tuple(chosen)
            )
        )
        self.render: Callable[[StoredResult], bytes] = (
            partial(packed_lines, self.form) if self._is_table else partial(output_line, raw=raw)
        )

    def write(
        self,
        pages: Iterable[list[bytes]],
        pool: ProcessPool,
        live: bool = False,
        writer: str | None = None,
    ) -> None:
        """With `live`, each page of JSON lines shows at once.

        A `writer` that gives its name takes over the unfinished file that it left when killed.
        """
        path = self._path
        unfinished = None if live and not self._is_table else writer or secrets.token_hex(4)
        with _explained(path):
            if not self._is_table:
                with _writing(path, unfinished) as file:
                    for page in pages:
                        file.writelines(page)
                        if live:
                            file.flush()
                            getattr(file, "raw", file).flush()  # xopen puts a compressor there
                return
            if self.form.typed:
                self._write_parquet(pages, pool, unfinished)
                return
            with table_of(pages, self.form) as table, _writing(path, unfinished) as file:
                if delimiter := DELIMITERS.get(extension_of(path.name)):
                    write_delimited(file, table, delimiter, pool)
                else:
                    file.writelines(pool.map(partial(_json_lines, table.layout), table.pages()))

    def _write_parquet(
        self, pages: Iterable[list[bytes]], pool: ProcessPool, unfinished: str | None
    ) -> None:
        from batchmill.outputs.input_types import TypedInput, UnfitColumn  # which imports Arrow

        typed = TypedInput(self.form.columns.input_types)
        with table_of(pages, self.form, typed.fields) as table:
            while True:
                try:
                    with _writing(self._path, unfinished) as file:
                        return write_parquet(file, table, typed, pool)
                except UnfitColumn as unfit:
                    table = table.untyped(*unfit.args)


def _json_lines(layout: TableLayout, page: list[bytes]) -> bytes:
    """A number of the input keeps its spelling."""
    encoder = msgspec.json.Encoder(enc_hook=lambda spelled: msgspec.Raw(str(spelled)))
    return encoder.encode_lines(
        [dict(zip(layout.columns, line, strict=True)) for line in layout.lines(page)]
    )


@contextmanager
def _writing(path: Path, unfinished: str | None) -> Iterator[IO[bytes]]:
    """`unfinished` names the file until it is whole. With none, it is written in place."""
    if path == STANDARD_OUTPUT:
        opening: Any = os.fdopen(os.dup(sys.stdout.fileno()), "wb", BUFFER_BYTES)
    elif unfinished is None or is_stream(path):
        opening = path.open("wb", BUFFER_BYTES)
    else:
        opening = replacing(path.resolve(), unfinished)
    suffix = path.suffix.lower()
    level = 6 if suffix == ".gz" else None  # as gzip itself has
    compress: Any = partial(xopen, mode="wb", compresslevel=level, threads=0, format=suffix[1:])
    with opening as file, compress(file) if suffix in COMPRESSED else nullcontext(file) as plain:
        yield plain


@contextmanager
def replacing(target: Path, name: str) -> Iterator[IO[bytes]]:
    """A file that takes the target's place only once it is whole."""
    unfinished = target.with_name(f".batchmill-{name}.part")
    try:
        with unfinished.open("wb", BUFFER_BYTES) as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
