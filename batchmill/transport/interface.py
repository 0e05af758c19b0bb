"""All that a client asks of a queue. Each transport does the same, and raises the same errors."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from datetime import date
from typing import Any, Protocol

from msgspec import Struct

from batchmill.follow import Ends, ModelReport, State, Status
from batchmill.store import BatchOptions, DraftBase, LedgerEntry, ParcelSource, Verification
from batchmill.transport.answers import Piece

SINGLE_JOB_SECONDS = 600  # how long the result of a `generate` call outlives a caller that died


class BatchFilter(Struct, frozen=True):
    """None allows any."""

    owner: str | None = None
    model: str | None = None
    state: State | None = None
    key: str | None = None


class Transport(Ends, Protocol):
    def draft(self, options: BatchOptions) -> DraftBase: ...

    def parcels(self, batch: str) -> ParcelSource: ...

    def answer(
        self, request: Mapping[str, Any] | str, owner: str, streamed: bool
    ) -> AsyncGenerator[Piece, None]:
        """Run one row ahead of the batches. Closing the generator stops it."""

    def statuses(self, wanted: BatchFilter) -> AsyncIterator[Status]: ...

    async def status(self, batch: str) -> Status: ...

    async def labels(self, batch: str) -> dict[str, str]: ...

    async def cancel(self, batch: str) -> None: ...

    async def pause(self, batch: str, paused: bool) -> None: ...

    async def prioritize(self, batch: str, priority: int) -> None: ...

    async def retry(
        self,
        batch: str,
        flags: Sequence[str],
        overrides: dict[str, Any],
        confidence_below: float | None = None,
    ) -> None: ...

    async def verify(self, batch: str) -> Verification: ...

    async def delete(self, batch: str) -> None:
        """A batch that does not exist is no error."""

    async def usage(self, by: Sequence[str], since: date | None) -> list[LedgerEntry]: ...

    async def fleet(self) -> list[ModelReport]: ...

    async def close(self) -> None: ...
