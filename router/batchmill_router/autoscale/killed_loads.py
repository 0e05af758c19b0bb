"""Notices replicas that were killed while they loaded, and so could not report a failure."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from batchmill.store import ReplicaInfo, fleet

# A replica that was scaled down falls silent too, and takes a while to be stopped.
SCALE_DOWN_GRACE_SECONDS = fleet.LOADING_SHOWN_SECONDS + 60


class KilledLoads:
    def __init__(self) -> None:
        self._loading: list[ReplicaInfo] = []
        self._found: set[str] = set()
        self._targets: Mapping[str, int] = {}
        self._scaled_down_at: dict[str, float] = {}

    def find(
        self, own: Sequence[ReplicaInfo], targets: Mapping[str, int], now: float
    ) -> list[ReplicaInfo]:
        """Those of one service that have gone since the last call, as failures."""
        for model, target in targets.items():
            if target < self._targets.get(model, 0):
                self._scaled_down_at[model] = now
        present = {replica.id for replica in own}
        # On a busy machine one can fall silent and come back, and must not count as many failures.
        gone = [r for r in self._loading if r.id not in present and r.id not in self._found]
        self._found.update(replica.id for replica in gone)
        self._loading, self._targets = [r for r in own if r.state == "loading"], targets
        cause = "was killed while it loaded, perhaps for lack of memory or disk, or with its node"
        return [
            replace(r, state="failed", failure=f"a replica of {r.model!r} {cause}")
            for r in gone
            if now - self._scaled_down_at.get(r.model, -math.inf) > SCALE_DOWN_GRACE_SECONDS
        ]
