"""The messages of /v1/queue, the routes that only this client calls."""

from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from batchmill.protocol import Progress, Row, RowError
from batchmill.store import FORMAT, HASH_BYTES, Count, Hits, damage
from batchmill.submit import MAX_MODELS, MESSAGE_PARCELS, PARCEL_ROWS

T = TypeVar("T")

# A client and a service of different formats share no route, and each says what to upgrade.
QUEUE = f"queue/{FORMAT}"
MSGPACK = "application/vnd.msgpack"
PART_PARCELS = 256
FETCH_PARCELS = 128  # a call through Serve costs as much as reading dozens
MAX_IDS = 2000  # in one question about which batches are running
MAX_AWAITED = 4096  # parcels that a program asks about at once
MAX_ENDED = 512  # replicas that it tells of ended conversations at once, and conversations for each

Replica = Annotated[str, Meta(max_length=100)]
Ended = Annotated[list[Count], Meta(max_length=MAX_ENDED)]
Short = Annotated[str, Meta(max_length=4096)]
Label = Annotated[str, Meta(max_length=16 << 20)]
Published = tuple[str, str] | None  # after the last part, the batch's id and digest


class SentRow(Row, frozen=True):
    """What only a retry or a cache gives a row is refused undecoded, as it could be of any size."""

    earlier: None = None
    redo: tuple[()] = ()
    cached: None = None
    first: None = None
    cache_key: Annotated[bytes, Meta(max_length=HASH_BYTES + 8)] = b""
    conversation: Count = 0


Rows = Annotated[list[SentRow], Meta(min_length=1, max_length=PARCEL_ROWS)]
Ids = Annotated[list[Rows], Meta(max_length=damage.PARCELS_PER_IDS)]


class SentParcel(Struct, frozen=True, array_like=True):
    """Its rows have either a model's name, or each its error."""

    name: Short | None
    rows: Rows
    errors: Annotated[list[RowError], Meta(max_length=PARCEL_ROWS)]
    hits: Hits | None = None  # if the batch's cache has their answers


class StagedPart(Struct, frozen=True):
    """Some of a staged batch, as MessagePack in zstd. Sending it again changes nothing."""

    first: Count  # the number of its first parcel
    parcels: Annotated[list[SentParcel], Meta(max_length=PART_PARCELS)]
    ids: Annotated[dict[Count, Ids], Meta(max_length=PART_PARCELS // damage.PARCELS_PER_IDS + 2)]
    digest: Short | None = None  # in the last, which publishes the batch
    labels: Annotated[dict[Short, Label], Meta(max_length=8)] = {}  # in the last


class SentCallParcel(Struct, frozen=True, array_like=True):
    """A `CallParcel`, within limits."""

    name: Short | None
    rows: Rows
    hits: Hits | None = None
    values: Annotated[list[str], Meta(max_length=PARCEL_ROWS)] = []
    replica: Replica | None = None


class SentCalls(Struct, frozen=True):
    """`Calls` within limits, as MessagePack in zstd."""

    progress: Progress
    first: Count = 0
    parcels: Annotated[list[SentCallParcel], Meta(max_length=MESSAGE_PARCELS)] = []
    awaited: Annotated[dict[Count, Count], Meta(max_length=MAX_AWAITED)] = {}
    ended: Annotated[dict[Replica, Ended], Meta(max_length=MAX_ENDED)] = {}
    unbegun: Annotated[dict[Short, Count], Meta(max_length=MAX_MODELS)] = {}
    close: bool = False


class ParcelsWanted(Struct, frozen=True):
    numbers: Annotated[list[Count], Meta(min_length=1, max_length=FETCH_PARCELS)]
    with_rows: bool = True
    seen: dict[Count, Count] = {}


class Failure(Struct, frozen=True):
    message: str
    code: str | None = None
    status: int = 0


class StreamLine(Struct, Generic[T], frozen=True, omit_defaults=True):
    """One of the JSON lines of a reply that may take long. Blank lines keep its connection open."""

    item: T | None = None
    error: Failure | None = None
    end: bool = False  # without it, the reply was cut short
