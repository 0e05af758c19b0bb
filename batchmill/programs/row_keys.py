"""The key that tells a row from all others of its input, and is the same in every run."""

import hashlib

from batchmill.processes import ROWS_PER_INSERT, insert_rows, scratch_database
from batchmill.programs.canonical import canonical, canonical_json
from batchmill.programs.rows import ProgramRow


class RowKeys:
    """A key is a digest of the row, and which of the rows with that digest it is."""

    def __init__(self) -> None:
        self._seen = scratch_database(
            "CREATE TABLE seen (digest BLOB PRIMARY KEY ON CONFLICT REPLACE, count) WITHOUT ROWID"
        )

    def of(self, rows: list[ProgramRow]) -> list[bytes]:
        keys = []
        for start in range(0, len(rows), ROWS_PER_INSERT):
            digests = [_digest(row) for row in rows[start : start + ROWS_PER_INSERT]]
            query = f"SELECT * FROM seen WHERE digest IN ({','.join('?' * len(digests))})"
            counts: dict[bytes, int] = dict(self._seen.execute(query, digests))
            for digest in digests:
                counts[digest] = counts.get(digest, 0) + 1
                keys.append(digest + counts[digest].to_bytes(8))
            insert_rows(self._seen, "seen", counts.items())
        return keys

    def close(self) -> None:
        self._seen.close()


def _digest(row: ProgramRow) -> bytes:
    try:
        told = canonical([row.file, row.values if row.id is None else row.id], _by_type)
        text = canonical_json(told)
    except (RecursionError, ValueError):  # a value holds itself, or has too many digits to write
        text = ascii(row.file).encode()
    return hashlib.blake2b(text, digest_size=16).digest()


def _by_type(value: object) -> object:
    """A `repr` may hold an address. Rows that differ only here are told apart by their order."""
    return {"$object": type(value).__qualname__}
