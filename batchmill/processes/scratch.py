"""Scratch tables and files that spill to disk, so that memory does not grow with a batch."""

import os
import sqlite3
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import IO

ROWS_PER_INSERT = 128


def scratch_database(schema: str) -> sqlite3.Connection:
    """A private database under TMPDIR that disappears when it is closed."""
    database = sqlite3.connect("", check_same_thread=False)
    # The thread sorts one part of a large table while the next is read.
    settings = "PRAGMA journal_mode = OFF; PRAGMA cache_size = -8192; PRAGMA threads = 1"
    database.executescript(f"{settings}; {schema}")
    return database


def insert_rows(database: sqlite3.Connection, table: str, rows: Iterable[Sequence[object]]) -> None:
    """Faster than `executemany`, which runs a statement for each row."""
    source = iter(rows)
    while some := list(islice(source, ROWS_PER_INSERT)):
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        database.execute(f"INSERT INTO {table} VALUES {marks}", [*chain.from_iterable(some)])


def scratch_file() -> IO[bytes]:
    """A file where SQLite keeps its own. Without TMPDIR that is not /tmp, which may be memory."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK | os.X_OK)
    return tempfile.TemporaryFile(dir="/var/tmp" if on_disk else None)
