import random

import pytest

from batchmill.store import calls
from tests.chaos.programs import Runs, disturb
from tests.support.http import running_api


@pytest.mark.slow
def test_a_program_that_is_killed_gives_the_same_table_and_repeats_no_recorded_step(
    rig, url, tmp_path, monkeypatch
):
    """`make chaos` kills real replicas, the API and Redis too."""
    monkeypatch.setattr(calls, "SUCCEEDED_SECONDS", 1)
    replicas = [rig.add_replica(seconds=0.05) for _ in range(2)]

    def replace_a_replica(part):
        rig.stop_replica(replicas.pop(0))
        replicas.append(rig.add_replica(seconds=0.05))

    with running_api(url, "default:secret") as address:
        over_http = {"BATCHMILL_URL": address, "BATCHMILL_API_KEY": "secret"}
        runs = Runs(tmp_path, 400, [over_http, {"BATCHMILL_REDIS_URL": url}])
        report = disturb(runs, ["replica", "program"], replace_a_replica, random.Random(1))
    assert report["faults"] == {"replica, with Redis": 1, "program, with Redis": 1}
