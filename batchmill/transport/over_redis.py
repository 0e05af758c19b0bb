"""The transport of a program that has the queue's Redis and storage, as the HTTP API does too."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import nullcontext
from datetime import date
from functools import partial
from typing import Any

from batchmill.follow import (
    BatchFilter,
    ModelReport,
    Status,
    Summary,
    check_measured,
    count_by_reading,
    find_batches,
    report_fleet,
    status_of,
    summary_of,
)
from batchmill.protocol import (
    DEFAULT_OWNER,
    InvalidInput,
    ModelIdentity,
    QueueOptions,
    QuotaExceeded,
    overlay,
)
from batchmill.store import (
    CacheInfo,
    Connection,
    LedgerEntry,
    RetryOrder,
    StagedBatch,
    StagedState,
    StoredCache,
    StoredParcels,
    Verification,
    batches,
    calls,
    catalog,
    collect,
    delete_batch,
    describe_staged,
    fleet,
    ledger,
    retries,
    verify,
)
from batchmill.submit import answers_of, checked_overrides
from batchmill.transport.answers import Answers, Piece
from batchmill.transport.call_exchange import Send


class RedisTransport:
    """Whoever has the queue's Redis is an admin, unless a call says otherwise."""

    poll_seconds = 1.0

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.identities: dict[str, ModelIdentity] = {}  # of a service that is yet to start
        self._answers = Answers(connection)

    def stage(self, options: QueueOptions, **how: Any) -> StagedBatch:
        """`how` is as for `StagedBatch`."""
        cache = self._cache(options.owner, options.cache)
        return StagedBatch(self.connection, options, cache=cache, **how)

    async def open_batch(self, options: QueueOptions) -> tuple[str, Send]:
        """A batch for a program's calls, and the function that sends them."""
        if options.cache:
            await calls.succeed_the_dead(self.connection, options.owner, options.cache)
        staged = self.stage(options, is_open=True)
        try:
            id, _ = await staged.publish("")
        except (InvalidInput, QuotaExceeded):
            await staged.discard()
            raise
        if not (found := await describe_staged(self.connection, id)):
            raise batches.not_found(id)
        return id, self.calls_to(id, found)

    def calls_to(self, batch: str, found: StagedState) -> Send:
        cache = self._cache(found.uploader, found.cache)
        return partial(calls.exchange, self.connection, batch, found.storage, cache)

    def parcels(self, batch: str) -> StoredParcels:
        return StoredParcels(self.connection, batch)

    def answer(
        self, request: Mapping[str, Any] | str, owner: str, streamed: bool
    ) -> AsyncGenerator[Piece, None]:
        """Run one row ahead of the batches. Closing the generator stops it."""
        return self._answers.ask(request, owner, streamed)

    async def statuses(self, wanted: BatchFilter) -> AsyncIterator[Status]:
        async for _, status in find_batches(self.connection, wanted):
            yield status

    async def status(self, batch: str) -> Status:
        found = await batches.describe_one(self.connection, batch)
        return status_of(found, await fleet.read(self.connection))

    async def labels(self, batch: str) -> dict[str, str]:
        return await batches.labels(self.connection, batch)

    async def running(self, ids: Sequence[str]) -> set[str]:
        return {each.id async for each in batches.described(self.connection, ids) if each.is_active}

    async def listen(self, ended: Callable[[str], None]) -> None:
        await self.connection.listen("ended", ended)

    async def cancel(self, batch: str) -> None:
        await batches.cancel(self.connection, batch)

    async def pause(self, batch: str, paused: bool, as_admin: bool = True) -> None:
        await batches.pause(self.connection, batch, paused, as_admin)

    async def prioritize(self, batch: str, priority: int, as_admin: bool = True) -> None:
        await batches.prioritize(self.connection, batch, priority, as_admin)

    async def retry(
        self, batch: str, order: RetryOrder, id: str | None = None, as_admin: bool = True
    ) -> None:
        """With no filter, the failed rows run."""
        changes = overlay({}, checked_overrides(order.changes))
        found = (await batches.describe_one(self.connection, batch)).with_rows()
        serving = await fleet.read(self.connection)
        fleet.check_model(changes.get("model"), serving.names)
        check_measured(status_of(found, serving), order.rows)
        order = RetryOrder(order.rows or retries.ONLY_FAILED, changes, order.escalation)
        if found.cache_id:  # while it has the answers that this is to replace
            await collect(self.connection, batch, found.cache_id)
        cache, known = self._cache(found.owner, found.cache), None
        if cache and order.escalation:
            known = await answers_of(cache, order.escalation.model)
        await retries.retry(self.connection, batch, order, id, as_admin, known)

    async def summary(self, batch: str) -> Summary:
        found = (await batches.describe_one(self.connection, batch)).with_rows()
        recount = partial(count_by_reading, self.connection, batch, nullcontext)
        return await summary_of(self.connection, found, recount)

    async def verify(self, batch: str) -> Verification:
        return await verify(self.connection, batch)

    async def delete(self, batch: str) -> None:
        """A batch that does not exist is no error."""
        await delete_batch(self.connection, batch)

    async def usage(
        self, by: Sequence[str], since: date | None, owner: str | None = None
    ) -> list[LedgerEntry]:
        return await ledger.totals(self.connection, by, since, owner)

    async def caches(self, owner: str | None) -> list[CacheInfo]:
        return [each async for each in catalog.listed(self.connection, owner)]

    async def delete_cache(self, owner: str, name: str) -> None:
        await catalog.delete(self.connection, owner, name)

    async def identity(self, name: str) -> ModelIdentity:
        return self.identities.get(name) or await fleet.identity_of(self.connection, name)

    async def caller(self) -> str:
        return DEFAULT_OWNER

    async def fleet(self) -> list[ModelReport]:
        return await report_fleet(self.connection)

    async def models(self) -> list[str]:
        return list((await fleet.read(self.connection)).names)

    async def close(self) -> None:
        await self._answers.close()
        await self.connection.close()

    def _cache(self, owner: str, name: str | None) -> StoredCache | None:
        return StoredCache(self.connection, owner, name, self.identities) if name else None
