"""`Client` and `AsyncClient`, and `local`, which brings a service of its own."""

from .async_client import DEFAULT_OWNER, AsyncBatch, AsyncClient
from .local_client import has_servers, local, require_servers
from .loop_thread import LoopThread
from .sync_client import Batch, Client
