"""From rows to a published batch: checking, ordering and packing them."""

from .call_parcels import MESSAGE_PARCELS, PendingCall, next_parcels
from .chunks import chunks_of
from .known import Hit, KnownCalls, answers_of
from .lookup import CacheCheck
from .ordering import BLOCK_BYTES, NO_LIMIT, shared_blocks
from .packing import PARCEL_ROWS
from .preparing import sort_key
from .repeats import request_hash
from .reuse import FORMAT_1_RUN_LABEL, JOB_LABEL, RUN_LABEL, request_digests
from .row_builder import RowBuilder, default_id, parse_item
from .submission import MAX_MODELS, Submission, checked_overrides, overrides_of
