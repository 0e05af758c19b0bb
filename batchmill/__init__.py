"""Batch LLM generation: every row back exactly once.

The names in `__all__` are the public API. Everything in a submodule is private.
"""

from batchmill.async_client import AsyncBatch, AsyncClient
from batchmill.client import Batch, Client
from batchmill.errors import (
    BatchmillError,
    BatchNotFound,
    InvalidInput,
    KeyConflict,
    QueueUnavailable,
    RowFailed,
    ServiceError,
    UnknownModel,
)
from batchmill.private_service import local
from batchmill.records import RowError, Usage
from batchmill.result import Choice, Result
from batchmill.status import Status
from batchmill.store.ledger import LedgerEntry

__all__ = [
    "AsyncBatch",
    "AsyncClient",
    "Batch",
    "BatchNotFound",
    "BatchmillError",
    "Choice",
    "Client",
    "InvalidInput",
    "KeyConflict",
    "LedgerEntry",
    "QueueUnavailable",
    "Result",
    "RowError",
    "RowFailed",
    "ServiceError",
    "Status",
    "UnknownModel",
    "Usage",
    "local",
]
