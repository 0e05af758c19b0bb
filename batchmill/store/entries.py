"""What a cache stores, and how a stored answer becomes a row's result.

A cache is a list of segments. A segment has the answers of one model, in blocks that never change,
and an index of each block's keys. These structs are stored, so a new field needs a default.
"""

import secrets
from collections.abc import Mapping
from typing import Annotated, Protocol

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import astuple, replace

from batchmill.protocol import (
    Completion,
    InvalidInput,
    ModelIdentity,
    Row,
    StoredResult,
    Usage,
    shared_copy,
)
from batchmill.store.packed import Damaged, unpack

HASH_BYTES = 16
BLOCK_ENTRIES = 4096
FILLING_LABEL = "cache"
INDEX = "index"  # the name of that part of a segment; a block goes by its number

MAX_FIELDS = 32  # of a request, that a segment keeps a digest of
MAX_HIT_BYTES = 64 << 20  # of the answers of one parcel, unless it has only one
MAX_IDENTITY = 4096  # characters; a client sends it once, and it is stored with each row

Short = Annotated[str, Meta(max_length=100)]

_split_object = msgspec.json.Decoder(dict[str, Raw]).decode


class Entry(Struct, frozen=True, array_like=True, gc=False):
    key: bytes
    id: str
    attempts: int
    name: str  # by which its row asked for the model
    changes: bytes  # that a retry made to its row's request, if any
    completion: Completion


class BlockIndex(Struct, frozen=True, array_like=True, gc=False):
    keys: list[bytes]
    fixed: bytes  # for each, 1 if every equal request has this answer
    largest: int  # bytes of one entry


class Origin(Struct, frozen=True, omit_defaults=True):
    """What the answers of a segment have in common."""

    identity: ModelIdentity
    cut: bool = False  # whether they hold only for a context of the same length
    retried: tuple[str, ...] = ()  # if a retry had changed their requests, the `runs` of its batch
    copied: bool = False  # whether they came from another queue of the same state folder


# A program's recorded steps are kept as the answers of this model, which no replica can have.
STEP_IDENTITY = ModelIdentity(*["step"] * len(ModelIdentity.__struct_fields__))


class Segment(Struct, frozen=True):
    id: str
    origin: Origin
    request: dict[str, str]  # a digest of each field, from the last batch that added to it
    blocks: int


class Hits(Struct, frozen=True, array_like=True):
    """Where the answers of a parcel's rows are."""

    segment: Short
    block: Annotated[int, Meta(ge=0, lt=1 << 31)]
    slots: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=BLOCK_ENTRIES)]
    stale: ModelIdentity | None = None  # theirs, if it parses otherwise than today's

    def __post_init__(self) -> None:
        if self.stale and sum(map(len, astuple(self.stale))) > MAX_IDENTITY:
            raise ValueError("this is no model's identity")


KnownParcel = tuple[str, list[Row], Hits]  # with the name by which its rows ask for the model


class Filling(Struct, frozen=True):
    """What a batch tells its cache, among its labels."""

    request: Annotated[dict[Short, Short], Meta(max_length=MAX_FIELDS)] = {}
    dedupe: bool = True
    # Names for its job, if it is one of `run`. A later batch with any of them keeps its retries.
    runs: Annotated[tuple[Short, ...], Meta(max_length=2)] = ()
    note: Annotated[str, Meta(max_length=2000)] = ""  # why few of its rows were known


_decode_filling = msgspec.json.Decoder(Filling).decode


class CacheReader(Protocol):
    """One owner's cache of one name. One that does not exist is empty."""

    async def segments(self) -> list[Segment]:
        """The latest to be written first."""

    async def read(self, segment: str, part: str) -> bytes:
        """The index or a block, still packed. It is empty if it has gone."""

    async def identity(self, name: str) -> ModelIdentity:
        """Of the model that this name means now. Raises `ServiceError` if no service can tell."""


def filling_in(labels: Mapping[str, str]) -> Filling:
    try:
        return _decode_filling(labels.get(FILLING_LABEL, "{}"))
    except msgspec.DecodeError as error:
        raise InvalidInput(f"the label `{FILLING_LABEL}` is not the client's: {error}") from None


def key_of(request_hash: bytes, sample: int) -> bytes:
    return request_hash + sample.to_bytes((sample.bit_length() + 7) // 8)


def sample_in(key: bytes) -> int:
    return int.from_bytes(key[HASH_BYTES:])


def entry_of(key: bytes, name: str, changes: bytes, record: StoredResult, fixed: bool) -> Entry:
    assert record.completion
    kept = replace(record.completion, kept=Usage(), identity=None, fixed=fixed, reused=True)
    return Entry(key, record.id, record.attempts, name, changes, kept)


def origin_of(completion: Completion, identity: ModelIdentity, retried: tuple[str, ...]) -> Origin:
    if is_cut(completion):
        return Origin(identity, True, retried)
    return Origin(replace(identity, context=""), False, retried)


def is_cut(completion: Completion) -> bool:
    ended = [raw.ended_by for raw in completion.raw]
    return "context" in ended or "input_shortened" in completion.flags


def entries_from(block: bytes) -> list[Entry]:
    """A block that is damaged or has gone has none."""
    try:
        return unpack(block, list[Entry])
    except Damaged:
        return []


def with_answers(
    rows: list[Row], name: str, hits: Hits, block: list[Entry]
) -> tuple[list[Row], list[StoredResult]]:
    """A parcel's rows and results. Unless the block has every answer, there are none, and they run.

    Nor are there results if the answers are stale. Each row then carries its own to a replica.
    """
    entries = [block[slot] for slot in hits.slots if slot < len(block)]
    if len(entries) != len(rows) or not all(map(_answers, entries, rows)):
        return rows, []
    if entries[1:] and sum([entry.completion.size for entry in entries]) > MAX_HIT_BYTES:
        return rows, []
    pairs = list(zip(entries, rows, strict=True))
    records = [_result_from(entry, row, name) for entry, row in pairs]
    rows = [replace(row, changes=entry.changes) if entry.changes else row for entry, row in pairs]
    if not hits.stale:
        return rows, records
    cached = [replace(r.completion, identity=hits.stale) for r in records if r.completion]
    return [replace(row, cached=its) for row, its in zip(rows, cached, strict=True)], []


def _answers(entry: Entry, row: Row) -> bool:
    key = row.cache_key
    return entry.key == key or (entry.completion.fixed and entry.key == key[:HASH_BYTES])


def _result_from(entry: Entry, row: Row, name: str) -> StoredResult:
    id, completion = entry.id, entry.completion
    if entry.key != row.cache_key:
        id, completion = secrets.token_hex(12), shared_copy(completion)
    if entry.name != name:
        body = msgspec.json.encode(_split_object(completion.body) | {"model": name})
        completion = replace(completion, body=body)
    return row.result(id, entry.attempts, completion=completion)
