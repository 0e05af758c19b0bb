"""All that a client asks of a queue. Each transport does the same, and raises the same errors."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from datetime import date
from typing import Any, Protocol

from batchmill.follow import BatchFilter, Ends, ModelReport, Status, Summary
from batchmill.protocol import QueueOptions
from batchmill.store import LedgerEntry, ParcelSource, RetryOrder, Staging, Verification
from batchmill.transport.answers import Piece


class Transport(Ends, Protocol):
    def stage(self, options: QueueOptions) -> Staging: ...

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

    async def retry(self, batch: str, order: RetryOrder) -> None:
        """It may return while the retry is still choosing its rows."""

    async def summary(self, batch: str) -> Summary: ...

    async def verify(self, batch: str) -> Verification: ...

    async def delete(self, batch: str) -> None:
        """A batch that does not exist is no error."""

    async def usage(self, by: Sequence[str], since: date | None) -> list[LedgerEntry]: ...

    async def fleet(self) -> list[ModelReport]: ...

    async def models(self) -> list[str]: ...

    async def close(self) -> None: ...
