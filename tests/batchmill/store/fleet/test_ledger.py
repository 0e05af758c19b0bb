from datetime import date

from batchmill import Usage
from batchmill.store import batches, fleet, leases, ledger
from tests.support.queue import row
from tests.support.store import answer, claim, queued, status


def test_usage_is_grouped_and_counts_an_alias_under_its_model(served):
    served.generate(row("a", model="alias"), owner="ann")
    served.generate(row("b", model="m"), owner='b"ob/é')
    assert [(e.owner, e.model) for e in served.usage()] == [("ann", "m"), ('b"ob/é', "m")]
    assert [(e.owner, e.day, e.succeeded) for e in served.usage(by=["model"])] == [(None, None, 2)]
    assert served.usage(since=date(2999, 1, 1)) == []


async def test_counters_and_the_ledger_equal_the_sum_of_the_results(store):
    batch = await queued(store, [2, 3])
    for parcel in await claim(store):
        await answer(store, parcel)
        await leases.seal(store, parcel)
    now = await status(store, batch)
    assert (now.state, now.succeeded, now.usage) == ("completed", 5, Usage(50, 20, 25, 10))
    assert (now.flags, now.fingerprints) == ({"truncated": 5}, {"fp": 5})
    assert (await fleet.read(store)).backlog == {}

    await batches.delete(store, batch)
    (entry,) = await ledger.totals(store, ledger.GROUPINGS, None)
    assert (entry.owner, entry.model, entry.succeeded, entry.usage) == ("ann", "m", 5, now.usage)
    assert entry.day == now.finished_at.date()
