"""Finding batches for a list: one owner's or everyone's, newest first, and filtered."""

from collections.abc import AsyncIterator

from msgspec import Struct

from batchmill.store import Connection, batches, fleet, tickets
from batchmill_router.api.objects import Object, batch_object


class BatchQuery(Struct, frozen=True):
    owner: str | None  # None is everyone
    state: str | None = None
    model: str | None = None
    search: str = ""

    def matches(self, batch: Object, names: dict[str, str]) -> bool:
        own = batch["batchmill"]
        models = [*own.get("models", ()), *(names.get(name) for name in own.get("models", ()))]
        texts = [batch["id"], own["owner"], own.get("key"), own.get("name"), *models]
        texts += (batch["metadata"] or {}).values()
        return (
            self.state in (None, own["state"])
            and self.model in (None, *models)
            and any(self.search.casefold() in text.casefold() for text in texts if text)
        )


async def page_of_batches(
    connection: Connection, query: BatchQuery, after: str | None, limit: int
) -> tuple[list[Object], bool]:
    """Also whether there are more."""
    serving, page = await fleet.read(connection), list[Object]()
    async for ids in _ids(connection, query.owner, after, limit + 1):
        for found in await tickets.describe(connection, query.owner, ids):
            if query.matches(batch := batch_object(found, serving), serving.names):
                if len(page) == limit:
                    return page, True
                page.append(batch)
    return page, False


async def _ids(
    connection: Connection, owner: str | None, after: str | None, count: int
) -> AsyncIterator[list[str]]:
    if owner is None:
        listed = [id for id in await batches.every_id(connection) if not after or id < after]
        for start in range(0, len(listed), count):
            yield listed[start : start + count]
        return
    while True:
        asked_for = await batches.owned(connection, owner, "tickets", after, count)
        published = await batches.owned(connection, owner, "batches", after, count)
        if not (ids := sorted({*asked_for, *published}, reverse=True)[:count]):
            return
        yield ids
        after, count = ids[-1], batches.PAGE
