"""Telling Arrow's types apart by their names, since Arrow is slow to import."""

from typing import Any

_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}


def is_list(kind: Any) -> bool:
    return str(kind).startswith(("list", "large_list", "fixed_size_list"))


def is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def is_binary(kind: Any) -> bool:
    return str(kind).startswith(("binary", "large_binary", "fixed_size_binary"))


def nanoseconds_in(kind: Any) -> int:
    """In one unit of a date, a time or a duration."""
    return _NANOSECONDS[getattr(kind, "unit", "day" if kind.bit_width == 32 else "ms")]
