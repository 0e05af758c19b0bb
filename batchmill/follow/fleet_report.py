"""What is serving each model, and how much waits for it."""

from msgspec import Struct

from batchmill.store import Connection, activity, fleet


class ModelReport(Struct, frozen=True):
    model: str
    ready: int  # replicas
    loading: int
    failed: int  # loads, in the last 15 minutes
    backlog: int  # rows without a result, in batches that are not paused
    oldest_seconds: float  # how long the oldest of those has waited
    tokens_per_second: float  # written, by all its replicas
    kv_cache_use: float | None  # from 0 to 1, on average
    scaling: str  # why it has the replicas that it has


async def report_fleet(connection: Connection) -> list[ModelReport]:
    serving = await fleet.read(connection)
    names = {name: name for name in serving.backlog} | serving.names
    oldest = (await activity.read(connection, names)).oldest_seconds
    notes = await fleet.scaling_notes(connection, [service.id for service in serving.services])
    running = {service.id for service in serving.services}
    reports = []
    for model in sorted(set(names.values())):
        replicas = [r for r in serving.replicas if r.model == model and r.service in running]
        states = [replica.state for replica in replicas]
        uses = [r.kv_cache_use for r in replicas if r.kv_cache_use is not None]
        reasons = [
            service.obstacle
            or its.get(model)
            or "its number of replicas is fixed" * service.fixed_size
            for service, its in zip(serving.services, notes, strict=True)
            if model in service.names.values()
        ] or ["no running service has it"]
        if "ready" not in states:
            reasons += [replica.failure for replica in replicas][-1:]
        reports.append(
            ModelReport(
                model,
                states.count("ready"),
                states.count("loading"),
                states.count("failed"),
                serving.backlog_of(model, names),
                oldest[model],
                sum(replica.tokens_per_second for replica in replicas),
                sum(uses) / len(uses) if uses else None,
                "; ".join(filter(None, dict.fromkeys(reasons))),
            )
        )
    return reports
