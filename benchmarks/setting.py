"""What one invocation of the benchmarks was asked for."""

from typing import Any

from msgspec import Struct


class Setting(Struct, frozen=True):
    folder: str  # the model's
    engine: dict[str, Any]
    rounds: int
    scale: int
    without: list[str]  # the peers to leave out
