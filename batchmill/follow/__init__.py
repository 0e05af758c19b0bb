"""Following a batch: its status, its end, and its results as they come."""

from .fleet_report import ModelReport, report_fleet
from .forms import Rendered, Rendering
from .input_order import in_input_order
from .pages import ResultPage
from .status import ENDED, USER_PAUSE, State, Status, status_of
from .streams import Pages, as_committed, as_sealed, with_rows
from .waiter import BatchWaiter, Ends
