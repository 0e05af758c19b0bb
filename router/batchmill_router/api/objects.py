"""OpenAI's objects, made from what is stored. Its schema has no nulls, so they are left out."""

from collections.abc import Collection
from typing import Any

import msgspec

from batchmill.follow import Status, status_of
from batchmill.protocol import CHAT_URL
from batchmill.store import ApiBatch, BatchRequest, Fleet, StoredBatch, StoredFile
from batchmill_router.api.result_files import files_of

Object = dict[str, Any]


def file_object(id: str, file: StoredFile, purpose: str) -> Object:
    about = {"filename": file.filename, "bytes": file.bytes, "purpose": purpose}
    times = _seconds(created_at=file.created, expires_at=file.expires)
    return {"id": id, "object": "file", **about, "status": "processed", **times}


def batch_object(stored: ApiBatch, fleet: Fleet) -> Object:
    ticket, batch = stored.ticket, stored.batch
    # A batch from the command line or Python has no file, and its rows can be for any endpoint.
    request = BatchRequest("", CHAT_URL, "")
    if ticket:
        request = msgspec.json.decode(ticket.request, type=BatchRequest)
    found: Object = {
        "id": stored.id,
        "object": "batch",
        "endpoint": request.endpoint,
        "input_file_id": request.input_file_id,
        "completion_window": request.completion_window,
        "metadata": request.metadata,
    }
    if ticket and ticket.final:
        batch = StoredBatch(stored.id, 0, msgspec.json.decode(ticket.final))
    if batch:
        found |= _progress(batch, status_of(batch, fleet)) | _seconds(expires_at=stored.deadline)
    elif ticket:
        found |= {"status": ticket.state, **_seconds(**{f"{ticket.state}_at": ticket.ended})}
        found["request_counts"] = {"total": 0, "completed": 0, "failed": 0}
        problems = msgspec.json.decode(ticket.errors)
        if ticket.state == "failed":
            found["errors"] = {"object": "list", "data": problems}
        waiting = problems[0]["message"] if problems and ticket.state == "validating" else None
        found["batchmill"] = {"state": ticket.state, "owner": ticket.owner, "waiting": waiting}
    found["batchmill"] |= {"name": request.name, "has_rows": stored.batch is not None}
    if ticket:
        lifted = batch and "retries" in batch.fields  # a retry has no deadline
        found |= _seconds(created_at=ticket.created, expires_at=None if lifted else ticket.expires)
    return found


def _last_retry(fields: dict[str, str]) -> Object:
    """Its model holds for later ones too."""
    rows = int(fields["total"]) - int(fields.get("settled", 0))
    return {"rows": rows, "model": fields.get("retry_model")}


def _progress(batch: StoredBatch, status: Status) -> Object:
    usage, published = status.usage, int(batch.fields["created"])
    found: Object = {
        "status": status.state if status.done else "in_progress",
        **_seconds(created_at=published, in_progress_at=published),
        **{f"{file.kind}_file_id": file.id for file in files_of(batch)},
        "request_counts": {
            "total": status.total,
            "completed": status.succeeded,
            "failed": status.failed + status.cancelled,
        },
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "batchmill": {
            "state": status.state,
            "waiting": status.waiting,
            "owner": status.owner,
            "priority": status.priority,
            "key": status.key,
            "models": status.models,
            "unfinished": status.pending + status.cancelled,
            "flags": status.flags,
            "rows_per_second": status.rows_per_second,
            "seconds_left": status.seconds_left,
            "last_retry": _last_retry(batch.fields) if "retries" in batch.fields else None,
        },
    }
    if status.done:
        found |= _seconds(**{f"{status.state}_at": int(batch.fields["finished"])})
    return found | ({"model": status.models[0]} if len(status.models) == 1 else {})


def _seconds(**milliseconds: int | None) -> dict[str, int]:
    return {name: moment // 1000 for name, moment in milliseconds.items() if moment is not None}


def ids_after(ids: Collection[str], after: str | None, newest_first: bool = True) -> list[str]:
    """Ids sort by age, so `after` marks a place even once its object has been deleted."""
    later = (id for id in ids if not after or (id < after if newest_first else id > after))
    return sorted(later, reverse=newest_first)


def list_object(data: list[Object], has_more: bool) -> Object:
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }
