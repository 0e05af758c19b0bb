"""What programs use of the public client, which runs them and so cannot be imported here."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from batchmill.protocol import Result, RowError


class RowCalls(Protocol):
    """`batchmill.Conversation`."""

    async def call(self, request: Mapping[str, Any], *, schema: Any = None) -> Result: ...

    async def step(
        self, name: str, arguments: bytes, compute: Callable[[], Awaitable[bytes]]
    ) -> bytes: ...

    def end(self, *, failed: bool = False) -> None: ...


class BatchCalls(Protocol):
    """`batchmill.OpenBatch`."""

    @property
    def cache(self) -> str | None: ...

    @property
    def stopped(self) -> RowError | None: ...

    def expect(self, rows: int) -> None: ...

    async def room(self) -> int: ...

    def conversation(self, key: bytes, *, line: int = 0, file: str = "") -> RowCalls: ...
