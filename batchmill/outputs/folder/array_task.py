"""One of several processes that write a folder at once, each from input shards of its own."""

import re
from collections.abc import Sequence
from typing import Self, TypeVar

from msgspec import Struct

T = TypeVar("T")


class ArrayTask(Struct, frozen=True):
    index: int  # from 0
    count: int

    @classmethod
    def ending(cls, name: str) -> Self | None:
        """The one whose `suffix` a file's name has."""
        found = re.search(r"\.(\d+)-of-(\d+)$", name)
        return cls(int(found[1]), int(found[2])) if found else None

    @property
    def suffix(self) -> str:
        return f".{self.index}-of-{self.count}"

    def share_of(self, shards: Sequence[T]) -> Sequence[T]:
        return shards[self.index :: self.count]
