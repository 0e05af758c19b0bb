"""Following a batch: its status, its end, and its results as they come."""

from .pages import ResultPage
from .status import ENDED, Status, status_of
from .streams import Pages, as_committed, as_sealed, in_input_order
from .waiter import BatchWaiter
