"""Which replicas the router claims for, and when. No event costs a claim for every replica.

A replica's commit wakes its own feeder once it runs low. New work wakes the replicas that have
room one after another, for as long as some of it is left. A direct answer needs no room, so
it wakes one whose engine has a free seat, or else a few in turn.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import islice

from batchmill.store import MAX_SEATS, Claim, ReplicaInfo, fleet

POLLED_AT_ONCE = 32  # wake-ups can be lost, so each replica is also claimed for in its turn
# A direct answer that this many replicas have passed over is beyond its owner's share. It then
# goes to the next that finishes one.
TRIED_FOR_DIRECT = 8


class Feeder:
    def __init__(self, replica: ReplicaInfo) -> None:
        self.replica = replica
        self.share: float | None = None  # as `fleet.shares_of` gives it
        self.wanted = asyncio.Event()
        self.busy = False  # whether it is claiming or delivering
        self.heard = False  # whether a commit has woken it since its last turn to be polled
        self.gone = False
        self.seats = 0  # that it held after its last claim


class Feeders:
    def __init__(self, service: str) -> None:
        self._service = service
        self._all: dict[str, Feeder] = {}
        self._with_room: defaultdict[str, dict[Feeder, None]] = defaultdict(dict)  # by model
        self._to_wake: dict[str, deque[Feeder]] = {}
        self._in_turn: defaultdict[str, deque[Feeder]] = defaultdict(deque)  # for direct answers
        self._tries = Counter[str]()
        self.loading: set[str] = set()

    def update(self, replicas: Sequence[ReplicaInfo]) -> list[Feeder]:
        """Follow the fleet, and return the feeders that are new."""
        ready = {r.id: r for r in replicas if (r.service, r.state) == (self._service, "ready")}
        for id in self._all.keys() - ready.keys():
            feeder = self._all.pop(id)
            self._with_room[feeder.replica.model].pop(feeder, None)
            self._in_turn[feeder.replica.model].remove(feeder)
            feeder.gone = True
            feeder.wanted.set()
        new = [Feeder(replica) for id, replica in ready.items() if id not in self._all]
        for feeder in new:
            self._all[feeder.replica.id] = feeder
            self._in_turn[feeder.replica.model].append(feeder)
            self._with_room[feeder.replica.model][feeder] = None
        shares = fleet.shares_of(replicas)
        for id, replica in ready.items():
            self._all[id].replica, self._all[id].share = replica, shares[id]
        self.loading = {
            r.id for r in replicas if (r.service, r.state) == (self._service, "loading")
        }
        return new

    def wake(self, replica: str = "") -> None:
        """For one replica that has made room, or with no name, for new work."""
        if not replica:
            for model, feeders in self._with_room.items():
                self._to_wake[model] = deque(feeders)
                self._wake_next(model)
        elif feeder := self._all.get(replica):
            feeder.heard = True
            feeder.wanted.set()

    def wake_for_direct(self, model: str) -> None:
        self._tries[model] = min(TRIED_FOR_DIRECT, len(self._in_turn[model]))
        for feeder in islice(self._with_room[model], POLLED_AT_ONCE):
            if feeder.seats < feeder.replica.concurrency and not feeder.busy:
                return feeder.wanted.set()
        self._try_next(model)

    def poll(self) -> None:
        self.wake()
        for id in list(islice(self._all, POLLED_AT_ONCE)):
            feeder = self._all[id] = self._all.pop(id)
            if not feeder.heard:
                feeder.wanted.set()
            feeder.heard = False

    def claimed(self, feeder: Feeder, claim: Claim) -> None:
        model, feeder.seats = feeder.replica.model, claim.seats
        self._with_room[model].pop(feeder, None)
        if claim.seats + MAX_SEATS <= feeder.replica.capacity and not feeder.gone:
            self._with_room[model][feeder] = None
            if claim.parcels and claim.more:  # a claim is bounded
                feeder.wanted.set()
        if claim.more_direct:
            self._try_next(model)
        if claim.more:
            self._wake_next(model)
        else:
            self._to_wake.pop(model, None)

    def _try_next(self, model: str) -> None:
        turns = self._in_turn[model]
        while turns and self._tries[model] > 0:
            self._tries[model] -= 1
            turns.rotate()
            turns[0].wanted.set()
            if not turns[0].busy:
                return

    def _wake_next(self, model: str) -> None:
        """It goes past any that is busy with a slow delivery."""
        waiting = self._to_wake.get(model)
        while waiting:
            feeder = waiting.popleft()
            feeder.wanted.set()
            if not (feeder.busy or feeder.gone):
                return
