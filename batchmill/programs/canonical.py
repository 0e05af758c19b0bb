"""A value as JSON that is the same in every process, and differs for values that differ."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from batchmill.protocol import Result

canonical_json = msgspec.json.Encoder(order="sorted").encode


def canonical(value: Any, other: Callable[[object], object]) -> Any:
    """Plain data, in which what JSON lacks is `{"$type": ...}`. `other` gets what has no form."""
    kind = type(value)
    if kind is str:
        return value if value.isascii() else _text(value)
    if kind is int or kind is bool or value is None:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(float(value))}
    if isinstance(value, list):
        return [canonical(each, other) for each in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and key.isascii() and key[:1] != "$" for key in value):
            return {key: canonical(each, other) for key, each in value.items()}
        pairs = (canonical([*pair], other) for pair in value.items())
        return {"$dict": sorted(pairs, key=canonical_json)}
    if kind.__module__ == "numpy" and hasattr(value, "dtype"):
        plain = value.tolist()
        if type(plain) is kind:  # a number that is wider than Python's
            return {f"${value.dtype}": str(value)}
        is_plain = value.ndim == 0 and value.dtype.kind in "biufU"
        return canonical(plain, other) if is_plain else {f"${value.dtype}": canonical(plain, other)}
    if (parts := _parts_of(value, other)) is None:
        return other(value)
    return {f"${kind.__name__}": parts}


def _text(text: str) -> object:
    try:
        text.encode()
    except UnicodeEncodeError:  # a lone surrogate
        return {"$str": ascii(text)}
    return text


def _parts_of(value: Any, other: Callable[[object], object]) -> object:
    if isinstance(value, Result):  # it says whether it was reused, so no two runs have the same
        return None
    if isinstance(value, Enum):
        return [canonical(value.name or value.value, other)]
    if isinstance(value, tuple):
        return canonical([*value], other)
    if isinstance(value, Set):
        return sorted((canonical(each, other) for each in value), key=canonical_json)
    if isinstance(value, bytes | bytearray | memoryview):
        return hashlib.sha256(bytes(value)).hexdigest()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, str):
        return _text(str.__str__(value))
    if isinstance(value, int | complex | range | timedelta | Decimal | Fraction | UUID | PurePath):
        return _text(str(value))
    if isinstance(value, msgspec.Struct):
        return canonical(msgspec.structs.asdict(value), other)
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return canonical({name: getattr(value, name, None) for name in names}, other)
    if hasattr(type(value), "model_fields"):  # Pydantic's
        return canonical(dict(value), other)
    return None
