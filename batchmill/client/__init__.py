"""`Client` and `AsyncClient`, and their handles on a batch."""

from batchmill.store import GROUPINGS, LedgerEntry, Verification, without_secrets
from batchmill.submit import CacheCheck

from .async_batch import AsyncBatch
from .async_client import AsyncClient
from .conversation import Conversation
from .export import Exported
from .loop_thread import LoopThread, in_own_thread
from .open_batch import OpenBatch
from .owning import OwningClient
from .program_rows import ProgramLines
from .runs import RunClient, RunName
from .spooled_program import SpooledProgram
from .sync_batch import Batch
from .sync_client import Client
from .windows import run_windows
