"""Finding batches: one owner's or everyone's, newest first, and filtered."""

from collections.abc import AsyncIterator

from msgspec import Struct

from batchmill.follow.status import State, Status, status_of
from batchmill.store import BatchState, Connection, batches, fleet


class BatchFilter(Struct, frozen=True):
    """None allows any."""

    owner: str | None = None
    model: str | None = None
    state: State | None = None
    key: str | None = None
    search: str | None = None  # in its id, owner, key, models, file's name or metadata

    def matches(self, batch: BatchState, status: Status, names: dict[str, str]) -> bool:
        models = [*status.models, *(names.get(name) for name in status.models)]
        texts = [batch.id, batch.owner, batch.key, *models]
        if asked := batch.from_file and batch.from_file.request:
            texts += [asked.name, *(asked.metadata or {}).values()]
        return (
            self.state in (None, status.state)
            and self.model in (None, *models)
            and self.key in (None, batch.key)
            and any((self.search or "").casefold() in text.casefold() for text in texts if text)
        )


async def find_batches(
    connection: Connection, wanted: BatchFilter, after: str | None = None, first: int = batches.PAGE
) -> AsyncIterator[tuple[BatchState, Status]]:
    """So many are read at `first`."""
    serving = await fleet.read(connection)
    names = serving.names
    async for batch in _candidates(connection, wanted, after, first):
        if wanted.matches(batch, status := status_of(batch, serving), names):
            yield batch, status


async def _candidates(
    connection: Connection, wanted: BatchFilter, after: str | None, first: int
) -> AsyncIterator[BatchState]:
    if wanted.owner is None or wanted.key is None or after:
        async for batch in batches.listed(connection, wanted.owner, after, first):
            yield batch
    elif keyed := await batches.with_key(connection, wanted.owner, wanted.key):
        yield keyed
