"""The exceptions that callers can catch. Each message is fit to show to a person as it is."""

import re

QUOTED_CHARACTERS = 100
MAX_MESSAGE_CHARACTERS = 2000
REFUSALS_SHOWN = 10
_QUOTAS = {  # each takes what the amount would come to, and the limit
    "max_pending_rows": "the owner would have at least {0:,} pending rows, and its "
    "`max_pending_rows` is {1:,}; wait for rows to finish, cancel a batch, or submit fewer",
    "max_stored_bytes": "the owner would store at least {0:,} bytes, and its `max_stored_bytes` "
    "is {1:,}; delete batches, files or caches, or wait for an upload that broke off to expire",
    "max_redis_bytes": "the owner would take at least {0:,} bytes of Redis's memory, and its "
    "`max_redis_bytes` is {1:,}; delete batches, files or caches, or keep them in a `storage`",
    "tokens_per_day": "the owner has used its `tokens_per_day`; the count starts anew at 00:00 UTC",
}
_EXTRAS = {"s3": "s3a?", "gcs": "gc?s", "azure": "abfss?|az"}  # with the schemes of their URLs


def excerpt(text: str, limit: int = QUOTED_CHARACTERS) -> str:
    """The start of a user's text, for a message. It can be stored even if the text cannot."""
    return text[:limit].encode(errors="backslashreplace").decode() + "…" * (len(text) > limit)


def missing_extra(url: str, error: Exception) -> str | None:
    """What to install, if fsspec raised `error` because it has no back end for this URL."""
    for extra, schemes in _EXTRAS.items() if isinstance(error, ImportError) else ():
        if re.search(f"(^|::)({schemes})://", url):
            return f"it needs the `{extra}` extra; install Batchmill as `batchmill[{extra}]`"
    return None


class BatchmillError(Exception):
    """The base of every error that Batchmill raises. With a `status`, the HTTP API reports it."""

    status = 0
    code: str | None = None
    param: str | None = None

    def __init_subclass__(cls, **reported: object) -> None:
        for name, value in reported.items():
            setattr(cls, name, value)


class InvalidInput(BatchmillError, ValueError, status=400):
    """A file, an argument or a config is wrong, or a strict submit met a bad row."""


class UnknownModel(InvalidInput, status=404, code="model_not_found", param="model"):
    """The running service has no model or alias of this name."""


class WrongState(InvalidInput, status=409, code="wrong_state"):
    """The batch cannot do this now, as when one that is running is to be retried."""


class KeyConflict(BatchmillError, status=409, code="idempotency_key_reused"):
    """The owner has already used this key for other rows, options or another model."""


class BatchNotFound(BatchmillError, LookupError, status=404, code="not_found"):
    """No batch has this id."""


class CacheNotFound(BatchmillError, LookupError, status=404, code="cache_not_found"):
    """The owner has no cache of this name."""


class QueueUnavailable(BatchmillError, ConnectionError, status=503, code="queue_unavailable"):
    """The queue cannot be reached or used."""


class QuotaExceeded(BatchmillError, status=429, code="quota_exceeded"):
    """The owner would pass a quota, or has too many requests open."""


def over_quota(quota: str, amount: int = 0, limit: int = 0) -> QuotaExceeded:
    return QuotaExceeded(_QUOTAS[quota].format(amount, limit))


class ServiceError(BatchmillError, status=502, code="answer_failed"):
    """A service could not start or has stopped, as when its model does not load."""


class Refusal(Exception):
    """One row cannot run. It never reaches callers: it becomes that row's result."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str = "invalid_request",
        status: int = 400,
    ) -> None:
        super().__init__(excerpt(message, MAX_MESSAGE_CHARACTERS))
        self.param = param and excerpt(param, 2 * QUOTED_CHARACTERS)
        self.code = code
        self.status = status


class Refusals:
    """Counts the rows that cannot run, and keeps the messages of the first few."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[str] = []

    def add(self, message: str) -> None:
        self.count += 1
        if len(self.first) < REFUSALS_SHOWN:
            self.first.append(message)

    def among(self, rows: int) -> str:
        more = self.count - len(self.first)
        lines = [*self.first, *([f"and {more:,} more"] if more else [])]
        return "\n  ".join([f"{self.count:,} of {rows:,} rows cannot run", *lines])
