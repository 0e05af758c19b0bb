"""OpenAI's objects, made from what is stored. Its schema has no nulls, so they are left out."""

from typing import Any

import msgspec

from batchmill.follow import Status
from batchmill.outputs import usage_object
from batchmill.protocol import CHAT_URL
from batchmill.store import BatchRequest, BatchState, StoredFile
from batchmill_router.intake import files_of

Object = dict[str, Any]

_NO_FILE = BatchRequest(input_file_id="", endpoint=CHAT_URL, completion_window="")
_OF_STATUS = (
    *("state", "waiting", "owner", "priority", "key", "models", "flags"),
    *("rows_per_second", "seconds_left", "has_rows", "retrying"),
    *("cache", "reused", "cache_note", "steps", "gpu_seconds", "cost"),
)


def file_object(id: str, file: StoredFile, purpose: str) -> Object:
    about = {"filename": file.filename, "bytes": file.bytes, "purpose": purpose}
    times = _seconds(created_at=file.created, expires_at=file.expires)
    return {"id": id, "object": "file", **about, "status": "processed", **times}


def batch_object(batch: BatchState, status: Status) -> Object:
    # A batch from the command line or Python has no file, and its rows can be for any endpoint.
    request = batch.from_file.request if batch.from_file else _NO_FILE
    last_retry = {"rows": batch.total - batch.settled, "model": batch.retry_model or None}
    found: Object = {
        "id": batch.id,
        "object": "batch",
        "endpoint": request.endpoint,
        "input_file_id": request.input_file_id,
        "completion_window": request.completion_window,
        "metadata": request.metadata,
        "status": "in_progress" if batch.state == "running" else batch.state,
        **_times(batch),
        **{f"{file.kind}_file_id": file.id for file in files_of(batch)},
        "request_counts": {
            "total": status.total,
            "completed": status.succeeded,
            "failed": status.failed + status.cancelled,
        },
        "batchmill": {
            **{name: getattr(status, name) for name in _OF_STATUS},
            "name": request.name,
            "program": msgspec.to_builtins(status.program),
            "escalation": msgspec.to_builtins(status.escalation),
            "unfinished": status.pending + status.cancelled,
            "last_retry": last_retry if batch.retries else None,
        },
    }
    if batch.from_file and batch.state == "validating" and not batch.from_file.errors:
        found["batchmill"]["waiting"] = None  # nothing holds it up
    if batch.from_file and batch.state == "failed":
        found["errors"] = {"object": "list", "data": msgspec.to_builtins(batch.from_file.errors)}
    if batch.total:
        found["usage"] = usage_object(batch.usage)
    return found | ({"model": status.models[0]} if len(status.models) == 1 else {})


def _times(batch: BatchState) -> dict[str, int]:
    times = {"created_at": batch.created, "expires_at": batch.deadline}
    if batch.total:
        times["in_progress_at"] = batch.created
    if not batch.is_active:
        times[f"{batch.state}_at"] = batch.finished
    if upload := batch.from_file:  # a retry has no deadline
        times |= {
            "created_at": upload.asked,
            "expires_at": None if batch.retries else upload.expires,
        }
    return _seconds(**times)


def _seconds(**milliseconds: int | None) -> dict[str, int]:
    return {name: moment // 1000 for name, moment in milliseconds.items() if moment is not None}


def list_object(data: list[Object], has_more: bool) -> Object:
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }
