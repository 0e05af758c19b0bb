"""Following a batch: its status, its end, and its results as they come."""

from .browsing import MAX_PAGE_ROWS, PAGE_ROWS, SEARCH_SECONDS, one_row, page_of_rows
from .fleet_report import ModelReport, report_fleet
from .forms import Rendered, Rendering
from .input_order import in_input_order
from .pages import ResultPage
from .status import ENDED, USER_PAUSE, State, Status, status_of
from .streams import Pages, as_committed, as_sealed, with_rows
from .summary import Summary, count_by_reading, summary_of
from .waiter import BatchWaiter, Ends
