"""The key that tells a row from all others of its input, and is the same in every run."""

import hashlib
import pickle
from contextlib import suppress
from typing import Any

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


def values_digest(values: dict[str, Any]) -> bytes:
    try:
        text = canonical_json(canonical(values, _by_state))
    except (RecursionError, ValueError):  # a value holds itself, or has too many digits to write
        text = canonical_json({name: _by_state(value) for name, value in values.items()})
    return hashlib.blake2b(text, digest_size=16).digest()


def _digest(row: ProgramRow) -> bytes:
    """Its file is left out, since a path has many spellings and data gets moved."""
    if row.id is None:
        return values_digest(row.values)
    return hashlib.blake2b(canonical_json(row.id), digest_size=16).digest()


def _by_state(value: Any) -> object:
    """Of an image, say. A `repr` may hold an address, as may the pickle of a tensor."""
    with suppress(Exception):  # a lock has no state to give, and a class can raise anything
        state = pickle.dumps(value.tolist() if hasattr(value, "tolist") else value, protocol=5)
        return {"$object": hashlib.sha256(state).hexdigest()}
    return {"$object": type(value).__qualname__}
