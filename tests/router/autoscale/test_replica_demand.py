import pytest

from batchmill.store.fleet.activity import ModelSpeed
from batchmill_router.autoscale.rate_estimates import Estimates, ModelSnapshot
from batchmill_router.autoscale.replica_demand import needed

PACE = ModelSpeed(rows_per_second=20, load_seconds=100, capacity=300)


@pytest.mark.parametrize(
    ("backlog", "ready", "replicas"),
    [
        (0, 0, 0),
        (0, 3, 0),
        (1, 0, 1),
        (3999, 0, 1),
        (4000, 0, 2),
        (20_000, 0, 10),
        (5999, 1, 1),  # the first does 2,000 of these rows while a second loads
        (6000, 1, 2),
        (901, 4, 4),  # loaded replicas stay while there are rows for them
        (900, 4, 3),
    ],
)
def test_a_replica_is_started_if_it_would_work_for_as_long_as_it_loads(backlog, ready, replicas):
    assert needed(Estimates(0, ModelSnapshot(backlog, target=ready, ready=ready), PACE)) == replicas


def test_slow_rows_get_no_replica_that_would_hold_none_of_them():
    assert needed(Estimates(0, ModelSnapshot(backlog=500), ModelSpeed(0.01, 100, 300))) == 2


@pytest.mark.parametrize(("waited", "replicas"), [(10, 1), (90, 2)])
def test_a_loading_replica_is_called_off_if_it_would_come_too_late(waited, replicas):
    snapshot = ModelSnapshot(backlog=1000, target=2, ready=1)
    assert needed(Estimates(waited, snapshot, PACE, asked_at=0)) == replicas
