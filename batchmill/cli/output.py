"""Writing result lines to a file or to standard output."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from batchmill.errors import InvalidInput

STANDARD_OUTPUT = Path("-")
OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".xlsx", ".gz", ".zst", ".bz2", ".xz", ".zip"}


def is_stream(path: Path) -> bool:
    """Whether this is a pipe, a device or a descriptor, which a new file must not replace."""
    descriptor = path.is_relative_to("/dev/fd") or path == Path("/dev/stdout")
    return path == STANDARD_OUTPUT or descriptor or (path.exists() and not path.is_file())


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


def check_writable(path: Path) -> None:
    """Fail now rather than after the work. An existing file is left as it is."""
    if path.suffix.lower() in OTHER_FORMATS:
        raise InvalidInput(f"cannot write {path}: results are plain JSONL; name it .jsonl")
    with _explained(path):
        if path.is_dir():
            raise InvalidInput(f"cannot write {path}: it is a folder")
        if is_stream(path):
            return
        if path.exists():
            path.open("ab").close()
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_lines(path: Path, lines: Iterable[bytes], live: bool = False) -> None:
    """Replace a file only once all lines are written; with `live`, show each line at once."""
    with _explained(path):
        if live or is_stream(path):
            to_stdout = path == STANDARD_OUTPUT
            with (
                os.fdopen(os.dup(sys.stdout.fileno()), "wb")
                if to_stdout
                else path.open("wb") as file
            ):
                for line in lines:
                    file.write(line)
                    if live:
                        file.flush()
            return
        target = path.resolve()
        partial = target.with_name(f".batchmill-{secrets.token_hex(4)}.part")
        try:
            with partial.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
