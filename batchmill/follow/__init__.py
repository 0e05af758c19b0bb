"""Following a batch: its status, its end, and its results as they come."""

from .browsing import MAX_PAGE_ROWS, PAGE_ROWS, SEARCH_SECONDS, Form, Search, one_row
from .escalation import EscalationStatus
from .fleet_report import ModelReport, report_fleet
from .input_order import in_input_order
from .least_sure import confidence_of, least_sure
from .listing import BatchFilter, find_batches
from .pages import ResultPage
from .rendering import Rendered, Rendering, Reparse
from .status import CHOOSING, NO_FLEET, USER_PAUSE, State, Status, check_measured, status_of
from .streams import Pages, as_committed
from .summary import (
    Counts,
    Summary,
    count_by_reading,
    count_matches,
    results_by_reading,
    summary_of,
)
from .waiter import BatchWaiter, Ends
