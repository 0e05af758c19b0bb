"""Which of a cache's answers a batch may take, and if those are few, what has changed."""

import hashlib
from typing import Any

import msgspec

from batchmill.protocol import ModelIdentity, excerpt
from batchmill.store import MAX_FIELDS, Segment

# A batch of `run` has the first, for its output. On this machine it also has the second.
RUN_LABEL, JOB_LABEL = "run", "job"
FORMAT_1_RUN_LABEL = "context"  # its value is the `context` of its model's identity
_OWN_TO_A_ROW = {
    *("messages", "prompt", "prompt_token_ids", "input_ids", "input", "query", "documents"),
    *("model", "shorten"),
}
_FIELD_NAMES = {
    "system": "the system message",
    "response_format": "the schema",
    "structured_outputs": "the choices or the grammar",
}


def request_digests(body: bytes) -> dict[str, str]:
    """Of the parts of a request that a batch's rows mostly share."""
    request: dict[str, Any] = msgspec.json.decode(body)
    shared = {name: value for name, value in request.items() if name not in _OWN_TO_A_ROW}
    for first in (request.get("messages") or [])[:1]:
        if first["role"] in ("system", "developer"):
            shared["system"] = first.get("content")
    return {
        name: hashlib.sha256(msgspec.json.encode(shared[name])).hexdigest()[:8]
        for name in sorted(shared)[:MAX_FIELDS]
    }


def usable(segments: list[Segment], now: ModelIdentity, runs: tuple[str, ...]) -> list[Segment]:
    """Those whose answers this model would give. Of two answers to a row, the first is taken."""

    def rank(segment: Segment) -> tuple[bool, ...]:
        origin = segment.origin
        return not origin.retried, origin.cut, not origin.identity.parses_like(now)

    found = [
        segment
        for segment in segments
        if (origin := segment.origin).identity.key == now.key
        and (not origin.cut or origin.identity.context == now.context)
        and (not origin.retried or not set(runs).isdisjoint(origin.retried))
    ]
    return sorted(found, key=rank)


def what_changed(segments: list[Segment], now: ModelIdentity, request: dict[str, str]) -> str:
    """Against the segment that is most like this batch."""

    def changes(segment: Segment) -> list[str]:
        fields = sorted({name for name, _ in request.items() ^ segment.request.items()})
        named = [_FIELD_NAMES.get(name, f"`{excerpt(name, 40)}`") for name in fields]
        return now.changes_from(segment.origin.identity) + named

    if changed := min(map(changes, segments), key=len):
        return f"these differ from what its answers were made with: {', '.join(changed)}"
    return "the model and the settings are the same, so the other rows' prompts are new or changed"
