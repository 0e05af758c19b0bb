"""Fleet says why a model has the replicas that it has, in the real autoscaler's words."""

import pytest
from msgspec.structs import replace

from batchmill.store import activity, fleet
from batchmill_router.autoscale import failed_loads
from batchmill_router.autoscale.control_loop import DeploymentSize
from tests.router.autoscale.test_control_loop import targets  # noqa: F401
from tests.support.browser import follow, shows
from tests.support.queue import numbered, until

pytestmark = pytest.mark.slow


def test_a_model_wakes_grows_rests_and_fails_to_load(visit, client, rig, targets, monkeypatch):  # noqa: F811
    def serve_has(target, ready, wanted):
        until(lambda: targets(DeploymentSize(target, ready))[0] == wanted)

    def beat(replica, seconds=100):
        rig.thread.run(fleet.heartbeat(rig.connection, replica, seconds))

    def fleet_shows(*texts):
        for section in ("Usage", "Fleet"):  # sooner than its next poll
            follow(page, section)
        shows(page.get_by_role("row").last, *texts)

    speed = activity.ModelSpeed(rows_per_second=1, load_seconds=100, capacity=10)
    rig.thread.run(activity.save_speed(rig.connection, "m", speed))
    page = visit(owner="ops")
    serve_has(0, 0, wanted=0)
    fleet_shows("0 ready", "it has no rows")

    first = client.submit(numbered(10))
    serve_has(0, 0, wanted=1)
    fleet_shows("0 ready", "growing to 1: it waits for a machine")
    beat(replica := fleet.ReplicaInfo("first", "service", "m", "loading"))
    fleet_shows("1 loading", "growing to 1: a replica is loading")

    second = client.submit(numbered(290))
    serve_has(1, 0, wanted=3)
    fleet_shows("1 loading", "growing to 3: it waits for a machine")

    for batch in (first, second):
        batch.cancel()
    serve_has(1, 1, wanted=0)
    beat(replica, seconds=0)
    serve_has(0, 0, wanted=0)
    fleet_shows("0 ready", "it has no rows")

    client.submit(numbered(1))
    serve_has(0, 0, wanted=1)
    beat(failed := replace(replica, state="failed", failure="the hub is down"))
    fleet_shows("1 failed to load", "its replicas fail to load; the hub is down")
    monkeypatch.setattr(failed_loads, "SECONDS_BEFORE_REST", 0)
    for id in ("second", "third"):
        beat(replace(failed, id=id))
    serve_has(1, 0, wanted=0)
    fleet_shows("3 failed to load", "it rests after loads that failed; the hub is down")
