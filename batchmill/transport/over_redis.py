"""The transport of a program that has the queue's Redis and storage, as the HTTP API does too."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from datetime import date
from typing import Any

import msgspec

from batchmill.follow import ModelReport, Status, report_fleet, status_of
from batchmill.protocol import (
    FLAGS,
    InvalidInput,
    RowFilter,
    UnknownModel,
    check_threshold,
    never_measured,
    overlay,
)
from batchmill.store import (
    FAILED,
    BatchOptions,
    Connection,
    Draft,
    LedgerEntry,
    StoredBatch,
    StoredParcels,
    Verification,
    batches,
    fleet,
    ledger,
    retries,
    verify,
)
from batchmill.submit import check_priority, checked_overrides
from batchmill.transport.answers import Answers, Piece
from batchmill.transport.interface import BatchFilter


class RedisTransport:
    poll_seconds = 1.0

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._answers = Answers(connection)

    def draft(self, options: BatchOptions) -> Draft:
        return Draft(self.connection, options)

    def parcels(self, batch: str) -> StoredParcels:
        return StoredParcels(self.connection, batch)

    def answer(
        self, request: Mapping[str, Any] | str, owner: str, streamed: bool
    ) -> AsyncGenerator[Piece, None]:
        return self._answers.ask(request, owner, streamed)

    async def statuses(self, wanted: BatchFilter) -> AsyncIterator[Status]:
        serving = await fleet.read(self.connection)
        names = serving.names
        async for batch in self._candidates(wanted):
            status = status_of(batch, serving)
            models = {*status.models, *(names.get(name) for name in status.models), None}
            has_key = wanted.key in (None, status.key)
            if has_key and wanted.model in models and wanted.state in (None, status.state):
                yield status

    async def status(self, batch: str) -> Status:
        found = await batches.describe_one(self.connection, batch, tickets=True)
        return status_of(found, await fleet.read(self.connection))

    async def labels(self, batch: str) -> dict[str, str]:
        found = await batches.describe_one(self.connection, batch, tickets=True)
        return msgspec.json.decode(found.fields["labels"], type=dict[str, str])

    async def running(self, ids: Sequence[str]) -> set[str]:
        found = await batches.describe(self.connection, ids, tickets=True)
        return {each.id for each in found if each.is_active}

    async def listen(self, ended: Callable[[str], None]) -> None:
        await self.connection.listen("ended", ended)

    async def cancel(self, batch: str) -> None:
        await batches.cancel(self.connection, batch)

    async def pause(self, batch: str, paused: bool) -> None:
        await batches.pause(self.connection, batch, paused)

    async def prioritize(self, batch: str, priority: int, limited: bool = False) -> None:
        check_priority(priority)
        await batches.prioritize(self.connection, batch, priority, limited)

    async def retry(
        self,
        batch: str,
        flags: Sequence[str],
        overrides: dict[str, Any],
        confidence_below: float | None = None,
        request: str | None = None,
        only: RowFilter | None = None,
    ) -> None:
        for flag in flags:
            if flag not in (*FLAGS, FAILED):
                raise InvalidInput(f"{flag!r} is not one of {', '.join(FLAGS)} or {FAILED}")
        overrides = overlay({}, checked_overrides(overrides))
        stored = await self._check_has_rows(batch)
        if model := overrides.get("model"):
            known = (await fleet.read(self.connection)).names
            if known and model not in known:
                raise UnknownModel(str(fleet.refuse_model(model, known)))
        if confidence_below is None:
            flags = flags or [FAILED]
        else:
            check_threshold(confidence_below)
            if int(stored.fields.get("succeeded", 0)) and not int(
                stored.fields.get("confidence", 0)
            ):
                raise never_measured(batch)
        await retries.retry(
            self.connection, batch, flags, overrides, request, confidence_below or 0, only
        )

    async def verify(self, batch: str) -> Verification:
        await self._check_has_rows(batch)
        return await verify(self.connection, batch)

    async def delete(self, batch: str) -> None:
        await batches.delete(self.connection, batch)

    async def usage(
        self, by: Sequence[str], since: date | None, owner: str | None = None
    ) -> list[LedgerEntry]:
        return await ledger.totals(self.connection, by, since, owner)

    async def fleet(self) -> list[ModelReport]:
        return await report_fleet(self.connection)

    async def close(self) -> None:
        await self._answers.close()
        await self.connection.close()

    async def _candidates(self, wanted: BatchFilter) -> AsyncIterator[StoredBatch]:
        if wanted.owner is None or wanted.key is None:
            async for batch in batches.listed_with_tickets(self.connection, wanted.owner):
                yield batch
        elif keyed := await batches.find_key(self.connection, wanted.owner, wanted.key):
            for batch in await batches.describe(self.connection, keyed[:1]):
                yield batch

    async def _check_has_rows(self, batch: str) -> StoredBatch:
        found = await batches.describe_one(self.connection, batch, tickets=True)
        if found.is_ticket:
            raise InvalidInput(f"{batch} has no rows: its state is {found.fields['state']}")
        return found
