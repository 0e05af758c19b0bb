"""When a model that keeps failing to load gives its GPUs back, and for how long."""

from msgspec import Struct

from batchmill_router.autoscale.rate_estimates import ModelSnapshot

# Both must be reached. Less would make a batch wait out a rest for a hub's short outage.
FAILURES_BEFORE_REST = 3
SECONDS_BEFORE_REST = 300
# A rest is as long as the failures have lasted, within these. A shorter one ends before a cloud has
# removed the node, and a longer one delays a batch whose cause has been mended.
MIN_REST_SECONDS = 900
MAX_REST_SECONDS = 3600


class FailedLoads(Struct, frozen=True):
    """Those since the model last had a ready replica, or no rows."""

    count: int = 0
    since: float = 0
    rest_until: float | None = None

    def is_resting(self, now: float) -> bool:
        return self.rest_until is not None and now < self.rest_until

    def replicas(self, needed: int, now: float) -> int:
        """None during a rest, and after it one, which is enough to find out."""
        return needed if self.rest_until is None else min(needed, int(not self.is_resting(now)))


def count_failures(
    before: FailedLoads, was: ModelSnapshot, snapshot: ModelSnapshot, now: float
) -> FailedLoads:
    if snapshot.ready or not snapshot.backlog:
        return FailedLoads()
    if not (new := len(snapshot.failed - was.failed)):
        return before
    count, since = before.count + new, before.since if before.count else now
    if not snapshot.failing or count < FAILURES_BEFORE_REST or now - since < SECONDS_BEFORE_REST:
        return FailedLoads(count, since, before.rest_until)
    rest = min(max(now - since, MIN_REST_SECONDS), MAX_REST_SECONDS)
    return FailedLoads(count, since, now + rest)
