import asyncio

import pytest

from batchmill.store import fleet
from batchmill_router.dispatch import leading


@pytest.fixture
async def routers(connection, monkeypatch):
    """Starts a router by its name. `working` has the names of those that work."""
    monkeypatch.setattr(leading, "ASK_SECONDS", 0.01)
    tasks = []

    def start(name, service="service"):
        async def work():
            start.working.add(name)
            try:
                await asyncio.Future()
            finally:
                start.working.remove(name)

        tasks.append(asyncio.create_task(leading.while_leading(connection, service, work)))
        return tasks[-1]

    async def only(*names):
        async with asyncio.timeout(30):
            while start.working != set(names):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        assert start.working == set(names)

    start.working, start.only = set(), only
    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_the_standby_works_once_the_leader_stops_and_services_have_a_leader_each(
    routers, monkeypatch
):
    monkeypatch.setattr(leading, "LEAD_SECONDS", 600)
    first = routers("first")
    await routers.only("first")
    routers("second"), routers("stranger", "another service")
    await routers.only("first", "stranger")
    first.cancel()
    await routers.only("second", "stranger")


async def test_the_standby_takes_over_from_a_dead_leader_and_yields_if_it_is_replaced(
    routers, connection, raw
):
    assert await fleet.lead(connection, "service", "dead", 0.3)
    routers("standby")
    await routers.only("standby")
    raw.set("batchmill:served:leader:service", "other")
    await routers.only()
    raw.delete("batchmill:served:leader:service")
    await routers.only("standby")


async def test_a_failure_of_the_work_is_raised_and_frees_the_lead(connection):
    async def work():
        raise ZeroDivisionError

    with pytest.RaisesGroup(ZeroDivisionError):
        await leading.while_leading(connection, "service", work)
    assert await fleet.lead(connection, "service", "other", 0.01)
