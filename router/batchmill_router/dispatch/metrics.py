"""The Prometheus series, which the router reads from Redis and hands to Ray's exporter.

Totals are Redis's own, set as gauges: Ray's counters cannot start at zero, and would start again
with each router. Every service on a queue therefore reports the same totals.
"""

import asyncio
from collections.abc import Iterator

from ray.util.metrics import Gauge

from batchmill.protocol import FLAGS, QueueUnavailable, Usage
from batchmill.store import Activity, Connection, Fleet, ServiceInfo, activity, fleet

EXPORT_SECONDS = 2.0
REPLY_SECONDS = 10
SERIES = {
    "queue_up": "1 if the router can read Redis, else 0.",
    "backlog_rows": "Rows without a result, in batches that are not paused.",
    "oldest_row_age_seconds": "How long ago the oldest row of the backlog was queued.",
    "rows_total": "Rows that have got a result.",
    "flags_total": "Rows whose result has the flag.",
    "tokens_total": "Tokens. Cached ones are part of prompt, and reasoning of completion.",
    "shared_tokens_total": "The part of those that identical rows shared, and was not computed.",
    "quarantines_total": "Rows that failed because they killed or hung the engine.",
    "lease_expiries_total": "Parcels that were taken back from a silent replica.",
    "replicas": "This service's replicas. A failed load counts for 15 minutes.",
    "replica_rows_per_second": "The measured throughput of one full replica; 0 if unknown.",
    "replica_load_seconds": "The measured wait for a new replica; 0 if unknown.",
}

Sample = tuple[str, dict[str, str], float]


def samples(service: ServiceInfo, serving: Fleet, done: Activity) -> Iterator[Sample]:
    """Every series, also those that are still zero."""
    yield "queue_up", {}, 1
    yield "lease_expiries_total", {}, done.lease_expiries
    for model, totals in done.totals.items():
        its = {"model": model}
        yield "backlog_rows", its, serving.backlog_of(model, service.names)
        yield "oldest_row_age_seconds", its, done.oldest_seconds[model]
        yield "quarantines_total", its, totals["quarantined"]
        yield "replica_rows_per_second", its, done.speeds[model].rows_per_second or 0
        yield "replica_load_seconds", its, done.speeds[model].load_seconds or 0
        for outcome in ("succeeded", "failed"):
            yield "rows_total", its | {"outcome": outcome}, totals[outcome]
        for flag in FLAGS:
            yield "flags_total", its | {"flag": flag}, totals[f"flag:{flag}"]
        for counter in Usage.__struct_fields__:
            kind = its | {"kind": counter.removesuffix("_tokens")}
            yield "tokens_total", kind, totals[counter]
            yield "shared_tokens_total", kind, totals[f"shared:{counter}"]
        states = [r.state for r in serving.replicas if (r.service, r.model) == (service.id, model)]
        for state in ("loading", "ready", "failed"):
            yield "replicas", its | {"state": state}, states.count(state)


async def export(connection: Connection, service: ServiceInfo) -> None:
    """Keep the series up to date until cancelled."""
    gauges: dict[str, Gauge] = {}
    while True:
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                serving = await fleet.read(connection)
                latest = list(
                    samples(service, serving, await activity.read(connection, service.names))
                )
        except (QueueUnavailable, TimeoutError):
            latest = [("queue_up", {}, 0)]
        for name, labels, value in latest:
            if name not in gauges:
                gauges[name] = Gauge(f"batchmill_{name}", SERIES[name], tuple(labels))
            gauges[name].set(value, labels)
        await asyncio.sleep(EXPORT_SECONDS)
