"""What one invocation of the benchmarks was asked for."""

from typing import Any

from msgspec import Struct


class Setting(Struct, frozen=True):
    folder: str  # the model's
    engine: dict[str, Any]
    rounds: int
    scale: int
    without: list[str]  # the contenders to leave out
    histories: list[float]  # the lengths of conversations, as multiples of the usual
    open: list[int]  # how many of them a plain client keeps open; none: those found by hand
    workloads: list[str]  # to estimate; none: all
