"""Batch LLM generation: every row back exactly once.

The names in `__all__` are the public API. Everything in a submodule is private.
"""

from batchmill.client import (
    AsyncBatch,
    AsyncClient,
    Batch,
    Client,
    Conversation,
    Exported,
    OpenBatch,
)
from batchmill.follow import EscalationStatus, ModelReport, Status
from batchmill.local_client import local
from batchmill.programs import LLM
from batchmill.protocol import (
    BatchmillError,
    BatchNotFound,
    CacheNotFound,
    Choice,
    Delta,
    InvalidInput,
    KeyConflict,
    Progress,
    QueueUnavailable,
    QuotaExceeded,
    Result,
    RowError,
    RowFailed,
    ServiceError,
    UnknownModel,
    Usage,
)
from batchmill.quality import Estimate, Range, Score, score
from batchmill.store import CacheInfo, LedgerEntry, Verification

__all__ = [
    "LLM",
    "AsyncBatch",
    "AsyncClient",
    "Batch",
    "BatchNotFound",
    "BatchmillError",
    "CacheInfo",
    "CacheNotFound",
    "Choice",
    "Client",
    "Conversation",
    "Delta",
    "EscalationStatus",
    "Estimate",
    "Exported",
    "InvalidInput",
    "KeyConflict",
    "LedgerEntry",
    "ModelReport",
    "OpenBatch",
    "Progress",
    "QueueUnavailable",
    "QuotaExceeded",
    "Range",
    "Result",
    "RowError",
    "RowFailed",
    "Score",
    "ServiceError",
    "Status",
    "UnknownModel",
    "Usage",
    "Verification",
    "local",
    "score",
]
