"""A batch's status, worked out from its stored fields and from who is serving."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from batchmill.follow.escalation import EscalationStatus, escalation_of
from batchmill.protocol import EngineSpeed, InvalidInput, Progress, RowFilter, Usage, over_quota
from batchmill.store import ENDED, BatchState, Fleet, refuse_model

State = Literal[
    "validating", "queued", "running", "paused", "completed", "cancelled", "expired", "failed"
]
USER_PAUSE = "it has been paused; `batchmill resume` lets it go on"
CHOOSING = "a retry is choosing its rows"
PASSED = "batches of a higher priority go first"
OUT_OF_ROOM = "its owner stores half as much again as it may; delete batches, files or caches"
NO_PROGRAM = "its program has fallen silent; unless that is back in ten minutes, it is cancelled"
ERRORS_SHOWN = 5
MAX_SECONDS_LEFT = 1e10  # a program can claim any number of rows, and a `timedelta` must hold this
NO_FLEET = Fleet([], [], {}, [])  # for a status that need not say why it waits


class Status(Struct, frozen=True):
    """`total` is the sum of `succeeded`, `failed`, `cancelled` and `pending`."""

    id: str
    state: State
    owner: str
    priority: int
    key: str | None
    total: int
    succeeded: int
    failed: int
    cancelled: int  # rows that a cancel or the deadline left unfinished
    pending: int
    usage: Usage
    replaced_usage: Usage  # what results that retries replaced had used
    flags: dict[str, int]  # rows that have each flag
    fingerprints: dict[str, int]  # rows made by each `system_fingerprint`
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    rows_per_second: float | None
    seconds_left: float | None
    waiting: str | None  # why rows are not running, if they are not
    shared: int = 0  # rows that were given the answer to an identical row
    shared_usage: Usage = Usage()  # the part of `usage` that was shared or reused, and not computed
    models: tuple[str, ...] = ()  # the names that its rows ask for
    error: str | None = None  # in the state `failed`, why its file did not become a batch
    with_confidence: int = 0  # rows whose confidence was measured
    has_rows: bool = True  # not while its file is validated, or once its result files are deleted
    retrying: bool = False  # whether a retry is choosing its rows
    cache: str | None = None
    reused: int = 0  # rows whose answers came from that cache
    cache_note: str | None = None  # if the cache knew few of its rows, what had changed
    # Only the batch of a program has these. Its other counts are of calls and recorded steps.
    program: Progress | None = None
    steps: int = 0  # the recorded steps among them
    gpu_seconds: float = 0  # its rows' share of the time of the replicas that ran them
    cost: float | None = None  # of those, where the config gives a price
    speed: EngineSpeed | None = None  # of the last replica that ran out of its rows
    escalation: EscalationStatus | None = None
    escalated: int = 0  # rows that have the larger model's answer

    @property
    def done(self) -> bool:
        return self.state in ENDED


def status_of(batch: BatchState, fleet: Fleet) -> Status:
    active, succeeded, failed = batch.is_active, batch.succeeded, batch.failed
    if not active:  # rows that a retry did not get to keep their earlier results
        succeeded, failed = succeeded + batch.redo_succeeded, failed + batch.redo_failed
    left = batch.total - succeeded - failed
    waiting = _why_waiting(batch, fleet) if active else None
    rate = _rate(batch)
    to_come = left
    if (rows := batch.program) and (ended := rows.succeeded + rows.failed):
        to_come = max(left, (succeeded + failed) * (rows.rows - ended) // ended)
    seconds_left = min(to_come / rate, MAX_SECONDS_LEFT) if rate else None
    return Status(
        id=batch.id,
        state=_state(batch),
        owner=batch.owner,
        priority=batch.priority,
        key=batch.key,
        total=batch.total,
        succeeded=succeeded,
        failed=failed,
        cancelled=0 if active else left,
        pending=left if active else 0,
        usage=batch.usage,
        replaced_usage=batch.replaced_usage,
        flags=batch.flags,
        fingerprints=batch.fingerprints,
        created_at=_moment(batch.created),
        started_at=_moment(batch.started) if batch.started else None,
        finished_at=_moment(batch.finished) if batch.finished and not active else None,
        rows_per_second=rate,
        seconds_left=seconds_left if active and not waiting else None,
        waiting=waiting,
        shared=batch.shared,
        shared_usage=batch.shared_usage,
        with_confidence=batch.with_confidence,
        models=tuple(batch.left),
        error=_file_errors(batch) if batch.state == "failed" else None,
        has_rows=batch.has_rows,
        retrying=batch.is_retrying,
        cache=batch.cache,
        reused=batch.reused,
        cache_note=batch.cache_note or None,
        program=batch.program,
        steps=batch.steps,
        gpu_seconds=batch.gpu_seconds,
        cost=batch.cost,
        speed=batch.speed,
        escalation=escalation_of(batch),
        escalated=batch.escalated,
    )


def check_measured(status: Status, wanted: RowFilter | None) -> None:
    """Or a filter on confidence would find no row, as if none were doubtful."""
    if wanted and wanted.confidence_below and status.succeeded and not status.with_confidence:
        raise InvalidInput(
            f"no result of {status.id} has a confidence; submit it with `confidence` or `choices`"
        )


def _state(batch: BatchState) -> State:
    if batch.state != "running":
        return batch.state
    # The other pauses end by themselves, as does any that a retry is lifting.
    if batch.paused in ("restarts", "user") and not batch.is_retrying:
        return "paused"
    return "running" if batch.started or (batch.program and batch.succeeded) else "queued"


def _moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def _rate(batch: BatchState) -> float | None:
    """Rows a second: lately for a batch that is running, overall for one that has ended."""
    if not batch.started:
        return None
    since, before = batch.started, batch.settled
    if batch.window_at and not batch.finished:
        since, before = batch.window_at, batch.window_rows
    elapsed = (batch.finished or batch.now) - since
    return (batch.succeeded + batch.failed - before) * 1000 / elapsed if elapsed > 0 else None


def _file_errors(batch: BatchState) -> str:
    errors = batch.from_file.errors if batch.from_file else []
    shown = [f"line {e.line}: {e.message}" if e.line else e.message for e in errors[:ERRORS_SHOWN]]
    return "; ".join(shown + ["and more"] * (len(errors) > ERRORS_SHOWN))


def _why_waiting(batch: BatchState, fleet: Fleet) -> str | None:
    if batch.state == "validating":
        return _file_errors(batch) or "its file is being checked"
    if batch.retry_cause:
        return f"a retry has failed part of the way, and will try again: {batch.retry_cause}"
    if batch.is_retrying:
        return CHOOSING
    if batch.paused == "storage":
        return f"a replica {batch.cause}; it will try again"
    if batch.paused == "tokens":
        return str(over_quota("tokens_per_day"))
    if batch.paused == "room":
        return OUT_OF_ROOM
    if batch.paused == "user":
        return USER_PAUSE
    if batch.paused == "program":
        return NO_PROGRAM
    if batch.paused:
        return (
            f"paused, because engines died or hung {batch.restarts} times with its rows in "
            "them; see the failed rows and the service's log, then retry to resume"
        )
    if not fleet.services:
        return "no service is running on this queue; start one with `batchmill serve`"
    if batch.over_quota and not any(batch.left.values()):
        return "its owner's other batches have all of its `max_pending_rows`"
    reasons = [why for name, rows in batch.left.items() if rows and (why := _obstacle(name, fleet))]
    if reasons:
        return "; ".join(dict.fromkeys(reasons))
    models = {fleet.names[name] for name, rows in batch.left.items() if rows}
    levels = [level for name, level in fleet.levels.items() if fleet.names.get(name) in models]
    if batch.is_behind_own or (batch.is_queued and any(level > batch.level for level in levels)):
        return PASSED
    if batch.program and not models:
        return None
    return None if batch.started else "waiting for its turn on a replica"


def _obstacle(name: str, fleet: Fleet) -> str | None:
    if name not in fleet.names:
        return str(refuse_model(name, fleet.names))
    model = fleet.names[name]
    running = {service.id for service in fleet.services if not service.obstacle}
    by_state = {r.state: r for r in fleet.replicas if r.model == model and r.service in running}
    if "ready" in by_state:
        return None
    if "failed" in by_state:
        return by_state["failed"].failure
    if "loading" in by_state:
        return by_state["loading"].failure or f"the model {model!r} is loading"
    for service in fleet.services:
        if service.obstacle and name in service.names:
            return service.obstacle
    if any(model in service.scale_to_zero for service in fleet.services):
        return f"the model {model!r} is waking from zero replicas, and waits for a machine"
    return f"no replica of {model!r} is up yet"
