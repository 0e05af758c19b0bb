"""What a tool's or a step's value is recorded under, besides its row and its name.

A service stores that and shows it, so whatever the model has not written goes as a digest.
"""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from enum import Enum
from pathlib import PurePath
from typing import Any

from batchmill.programs.canonical import canonical, canonical_json
from batchmill.programs.signatures import unwrapped
from batchmill.protocol import Result

DIGEST = "$digest"  # which no parameter can be called

# What can change, such as a list, is a tool's state, which a row that resumes does not have.
_FIXED = (str, bytes, int, float, Enum, PurePath, date)


class FunctionKey:
    """What tells a function from others of its name, without its code."""

    def __init__(self, function: Any, program_module: str | None) -> None:
        inner, args, kwargs = unwrapped(function)
        module = getattr(inner, "__module__", None)
        name = getattr(inner, "__qualname__", type(inner).__qualname__)
        bound = {str(at): each for at, each in [*enumerate(args), *kwargs.items()]}
        self._parts = [
            None if module == program_module else module,  # so its file can be renamed
            name.rpartition("<locals>.")[2],
            canonical({at: it for at, it in bound.items() if isinstance(it, _FIXED)}, repr),
        ]
        self._cells = getattr(inspect.unwrap(inner), "__closure__", None) or ()
        # Any but a module's own function may hold the row, whose values can change under its id.
        self._may_hold_row = not inspect.isfunction(function) or "<locals>" in name

    def digest(self, row_values: bytes, arguments: bytes = b"") -> str:
        """`row_values` is a digest of them, unless the row's own key has them."""
        row = row_values if self._may_hold_row else b""
        told = canonical_json([*self._parts, canonical([*self._enclosed()], repr), row])
        return hashlib.sha256(told + arguments).hexdigest()[:32]

    def _enclosed(self) -> Iterator[object]:
        """The texts and replies that it takes from the function around it, but no counter."""
        for cell in self._cells:
            with suppress(ValueError):  # the variable has no value yet
                if isinstance(value := cell.cell_contents, str):
                    yield value
                elif isinstance(value, Result):
                    yield [choice.message for choice in value.choices]
