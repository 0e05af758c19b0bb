"""From rows to a published batch: checking, ordering and packing them."""

from .chunks import chunks_of
from .lookup import CacheCheck
from .ordering import shared_blocks
from .packing import PARCEL_ROWS
from .repeats import request_hash
from .reuse import FORMAT_1_RUN_LABEL, JOB_LABEL, RUN_LABEL, request_digests
from .row_builder import RowBuilder
from .submission import Submission, checked_overrides, overrides_of
