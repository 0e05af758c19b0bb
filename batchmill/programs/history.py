"""The messages of a chat, as they grow."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from batchmill.protocol import InvalidInput, Result, excerpt

_RANDOM_ID = re.compile(r"(call_[0-9a-f]{24})|[0-9a-f]{9}")  # a replica's, and not the model's own


def from_user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def history_of(messages: object, system: str | None) -> list[dict[str, Any]]:
    """A list of our own. `system` takes the place of a system message at its start."""
    if isinstance(messages, str):
        history = [from_user(messages)]
    elif isinstance(messages, Iterable) and not isinstance(messages, Mapping | bytes):
        history = list(messages)
    else:
        raise InvalidInput(
            f"`chat` takes a text or a list of messages, and not {excerpt(repr(messages))}"
        )
    if system is None:
        return history
    first = history[0] if history and isinstance(history[0], Mapping) else {}
    has_one = first.get("role") in ("system", "developer")
    return [{"role": "system", "content": system}, *history[has_one:]]


def with_reply(
    history: list[dict[str, Any]], reply: Result, continues: object
) -> list[dict[str, Any]]:
    """A call's random id gives way to one from its place, or no later request would recur."""
    for number, call in enumerate(reply.tool_calls):
        if random := _RANDOM_ID.fullmatch(call["id"]):
            digest = hashlib.sha256(f"{len(history)}:{number}".encode()).hexdigest()
            call["id"] = f"call_{digest[:24]}" if random[1] else digest[:9]
    # Histories become training data, and chat templates take an empty `tool_calls` for a call.
    message = {name: each for name, each in reply.message.items() if each or name == "content"}
    if continues and isinstance(begun := history[-1].get("content"), str):
        return [*history[:-1], message | {"content": begun + (reply.content or "")}]
    return [*history, message]
