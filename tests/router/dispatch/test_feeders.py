"""Whom the router claims for."""

from batchmill.store import Claim, ReplicaInfo
from batchmill_router.dispatch.feeders import POLLED_AT_ONCE, TRIED_FOR_DIRECT, Feeders

FULL, PARCEL = Claim([], 100, more=True), object()


def fleet_of(count):
    feeders = Feeders("s")
    replicas = [ReplicaInfo(str(n), "s", "m", "ready", 100) for n in range(count)]
    return feeders, feeders.update(replicas)


def claims(feeders, everyone, outcome):
    """Answers each feeder that is woken, and returns those that were."""
    asked = []
    while woken := [feeder for feeder in everyone if feeder.wanted.is_set()]:
        for feeder in woken:
            feeder.wanted.clear()
            asked.append(feeder)
            feeders.claimed(feeder, outcome)
    return asked


def test_a_single_job_costs_one_claim_and_the_next_goes_to_another_replica():
    feeders, everyone = fleet_of(1000)
    for expected in everyone[:3]:
        feeders.wake()
        assert claims(feeders, everyone, Claim([PARCEL], 1, more=False)) == [expected]


def test_a_large_batch_reaches_every_replica_and_full_ones_are_then_only_polled():
    feeders, everyone = fleet_of(1000)
    feeders.wake()
    assert claims(feeders, everyone, FULL) == everyone
    polled = []
    for _ in range(2):
        feeders.poll()
        polled += claims(feeders, everyone, FULL)
    assert polled == everyone[: 2 * POLLED_AT_ONCE]
    feeders.wake("7")
    assert claims(feeders, everyone, FULL) == [everyone[7]]


def test_a_replica_whose_wake_ups_arrive_is_not_polled_until_they_stop():
    feeders, everyone = fleet_of(1)
    feeders.wake("0")
    assert claims(feeders, everyone, FULL) == everyone
    for expected in ([], everyone, everyone):
        feeders.poll()
        assert claims(feeders, everyone, FULL) == expected


def test_a_replica_that_is_slow_to_take_its_parcels_holds_up_no_other():
    feeders, (slow, other) = fleet_of(2)
    slow.busy = True
    feeders.wake()
    assert other.wanted.is_set()


def test_a_share_counts_other_services_and_a_lone_replica_has_none():
    feeders, (feeder,) = fleet_of(1)
    assert feeder.share is None
    feeders.update([feeder.replica, ReplicaInfo("x", "other", "m", "ready", 300)])
    assert feeder.share == 0.25
    assert feeders.update([]) == [] and feeder.gone


def test_a_direct_answer_goes_to_a_free_seat_or_else_tries_a_few_full_replicas():
    feeders = Feeders("s")
    everyone = feeders.update(
        [ReplicaInfo(str(n), "s", "m", "ready", 100, concurrency=30) for n in range(99)]
    )
    for feeder in everyone:
        feeders.claimed(feeder, Claim([], 100, more=False))
    feeders.wake_for_direct("m")
    beyond_its_share = Claim([], 100, more=False, more_direct=True)
    assert len(set(claims(feeders, everyone, beyond_its_share))) == TRIED_FOR_DIRECT
    feeders.claimed(everyone[50], Claim([], 10, more=False))
    feeders.wake_for_direct("m")
    assert claims(feeders, everyone, Claim([PARCEL], 11, more=False)) == [everyone[50]]
