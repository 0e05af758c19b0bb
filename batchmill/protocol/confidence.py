"""Choosing results by their confidence."""

from collections.abc import Mapping
from typing import Any

from batchmill.protocol.errors import InvalidInput
from batchmill.protocol.records import Record


def lowest_confidence(choice: Mapping[str, Any]) -> float | None:
    """None if it was not asked for. A value that the answer never got to counts as 0."""
    if "confidence" not in choice:
        return None
    return min((share or 0.0 for share in choice["confidence"].values()), default=1.0)


def is_doubtful(record: Record, below: float) -> bool:
    lowest = record.completion.confidence if record.completion else None
    return lowest is not None and lowest < below


def check_threshold(below: object) -> None:
    if isinstance(below, bool) or not (isinstance(below, int | float) and 0 < below <= 1):
        raise InvalidInput(f"a confidence is above 0 and at most 1, such as 0.8, and not {below!r}")


def never_measured(batch: str) -> InvalidInput:
    return InvalidInput(
        f"no result of {batch} has a confidence; submit it with `confidence` or `choices`"
    )
