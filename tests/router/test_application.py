import asyncio
from types import SimpleNamespace

import pytest

from batchmill.config import ServiceConfig
from batchmill.protocol.errors import ServiceError
from batchmill.store import fleet


@pytest.mark.slow
async def test_a_router_sets_the_storage_unless_it_has_none_and_others_run(
    connection, raw, tmp_path
):
    from batchmill_router.router import set_up_queue

    old, new = fleet.ServiceInfo("old", {}), fleet.ServiceInfo("new", {})
    for service in (old, new):
        await fleet.heartbeat(connection, service)
    await set_up_queue(connection, old, ServiceConfig({}, storage=str(tmp_path)))
    await set_up_queue(connection, new, ServiceConfig({}))
    assert raw.get("batchmill:storage") == str(tmp_path)
    await fleet.heartbeat(connection, old, seconds=0)
    await set_up_queue(connection, new, ServiceConfig({}))
    assert raw.get("batchmill:storage") is None


@pytest.mark.slow
async def test_the_router_is_unhealthy_once_a_task_has_died_or_the_autoscaler_fails():
    from batchmill_router.router import Router

    alive, dead = asyncio.Future(), asyncio.Future()
    dead.set_exception(ZeroDivisionError())

    def router(running=alive, failure=""):
        dispatcher = SimpleNamespace(autoscaler_failure=failure)
        return SimpleNamespace(_running=running, _dispatcher=dispatcher)

    await Router.check_health(router())
    for broken, cause in [
        (router(running=dead), "the router has stopped: ZeroDivisionError"),
        (router(failure="the autoscaler fails"), "the autoscaler fails"),
    ]:
        with pytest.raises(ServiceError, match=cause):
            await Router.check_health(broken)
