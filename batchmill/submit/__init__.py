"""From rows to a published batch: checking, ordering and packing them."""

from .chunks import chunks_of
from .ordering import shared_blocks
from .packing import PARCEL_ROWS
from .resume import RUN_LABEL, EarlierResults
from .row_builder import RowBuilder
from .submission import Submission, checked_overrides, overrides_of
