import msgspec

from batchmill.store import fleet
from batchmill_router.autoscale.killed_loads import KilledLoads


def test_a_replica_that_was_called_off_or_became_ready_has_not_failed():
    loads, loading = KilledLoads(), fleet.ReplicaInfo("a", "service", "m", "loading")
    ready = msgspec.structs.replace(loading, state="ready")
    for second, own, target in [(0, [loading], 1), (1, [ready], 1), (2, [], 1)]:
        assert loads.find(own, {"m": target}, second) == []
    for second, own, target in [(3, [loading], 1), (4, [loading], 0), (130, [], 0)]:
        assert loads.find(own, {"m": target}, second) == []


def test_a_slow_load_that_keeps_falling_silent_counts_as_one_failure():
    loads, loading = KilledLoads(), fleet.ReplicaInfo("a", "service", "m", "loading")
    rounds = enumerate([[loading], []] * 3)
    found = [loads.find(own, {"m": 1}, second) for second, own in rounds]
    assert [(r.id, r.state) for each in found for r in each] == [("a", "failed")]
