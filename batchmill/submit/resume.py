"""Carrying finished rows from a run's earlier batches into its next one."""

import hashlib
from typing import Any

import msgspec
from msgspec.msgpack import encode
from msgspec.structs import replace

from batchmill.processes import scratch_database
from batchmill.protocol import Row, StoredResult, place
from batchmill.store import Connection, all_parcels, batches
from batchmill.submit.repeats import request_hash
from batchmill.submit.row_builder import default_id

RUN_LABEL = "context"  # every batch of `run` has it
CACHE_ARGUMENTS = (
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    "cpu_offload_gb",
    "tensor_parallel_size",
    "pipeline_parallel_size",
)
# An earlier batch is kept whole if more than this share of its rows has results left over.
WORTH_KEEPING = 0.05
SCHEMA = """
CREATE TABLE finished (id TEXT UNIQUE, digest, age, line, batch, changes, record);
CREATE INDEX by_row ON finished (digest, age, line);
"""


def _digest(row: Row) -> bytes:
    # An id made from the line number is left out, so that adding a line spoils no other row.
    custom_id = None if row.custom_id == default_id(row.file, row.line) else row.custom_id
    # A repeated row is stored with its keys in the order of the first like it.
    request = row.body and request_hash(msgspec.json.decode(row.body))
    content = encode((custom_id, request, row.metadata))
    return hashlib.blake2b(content, digest_size=16).digest()


def _context(engine: dict[str, Any]) -> str:
    """What decides the context's length. Unless it is set, the cache and a cap limit it."""
    length = engine.get("max_model_len")
    if length not in (None, -1):
        return str(length)
    cache = str([engine.get(name) for name in CACHE_ARGUMENTS])
    return f"uncapped {cache}" if length else cache


def _still_holds(record: StoredResult, same_context: bool) -> bool:
    """Whether running the row again would have the same chances."""
    if record.completion:
        return same_context or all(raw.ended_by != "context" for raw in record.completion.raw)
    refused = record.error is not None and (record.error.status_code or 500) < 500
    return refused and same_context and record.attempts > 0


class EarlierResults:
    """The results in a queue that has only ever served one model with one set of settings."""

    def __init__(self, connection: Connection, engine: dict[str, Any]) -> None:
        self._connection = connection
        self._table = scratch_database(SCHEMA)
        self._batches: dict[str, int] = {}  # with their rows
        self.labels = {RUN_LABEL: _context(engine)}  # for the next batch
        self.reused = 0

    async def load(self) -> None:
        """Stop the earlier batches and index their results."""
        async for batch in batches.listed(self._connection):
            if RUN_LABEL not in (labels := await batches.labels(self._connection, batch.id)):
                continue  # it was made in the run's console
            await batches.cancel(self._connection, batch.id)
            self._batches[batch.id] = batch.total
            age = len(self._batches)
            same_context = self.labels.items() <= labels.items()
            async for parcel in all_parcels(self._connection, batch.id):
                self._table.executemany(
                    "INSERT OR IGNORE INTO finished VALUES (?, ?, ?, ?, ?, ?, ?)",
                    (
                        (r.id, _digest(row), age, row.line, batch.id, row.changes, encode(r))
                        for row, record in parcel.rows
                        if (r := record or row.earlier) and _still_holds(r, same_context)
                    ),
                )

    def take(self, row: Row) -> tuple[Row, StoredResult | None]:
        """A result for an identical row. Each is given once, so repeats keep their own samples."""
        if not self._batches:
            return row, None
        found = self._table.execute(
            "SELECT rowid, record, changes FROM finished WHERE digest = ? "
            "ORDER BY age, line LIMIT 1",
            (_digest(row),),
        ).fetchone()
        if found is None:
            return row, None
        self._table.execute("DELETE FROM finished WHERE rowid = ?", (found[0],))
        self.reused += 1
        old = msgspec.msgpack.decode(found[1], type=StoredResult)
        error = old.error
        if error:
            cause = error.message.removeprefix(f"{place(old.file, old.line)}: ")
            error = replace(error, message=f"{place(row.file, row.line)}: {cause}")
        record = replace(old, index=row.index, line=row.line, file=row.file, exact=row.exact)
        record = replace(record, custom_id=row.custom_id, error=error)
        return replace(row, changes=found[2]), record

    async def retire(self, after_sample: bool = False) -> None:
        """Once the next batch is published, delete the earlier ones that it has all but replaced.

        The others stay, so that a run on part of the input does not forfeit the rest.
        """
        left = dict(self._table.execute("SELECT batch, count(*) FROM finished GROUP BY batch"))
        for batch, rows in self._batches.items():
            if left.get(batch, 0) <= (0 if after_sample else rows * WORTH_KEEPING):
                await batches.delete(self._connection, batch)

    def close(self) -> None:
        self._table.close()
