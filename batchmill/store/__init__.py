"""Everything kept in Redis and in the storage. `lua/lib/keys.lua` lists the keys."""

from . import fleet
from .cache import catalog
from .cache.catalog import CacheInfo
from .cache.collecting import collect, collect_due
from .cache.reading import StoredCache
from .cache.writing import CacheWriter, create_cache, writing
from .connection import (
    FORMAT,
    Connection,
    QueueRefused,
    is_outage,
    needs_a_person,
    renewing,
    unsafe_settings,
    without_secrets,
)
from .counters import Spending, bytes_in, bytes_of
from .entries import (
    BLOCK_ENTRIES,
    FILLING_LABEL,
    HASH_BYTES,
    INDEX,
    MAX_FIELDS,
    STEP_IDENTITY,
    BlockIndex,
    CacheReader,
    Entry,
    Filling,
    Hits,
    KnownParcel,
    Origin,
    Segment,
    entries_from,
    entry_of,
    is_cut,
    key_of,
    origin_of,
    sample_in,
)
from .fleet import activity, holdings, ledger, owners
from .fleet.activity import Activity, ModelSpeed
from .fleet.ledger import GROUPINGS, LedgerEntry
from .fleet.members import Fleet, ReplicaInfo, ServiceInfo, refuse_model
from .packed import Damaged, compress, decompress, unpack
from .queue import batches, calls, damage, deltas, facets, leases, retries
from .queue.calls import STEP_UNKNOWN, CallParcel, Calls, Heard
from .queue.cursor import Cursor, StaleCursor, Step
from .queue.deltas import Opened, Write, Written
from .queue.leases import Claim, Lease, Parcel, PendingResult, Suspicion
from .queue.parcels import (
    NEVER_RAN,
    PARCELS_PER_READ,
    FetchedParcel,
    StoredParcel,
    all_parcels,
    fetch_parcels,
    read_parcel,
    read_parcels,
)
from .queue.retries import RetryOrder, model_of
from .queue.seats import MAX_SEATS, Request, first_seated, fixed_request, mean_seats, seats_of
from .queue.sources import PARCELS_PER_STEP, Advance, Count, ParcelSource, Place, StoredParcels
from .queue.staging import (
    Opening,
    PackedStaging,
    StagedBatch,
    StagedState,
    Staging,
    describe_staged,
    staging_lost,
)
from .queue.state import ENDED, BatchRequest, BatchState, InputFileError
from .queue.steps import PackedStep
from .queue.supply import claim_for, report_room
from .queue.verification import Verification, verify
from .retention import delete_batch, delete_due
from .storage import StorageUnavailable, adopt_storage, storage_in_use, write_probe
from .uploads import files, parts, tickets
from .uploads.files import DamagedFile, NoSuchFile, StoredFile
