"""Everything kept in Redis and in the storage. `lua/lib/keys.lua` lists the keys."""

from . import (
    activity,
    batches,
    damage,
    deltas,
    facets,
    files,
    fleet,
    leases,
    ledger,
    owners,
    parts,
    retries,
    tickets,
)
from .activity import Activity, ModelSpeed
from .batches import StoredBatch
from .connection import (
    Connection,
    QueueRefused,
    is_outage,
    needs_a_person,
    unsafe_settings,
    without_secrets,
)
from .counters import usage_in, with_prefix
from .cursor import Cursor, StaleCursor, Step
from .deltas import Opened, Write, Written
from .drafts import (
    BatchOptions,
    Draft,
    DraftBase,
    DraftState,
    Opening,
    bytes_in,
    describe_draft,
    draft_lost,
)
from .files import DamagedFile, NoSuchFile, StoredFile
from .fleet import Fleet, ReplicaInfo, ServiceInfo, refuse_model
from .leases import Claim, Lease, Parcel, PendingResult, Suspicion
from .ledger import GROUPINGS, LedgerEntry
from .packed import Damaged, compress, decompress
from .parcels import (
    PARCELS_PER_READ,
    FetchedParcel,
    StoredParcel,
    all_parcels,
    read_parcel,
    read_parcels,
)
from .retries import FAILED
from .scratch import ROWS_PER_INSERT, insert_rows, scratch_database, scratch_file
from .seats import MAX_SEATS, Request, first_seated, fixed_request, seats_of
from .sources import (
    PARCELS_PER_STEP,
    Advance,
    Count,
    ParcelSource,
    Place,
    StoredParcels,
    unpacked_parcels,
)
from .storage import StorageUnavailable, adopt_storage, storage_in_use, write_probe
from .tickets import ApiBatch, BatchRequest, InputFileError, TableOptions
from .verification import Verification, verify
