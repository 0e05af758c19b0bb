"""A batch's status, worked out from its stored fields and from who is serving."""

from datetime import UTC, datetime
from typing import Literal, cast

import msgspec
from msgspec import Struct

from batchmill.protocol import Usage, over_quota
from batchmill.store import Fleet, InputFileError, StoredBatch, refuse_model, usage_in, with_prefix

State = Literal[
    "validating", "queued", "running", "paused", "completed", "cancelled", "expired", "failed"
]
ENDED = ("completed", "cancelled", "expired", "failed")
USER_PAUSE = "it has been paused; `batchmill resume` lets it go on"
ERRORS_SHOWN = 5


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
    shared_usage: Usage = Usage()  # their part of `usage`, which was saved and not computed
    models: tuple[str, ...] = ()  # the names that its rows ask for
    error: str | None = None  # in the state `failed`, why its file did not become a batch
    with_confidence: int = 0  # rows whose confidence was measured

    @property
    def done(self) -> bool:
        return self.state in ENDED


def status_of(batch: StoredBatch, fleet: Fleet) -> Status:
    fields = batch.fields
    total, succeeded, failed = (int(fields.get(n, 0)) for n in ("total", "succeeded", "failed"))
    state = _state(fields)
    active = state not in ENDED
    # Rows that a retry did not get to keep their earlier results.
    if state in ("cancelled", "expired"):
        succeeded += int(fields.get("redo:succeeded", 0))
        failed += int(fields.get("redo:failed", 0))
    left = total - succeeded - failed
    waiting = _why_waiting(fields, fleet) if active else None
    rate = _rate(batch)
    return Status(
        id=batch.id,
        state=state,
        owner=fields["owner"],
        priority=int(fields["priority"]),
        key=fields.get("key"),
        total=total,
        succeeded=succeeded,
        failed=failed,
        cancelled=0 if active else left,
        pending=left if active else 0,
        usage=usage_in(fields),
        replaced_usage=usage_in(fields, "replaced:"),
        flags=with_prefix(fields, "flag"),
        fingerprints=with_prefix(fields, "fingerprint"),
        created_at=_moment(fields["created"]),
        started_at=_moment(fields["started"]) if "started" in fields else None,
        finished_at=None if active else _moment(fields["finished"]),
        rows_per_second=rate,
        seconds_left=left / rate if active and rate and not waiting else None,
        waiting=waiting,
        shared=int(fields.get("shared:rows", 0)),
        shared_usage=usage_in(fields, "shared:"),
        with_confidence=int(fields.get("confidence", 0)),
        models=tuple(sorted(f.removeprefix("left:") for f in fields if f.startswith("left:"))),
        error=_file_errors(fields) if state == "failed" else None,
    )


def _state(fields: dict[str, str]) -> State:
    if fields["state"] != "running":
        return cast(State, fields["state"])
    # The other pauses end by themselves, as does any that a retry is lifting.
    if fields.get("paused") == "restarts" or (
        fields.get("paused") == "user" and "retry" not in fields
    ):
        return "paused"
    return "running" if "started" in fields else "queued"


def _moment(milliseconds: str) -> datetime:
    return datetime.fromtimestamp(int(milliseconds) / 1000, UTC)


def _rate(batch: StoredBatch) -> float | None:
    """Rows a second: lately for a batch that is running, overall for one that has ended."""
    fields = batch.fields
    if "started" not in fields:
        return None
    since, before = fields["started"], fields["settled"]
    if "finished" not in fields and "window_at" in fields:
        since, before = fields["window_at"], fields["window_rows"]
    done = int(fields.get("succeeded", 0)) + int(fields.get("failed", 0))
    elapsed = int(fields.get("finished", batch.now)) - int(since)
    return (done - int(before)) * 1000 / elapsed if elapsed > 0 else None


def _file_errors(fields: dict[str, str]) -> str:
    errors = msgspec.json.decode(fields["errors"], type=list[InputFileError])
    shown = [f"line {e.line}: {e.message}" if e.line else e.message for e in errors[:ERRORS_SHOWN]]
    return "; ".join(shown + ["and more"] * (len(errors) > ERRORS_SHOWN))


def _why_waiting(fields: dict[str, str], fleet: Fleet) -> str | None:
    if fields["state"] == "validating":
        return _file_errors(fields) or "its file is being checked"
    if "retry" in fields:
        return "a retry is choosing its rows; if that was interrupted, retry again"
    if fields.get("paused") == "storage":
        return f"a replica {fields['cause']}; it will try again"
    if fields.get("paused") == "tokens":
        return str(over_quota("tokens_per_day"))
    if fields.get("paused") == "user":
        return USER_PAUSE
    if "paused" in fields:
        return (
            f"paused, because engines died or hung {fields['restarts']} times with its rows in "
            "them; see the failed rows and the service's log, then retry to resume"
        )
    if not fleet.services:
        return "no service is running on this queue; start one with `batchmill serve`"
    reasons = [reason for name in with_prefix(fields, "left") if (reason := _obstacle(name, fleet))]
    if reasons:
        return "; ".join(dict.fromkeys(reasons))
    return None if "started" in fields else "waiting for its turn on a replica"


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
        return f"the model {model!r} is loading"
    for service in fleet.services:
        if service.obstacle and name in service.names:
            return service.obstacle
    if any(model in service.scale_to_zero for service in fleet.services):
        return f"the model {model!r} is waking from zero replicas, and waits for a machine"
    return f"no replica of {model!r} is up yet"
