"""A conversation of a data set in ShareGPT's form."""

from collections import deque
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol.requests.limits import check_json
from batchmill.protocol.requests.providers import chat
from batchmill.protocol.requests.providers.foreign import Foreign

# These name files that the turns refer to, so the turns would be wrong without them.
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
KEYS = {"conversations", "system", *_MEDIA}  # beside a request's own fields

_SPELLINGS = {
    "user": "human user prompter",
    "assistant": "gpt assistant chatgpt bing bard model bot",
    "system": "system",
    "call": "function_call",
    "tool": "observation tool function function_response function-response",
}
_ROLES = {spelling: role for role, names in _SPELLINGS.items() for spelling in names.split()}
# Weights for training, and the site's own copies of `value`.
_IGNORED = ("weight", "loss", "markdown", "text")


class _WrittenCall(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] | str | None = None


_calls_in = msgspec.json.Decoder(_WrittenCall | list[_WrittenCall]).decode


def translate(line: Foreign, kept: dict[str, Any]) -> dict[str, Any]:
    turns = [_read(turn) for turn in line.children("conversations")]
    answer: deque[str] = deque()
    while turns and turns[-1][0] in ("assistant", "call"):
        answer.appendleft(turns.pop()[1])
    if answer:
        if "reference" in kept:
            raise line.wrong("reference", "is where the last answer goes; rename it")
        kept["reference"] = "\n".join(answer)
    for name in _MEDIA:
        line.allow(name, [], "", advice="a file is never fetched; put an image into `messages`")
    conversation = chat.ChatBuilder()
    system = line.take("system", str)
    if system and [turn[:2] for turn in turns[:1]] != [("system", system)]:
        conversation.say("system", chat.text_part(system))
    _add(conversation, turns)
    tools = line.take("tools", list) or ()
    offered = [t if isinstance(t, dict) and "function" in t else chat.tool_of(t) for t in tools]
    return conversation.fields() | {"tools": offered or None} | line.rest()


def _read(turn: Foreign) -> tuple[str, str, Foreign]:
    role = turn.pick("role" if "role" in turn else "from", _ROLES)
    text = turn.need("content" if "content" in turn else "value")
    turn.ignore(*_IGNORED)
    return role, text, turn


def _add(conversation: chat.ChatBuilder, turns: list[tuple[str, str, Foreign]]) -> None:
    check_json(",".join(text for role, text, _ in turns if role == "call"))
    unanswered: deque[str] = deque()
    for role, text, turn in turns:
        if role == "tool":
            conversation.answer(
                [chat.text_part(text)], unanswered.popleft() if unanswered else None
            )
        elif role != "call":
            unanswered.clear()
            conversation.say(role, chat.text_part(text))
        else:
            try:
                calls = _calls_in(text)
            except msgspec.DecodeError:
                raise turn.wrong("value", "must be JSON with `name` and `arguments`") from None
            for call in calls if isinstance(calls, list) else [calls]:
                unanswered.append(conversation.call("assistant", call.name, call.arguments, None))
