"""Everything kept in Redis and in the storage. `lua/lib/keys.lua` lists the keys."""

from . import activity, batches, damage, files, fleet, leases, ledger, retries, tickets
from .activity import Activity, ModelSpeed
from .batches import StoredBatch
from .connection import Connection, QueueRefused, is_outage, unsafe_settings, without_secrets
from .counters import usage_in, with_prefix
from .cursor import Cursor, StaleCursor, Step
from .drafts import BatchOptions, Draft
from .files import DamagedFile, NoSuchFile, StoredFile
from .fleet import Fleet, ReplicaInfo, ServiceInfo, refuse_model
from .leases import Lease, Parcel, PendingResult, Suspicion
from .ledger import GROUPINGS, LedgerEntry
from .parcels import PARCELS_PER_READ, all_parcels, read_parcel, read_parcels
from .retries import FAILED
from .scratch import scratch_database
from .seats import MAX_SEATS, first_seated, seats_of
from .storage import StorageUnavailable, adopt_storage, storage_in_use, write_probe
from .tickets import ApiBatch, BatchRequest, InputFileError
from .verification import Verification, verify
