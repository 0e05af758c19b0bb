"""Batch LLM generation: every row back exactly once.

The names in `__all__` are the public API. Everything in a submodule is private.
"""

from batchmill.client import AsyncBatch, AsyncClient, Batch, Client, local
from batchmill.follow import Status
from batchmill.protocol import (
    BatchmillError,
    BatchNotFound,
    Choice,
    Delta,
    InvalidInput,
    KeyConflict,
    QueueUnavailable,
    QuotaExceeded,
    Result,
    RowError,
    RowFailed,
    ServiceError,
    UnknownModel,
    Usage,
)
from batchmill.store import LedgerEntry

__all__ = [
    "AsyncBatch",
    "AsyncClient",
    "Batch",
    "BatchNotFound",
    "BatchmillError",
    "Choice",
    "Client",
    "Delta",
    "InvalidInput",
    "KeyConflict",
    "LedgerEntry",
    "QueueUnavailable",
    "QuotaExceeded",
    "Result",
    "RowError",
    "RowFailed",
    "ServiceError",
    "Status",
    "UnknownModel",
    "Usage",
    "local",
]
