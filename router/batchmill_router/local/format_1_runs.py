"""Moving the results of a state folder of format 1 into its cache.

There each job has its own queues, whose batches hold the results. Only a queue's name says which
model wrote them, and it is a digest, so a job is migrated when the same command is next given.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from sqlite3 import Connection as Database

import msgspec
from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.processes import insert_rows, scratch_database
from batchmill.protocol import ModelIdentity, Row, StoredResult
from batchmill.store import (
    CacheWriter,
    Connection,
    Entry,
    Origin,
    all_parcels,
    batches,
    entry_of,
    key_of,
    origin_of,
)
from batchmill.submit import FORMAT_1_RUN_LABEL, request_digests, request_hash
from batchmill_workers.profile import contents_of, locate_for, revision_of

LAST_USED = "last-used"
# Format 1 took these to change answers.
_COUNTED = ("hf_token", "prefix_cache_retention_interval", "prefix_match_unit", "watermark")

SCHEMA = "CREATE TABLE found (hash, age, position, answer)"

Answer = tuple[Origin, Entry]


def job_name(source: str, name: str, model: ModelConfig) -> str:
    """It stands for an input and a model, and starts the names of that job's folders."""
    given = model.answer_settings()
    engine = given["engine"] | {n: model.engine[n] for n in _COUNTED if n in model.engine}
    settings = {
        "source": revision_of(locate_for(model)),
        "adapters": {n: revision_of(locate_for(model, at)) for n, at in model.adapters.items()},
        "engine": {n: [value, contents_of(value)] for n, value in engine.items()},
        "profile": {n: [value, contents_of(value)] for n, value in given["profile"].items()},
        "defaults": model.defaults,
    }
    return f"run-{_digest([source, name, _digest(settings)])[:12]}"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def folders_of(root: Path, job: str) -> list[Path]:
    """One for each `--set` and schema that it was run with."""
    return sorted(folder for folder in root.glob(f"{job}-*") if folder.is_dir())


async def migrate(url: str, job: str, identity: ModelIdentity, writer: CacheWriter) -> bool:
    """Returns whether the queue has nothing else, as it has if its console made batches."""
    connection, is_spent, age = Connection(url), True, 0
    with closing(scratch_database(SCHEMA)) as database:
        try:
            async for batch in batches.listed(connection):
                context = (await batches.labels(connection, batch.id)).get(FORMAT_1_RUN_LABEL)
                if context is None:
                    is_spent = False
                    continue
                its_identity, age = replace(identity, context=context), age + 1
                async for parcel in all_parcels(connection, batch.id):
                    rows = [pair for pair in parcel.rows if parcel.name and pair[0].body]
                    found = (
                        _found(*pair, parcel.name or "", its_identity, job, age) for pair in rows
                    )
                    insert_rows(database, "found", found)
                    if rows and not writer.request:
                        writer.request = request_digests(rows[0][0].body)
        finally:
            await connection.close()
        for origin, entry in _numbered(database):
            writer.add(origin, entry)
            if writer.is_full:
                await writer.flush()
    await writer.flush()
    writer.request = {}
    return is_spent


def _found(
    row: Row, record: StoredResult | None, name: str, identity: ModelIdentity, job: str, age: int
) -> tuple[bytes, int, int, bytes | None]:
    hash, answer = request_hash(msgspec.json.decode(row.body)), None
    if (record := record or row.earlier) and record.completion:
        changes = b"" if row.changes == b"{}" else row.changes
        origin = origin_of(record.completion, identity, (job,) if changes else ())
        answer = msgspec.msgpack.encode((origin, entry_of(hash, name, changes, record, False)))
    return hash, age, row.index, answer


def _numbered(database: Database) -> Iterator[Answer]:
    """Equal rows keep their samples. What only an older batch has goes to a number that is free."""
    found = database.execute("SELECT hash, age, answer FROM found ORDER BY hash, age, position")
    for hash, equal in groupby(found, itemgetter(0)):
        rows, ids, used = Counter[int](), set[str](), set[int]()
        for _, age, answer in equal:
            sample, rows[age] = rows[age], rows[age] + 1
            if answer is None:
                continue
            origin, entry = msgspec.msgpack.decode(answer, type=Answer)
            if entry.id not in ids:
                sample = max(used) + 1 if sample in used else sample
                ids.add(entry.id)
                used.add(sample)
                yield origin, replace(entry, key=key_of(hash, sample))
