"""All that is known of a batch at one moment. Nothing else reads its Redis hash by name."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from batchmill.protocol import (
    BatchKind,
    EngineSpeed,
    Escalation,
    Progress,
    RowOptions,
    Usage,
    WrongState,
)
from batchmill.store.counters import spent_in, usage_in, with_prefix

ENDED = ("completed", "cancelled", "expired", "failed")


class BatchRequest(RowOptions, frozen=True, kw_only=True):
    """What was asked of an uploaded file. This is stored, so a new field needs a default."""

    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None = None
    keep_seconds: int | None = None  # how long the results are wanted after the end
    priority: int = 0
    cache: str | None = None
    name: str | None = None  # the file's


class InputFileError(Struct, frozen=True):
    """Why a file did not become rows."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class FromFile(Struct, frozen=True):
    """What only a batch that was made from an uploaded file has."""

    request: BatchRequest
    asked: int
    expires: int
    errors: list[InputFileError]


class BatchState(Struct, frozen=True, kw_only=True):
    """Times are milliseconds on Redis's clock. A `name` is the field's in Redis."""

    id: str
    now: int
    state: Literal["validating", "running", "completed", "cancelled", "expired", "failed"]
    has_rows: bool  # not before its file is validated, or once its result files are deleted
    owner: str
    created: int
    kind: BatchKind = "listed"
    priority: int = 0
    level: int = 0  # its priority, as far as that counts between owners
    is_queued: bool = False  # whether it has rows that no replica holds
    is_behind_own: bool = False  # whether its owner has a batch of higher priority at that level
    key: str | None = None
    digest: str = ""
    from_file: FromFile | None = None
    started: int | None = None
    finished: int | None = None
    deadline: int | None = None
    keep_ms: int | None = None

    total: int = 0
    parcels: int = 0
    succeeded: int = 0
    failed: int = 0
    left: dict[str, int] = {}  # each model name that its rows ask for -> those without a result
    usage: Usage = Usage()
    replaced_usage: Usage = Usage()
    shared_usage: Usage = Usage()
    gpu_seconds: float = 0
    cost: float | None = None
    speed: EngineSpeed | None = None
    shared: int = field(default=0, name="shared:rows")
    cache: str | None = None
    cache_id: str = ""
    cache_note: str = ""
    reused: int = 0
    with_confidence: int = field(default=0, name="confidence")
    flags: dict[str, int] = {}
    fingerprints: dict[str, int] = {}
    setups: list[tuple[str, str]] = []  # each mark of a model's set-up, with the model's name

    program: Progress | None = None
    steps: int = 0
    over_quota: bool = False  # whether its program's calls wait for `max_pending_rows`

    paused: Literal["user", "tokens", "room", "storage", "restarts", "retry", "program"] | None = (
        None
    )
    cause: str = ""  # of a pause for its storage
    restarts: int = 0
    settled: int = 0  # rows that were done when it last began to run
    window_at: int | None = None  # its recent rate is measured from this moment, and these rows
    window_rows: int = 0

    retries: int = 0
    is_retrying: bool = False  # whether a retry is choosing its rows
    retry_cause: str = ""  # why that has failed so far
    retry_model: str = ""  # that the last retry named
    escalation: Escalation | None = None  # its latest step
    escalated: int = 0
    to_escalate: int = 0  # the rows that its steps have chosen
    altered: bool = False  # whether a retry has changed answers since its first step
    # Rows that run again, by the results that they keep until then.
    redo_succeeded: int = field(default=0, name="redo:succeeded")
    redo_failed: int = field(default=0, name="redo:failed")

    file_sizes: dict[str, int] = {}  # of its result files, once they have been measured
    deleted_files: list[str] = []

    @property
    def is_active(self) -> bool:
        return self.state not in ENDED

    def with_rows(self) -> "BatchState":
        if self.has_rows:
            return self
        why = "they were deleted" if self.total else f"its state is {self.state}"
        raise WrongState(f"{self.id} has no rows: {why}")


def state_from(id: str, now: int, found: dict[str, Any]) -> BatchState:
    """`found` is what `lua/describe.lua` gives."""
    ticket = found.get("ticket") or {}
    fields = found.get("fields") or msgspec.json.decode(ticket.get("final", "{}"))
    known = {"id": id, "now": now, "has_rows": "fields" in found, "deadline": found.get("deadline")}
    if ticket:
        request = msgspec.json.decode(ticket["order"], type=BatchRequest)
        errors = msgspec.json.decode(ticket.get("errors", "[]"), type=list[InputFileError])
        from_file = FromFile(request, int(ticket["created"]), int(ticket["expires"]), errors)
        known |= {"from_file": from_file, "key": ticket.get("key")}
        fields = fields or {
            **{name: ticket[name] for name in ("state", "owner", "created")},
            "finished": ticket.get("ended"),
            "priority": request.priority,
        }
    return msgspec.convert(fields | known | _gathered(fields), BatchState, strict=False)


def _gathered(fields: dict[str, Any]) -> dict[str, Any]:
    def members(kind: str) -> list[str]:
        return sorted(name.partition(":")[2] for name in fields if name.startswith(f"{kind}:"))

    finished = fields.get("finished")  # a note on the result files holds for one end of the batch
    is_measured = finished and fields.get("sizes_of") == finished
    return {
        "left": {name: fields[f"left:{name}"] for name in members("left")},
        "usage": usage_in(fields),
        "replaced_usage": usage_in(fields, "replaced:"),
        "shared_usage": usage_in(fields, "shared:"),
        "flags": with_prefix(fields, "flag"),
        "fingerprints": with_prefix(fields, "fingerprint"),
        "setups": [each.split(":", 1) for each in members("setup")],
        **spent_in(fields),
        **{
            n: msgspec.json.decode(fields.get(n, "null"))
            for n in ("program", "speed", "escalation")
        },
        "is_retrying": "retry" in fields,
        "file_sizes": msgspec.json.decode(fields["sizes"]) if is_measured else {},
        "deleted_files": [k for k in members("deleted") if fields[f"deleted:{k}"] == finished],
    }
